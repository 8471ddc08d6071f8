project('c_consumer', 'c', default_options: ['c_std=c99', 'optimization=0', 'debug=false'])

executable('consumer', 'main.c', dependencies: dependency('gradwire-c', fallback: 'gradwire'))
