gpu_sources = files('loops_test.cpp', 'policies_test.cpp', 'collectives_test.cpp', 'sync_test.cpp', 'strategies_test.cpp', 'network_test.cpp',
  '../support/gpu_worlds.cpp', '../support/plain_product.cpp')
emulated_sources = [gpu_sources, files('budget_test.cpp', 'stream_test.cpp', 'failures_test.cpp', 'processes_test.cpp', 'swarm_test.cpp')]
if get_option('bundle_tests')
  emulated_sources = custom_target(input: emulated_sources, output: 'emulated_bundle.cpp', command: bundle)
  gpu_sources = custom_target(input: gpu_sources, output: 'gpu_bundle.cpp', command: bundle)
endif
gpu_main = files('../support/gpu_main.cpp')

if not get_option('gpu_tests')
  test('on a GPU', python, args: skip + 'the option gpu_tests is off', suite: 'gpu')
elif nccl_dep.found() and cudnn_dep.found()
  gpu_tests = executable('gpu_tests', nvcc.process(gpu_sources, gpu_main, extra_args: ['-I' + tests_root, train_include]),
    dependencies: [nccl_dep, cudnn_dep, network_dep], link_with: thread_worlds, link_language: 'cpp')
  test('on a GPU', gpu_tests, suite: 'gpu', timeout: long)
else
  test('on a GPU', python, args: skip + 'it needs nvcc, NCCL and cuDNN', suite: 'gpu')
endif

if cuda_dep.found()
  ptx = custom_target(input: '../../bench/gpu_kernels.cu', output: 'gpu_kernels.ptx', depfile: 'gpu_kernels.d',
    command: [nvcc_program, '-std=c++20', nvcc_args, '-arch=sm_90', '-MD', '-MF', '@DEPFILE@', '-ptx', '@INPUT@', '-o', '@OUTPUT@'], build_by_default: true)
  test('ptx', python, args: files('../programs/ptx_test.py'), env: {'PTX': ptx.full_path()}, depends: ptx, suite: 'gpu')
endif

if not emulator_dep.found()
  test('emulated', python, args: skip + 'it needs Boost.Context', suite: ['emulated', 'emulated-short'])
  subdir_done()
endif

emulated = static_library('emulated', emulated_sources, dependencies: [emulator_dep, network_dep], override_options: emulated_options)
emulated_tests = executable('emulated_tests', gpu_main, counted_new,
  dependencies: emulator_dep, link_whole: emulated, link_with: thread_worlds, override_options: emulated_options)
# Under the thread sanitizer the emulator keeps threads, and a child of such a process may start none.
without_forks = get_option('b_sanitize') == 'thread' ? ['--source-file-exclude=*processes_test*'] : []
test('emulated', emulated_tests, args: ['--test-suite-exclude=long', without_forks], suite: ['emulated', 'emulated-short'], timeout: long)
test('emulated, long', emulated_tests, args: '--test-suite=long', suite: 'emulated-long', timeout: long)

if mpi_dep.found()
  emulated_mpi_tests = executable('emulated_mpi_tests',
    dependencies: [emulator_dep, gradwire_mpi_dep], link_whole: [emulated, mpi_worlds])
  test('emulated, mpi', mpiexec, env: programs, suite: 'emulated', timeout: long,
    args: ['-n', '7', emulated_mpi_tests, '--source-file=*collectives_test*,*sync_test*', '--test-suite-exclude=long'])
endif

if have_tools
  emulated_perf = executable('gradwire-perf', 'emulated/perf_gpu.cpp', dependencies: [emulator_dep, perf_dep], override_options: ['optimization=0'])
  test('gradwire-perf, emulated', python, args: [files('../programs/perf_test.py'), 'OnTheEmulator'], env: programs, depends: emulated_perf, suite: 'emulated-long', timeout: long)
endif

if not have_train
  subdir_done()
endif
emulated_programs = []
foreach name, source : {'gradwire-train': 'train_gpu', 'cuda_trainer': 'cuda_trainer', 'gpu_kernels': 'gpu_kernels', 'gpu_steps': 'gpu_steps'}
  emulated_programs += executable(name, 'emulated' / source + '.cpp',
    dependencies: [emulator_dep, name == 'gradwire-train' ? train_dep : []], override_options: emulated_options)
endforeach
gpu_programs = programs
by_nvcc = (nccl_dep.found() ? [cuda_trainer] : []) + (train_on_gpu ? [gradwire_train] + gpu_benchmarks : [])
foreach program : by_nvcc
  gpu_programs.append('BY_NVCC', program.full_path())
endforeach
test('gpu programs', python, args: [files('../programs/gpu_programs_test.py'), 'OnTheEmulator', 'WithNoGpu'], env: gpu_programs, depends: [emulated_programs, by_nvcc], suite: 'emulated-long', timeout: long)
