project('consumer', 'cpp', default_options: ['cpp_std=c++20', 'debug=false'])

dependencies = []
foreach name : ['gradwire', 'gradwire-tcp', 'gradwire-mpi', 'gradwire-io', 'gradwire-muon']
  dependencies += dependency(name, fallback: 'gradwire')
endforeach
executable('consumer', 'main.cpp', 'doors.cpp', dependencies: dependencies)
