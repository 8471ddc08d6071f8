gpu_kernels = []
if cuda_dep.found() and not get_option('benchmarks').disabled()
  gpu_kernels += executable('gpu_kernels', nvcc.process('gpu_kernels.cu', extra_args: '-O2'), dependencies: cuda_dep, link_language: 'cpp')
endif

benchmark_dep = dependency('benchmark', required: get_option('benchmarks'), include_type: 'system')
if not benchmark_dep.found()
  subdir_done()
endif

# The peer gets every flag that helps it, and gradwire none.
hand_written = static_library('hand_written', 'hand_written.cpp',
  cpp_args: native_args + ['-fno-math-errno'], override_options: ['optimization=3'])
bench_kernels = executable('kernels', 'kernels.cpp', link_with: hand_written, dependencies: [gradwire_dep, benchmark_dep])
