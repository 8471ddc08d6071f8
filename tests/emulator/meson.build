# Kernels read floats as 128-bit words, as CUDA allows.
emulator_headers = declare_dependency(dependencies: test_dep, compile_args: '-fno-strict-aliasing',
  include_directories: include_directories('include', is_system: true))

# Sanitizers do not follow fibers, so they get a thread for each of CUDA's.
if get_option('b_sanitize') == 'none'
  scheduler = 'fibers.cpp'
  scheduler_dep = cpp.find_library('boost_context', has_headers: 'boost/context/fiber.hpp', required: get_option('tests'))
else
  scheduler = 'threads.cpp'
  scheduler_dep = dependency('threads')
endif
emulator_dep = scheduler_dep
if not scheduler_dep.found()
  subdir_done()
endif

emulator_dep = declare_dependency(dependencies: [emulator_headers, scheduler_dep], link_with: static_library('emulator',
  'streams.cpp', 'memory.cpp', 'grid.cpp', scheduler, 'nccl.cpp', 'nccl_world.cpp', 'dnn.cpp', dependencies: emulator_headers))
# It builds in half the time.
emulated_options = ['optimization=1']
