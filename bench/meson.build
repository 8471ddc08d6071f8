gpu_benchmarks = []
if cuda_dep.found() and not get_option('benchmarks').disabled()
  gpu_benchmarks += executable('gpu_kernels', nvcc.process('gpu_kernels.cu', extra_args: '-O2'), dependencies: cuda_dep, link_language: 'cpp')
  gpu_benchmarks += executable('gpu_steps', nvcc.process('gpu_steps.cu', extra_args: '-O2'), dependencies: cuda_dep, link_language: 'cpp')
endif

if torch_dep.found() and mpi_dep.found()
  torch_steps = executable('torch_steps', 'torch_steps.cpp', dependencies: [torch_dep, gradwire_mpi_dep], build_by_default: false)
endif

tool_deps = []
have_tools = not get_option('benchmarks').disabled()
foreach name : ['openssl', 'CLI11', 'nlohmann_json']
  tool_deps += dependency(name, required: get_option('benchmarks'), include_type: 'system')
  have_tools = have_tools and tool_deps[-1].found()
endforeach
if not have_tools
  subdir_done()
endif

# All of gradwire-perf but its use of GPUs. Only what is timed needs optimizing.
perf_dep = declare_dependency(dependencies: [gradwire_tcp_dep, gradwire_mpi_dep], link_whole: [
  static_library('perf', 'perf/main.cpp', 'perf/sweep.cpp', 'perf/advise.cpp', 'perf/elements.cpp',
    cpp_args: '-DGRADWIRE_PERF_MPI=@0@'.format(mpi_dep.found().to_int()), dependencies: [gradwire_tcp_dep, gradwire_mpi_dep]),
  static_library('perf_text', 'perf/settings.cpp', 'perf/report.cpp', dependencies: tool_deps, override_options: ['optimization=0'])])
perf_on_gpu = get_option('gpu_tools') and nccl_dep.found()
gradwire_perf = executable('gradwire-perf', perf_on_gpu ? nvcc.process('perf/gpu.cu', extra_args: '-O1') : 'perf/no_gpu.cpp',
  dependencies: [perf_dep, perf_on_gpu ? nccl_dep : []], link_language: 'cpp', install: true)

swarm_member = executable('swarm_member', 'swarm_member.cpp', dependencies: gradwire_tcp_dep)
executable('checks', 'checks.cpp', dependencies: gradwire_dep)
executable('checkpoint_bench', 'checkpoint.cpp', dependencies: [gradwire_dep, tool_deps])

if blas_dep.found()
  executable('muon_step', 'muon_step.cpp', dependencies: gradwire_muon_dep)
endif

stragglers = executable('stragglers', 'stragglers.cpp', dependencies: gradwire_dep, override_options: ['optimization=1'])

# The peer gets every flag that helps it, and gradwire none.
hand_written = static_library('hand_written', 'hand_written.cpp',
  cpp_args: native_args + ['-fno-math-errno'], override_options: ['optimization=3'])
if mpi_dep.found()
  executable('race_mpi', 'race/main.cpp', link_with: hand_written, dependencies: [gradwire_mpi_dep, tool_deps])
  executable('race_tcp', 'race/tcp.cpp', dependencies: [gradwire_mpi_dep, tool_deps])
endif

benchmark_dep = dependency('benchmark', required: get_option('benchmarks'), include_type: 'system')
if benchmark_dep.found()
  bench_kernels = executable('kernels', 'kernels.cpp', link_with: hand_written, dependencies: [gradwire_dep, benchmark_dep])
endif
