project('consumer', 'cpp', default_options: ['cpp_std=c++20', 'optimization=0', 'debug=false'])

doors = {}
foreach name : ['', '-tcp', '-mpi', '-io', '-muon']
  doors += {name: dependency('gradwire' + name, fallback: 'gradwire')}
endforeach
executable('consumer', 'main.cpp', dependencies: doors[''])
executable('doors', 'doors.cpp', 'twice.cpp', dependencies: [doors['-tcp'], doors['-mpi'], doors['-io'], doors['-muon']])

if add_languages('cuda', native: false, required: false)
  executable('gpu', 'gpu.cu', cuda_args: '-std=c++20', dependencies: dependency('gradwire-nccl', fallback: 'gradwire'))
endif

torch = get_option('torch')
if torch != ''
  executable('torch', 'torch.cpp', cpp_args: ['-isystem', torch / 'include', '-isystem', torch / 'include/torch/csrc/api/include'],
    link_args: ['-L' + torch / 'lib', '-Wl,-rpath,' + torch / 'lib', '-ltorch_cpu', '-lc10'], dependencies: doors[''])
endif
