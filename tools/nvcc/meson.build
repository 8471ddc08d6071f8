# Finds the CUDA libraries, and defines `nvcc`, which turns a source file into an object file.

fs = import('fs')
toolkit = fs.parent(fs.parent(nvcc_program.full_path()))
library_dirs = []
header_args = []
foreach root : get_option('gpu_roots') + [toolkit, '/usr/local/cuda']
  library_dirs += [root / 'lib64', root / 'lib']
  header_args += ['-isystem', root / 'include']
endforeach

found = {}
foreach name, header : {'cudart': 'cuda_runtime.h', 'nccl': 'nccl.h', 'cudnn': 'cudnn.h', 'cublas': 'cublas_v2.h'}
  library = cpp.find_library(name, dirs: library_dirs, required: name == 'cudart' and want_cuda.enabled())
  if library.found() and cpp.has_header(header, args: header_args)
    found += {name: library}
  endif
endforeach
# CUDA 12 is the first whose nvcc knows C++20.
takes_cpp20 = run_command(nvcc_program, '-std=c++20', '-E', '-x', 'cu', '/dev/null', check: want_cuda.enabled()).returncode() == 0
if 'cudart' not in found or not takes_cpp20
  subdir_done()
endif

cuda_dep = declare_dependency(dependencies: [gradwire_dep, found['cudart']])
if 'nccl' in found
  nccl_dep = declare_dependency(dependencies: [cuda_dep, found['nccl']])
endif
if 'cublas' in found
  cublas_dep = declare_dependency(dependencies: [cuda_dep, found['cublas']])
endif
if 'cudnn' in found and 'cublas' in found
  cudnn_dep = declare_dependency(dependencies: [cublas_dep, found['cudnn']])
endif

nvcc_args = ['-Xcompiler=-fPIC,-Wall,-Wextra', '-I' + meson.project_source_root() / 'include']
foreach root : get_option('gpu_roots')
  nvcc_args += ['-isystem', root / 'include']
endforeach
arch_args = []
foreach arch : get_option('gpu_archs')
  arch_args += '-gencode=arch=compute_@0@,code=[sm_@0@,compute_@0@]'.format(arch)
endforeach
if get_option('werror')
  nvcc_args += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif
# Kernels are always optimized. Host code is where a target adds -O2, which the tests save the time of.
to_object = nvcc_args + arch_args + ['@EXTRA_ARGS@', '-MD', '-MF', '@DEPFILE@', '-x', 'cu', '-c', '@INPUT@', '-o', '@OUTPUT@']
nvcc = generator(nvcc_program, output: '@BASENAME@.o', depfile: '@BASENAME@.d', arguments: ['-std=c++20'] + to_object)
nvcc17 = generator(nvcc_program, output: '@BASENAME@.o', depfile: '@BASENAME@.d', arguments: ['-std=c++17'] + to_object)
