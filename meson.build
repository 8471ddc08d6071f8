project('gradwire', 'cpp',
  version: '.'.join(run_command('sed', '-n', 's/^#define GRADWIRE_VERSION_[A-Z]* //p', 'include/gradwire/core/version.hpp', check: true).stdout().split()),
  meson_version: '>= 1.0.1',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=3', 'pkgconfig.relocatable=true'])

cpp = meson.get_compiler('cpp')
warnings = ['-Wshadow', '-Wconversion', '-Wsign-conversion', '-Wold-style-cast', '-Woverloaded-virtual']
if not meson.is_subproject()
  add_project_arguments(warnings, language: 'cpp')
endif

gradwire_dep = declare_dependency(include_directories: 'include', dependencies: dependency('threads'))

# Meson's own probe for MPI knows only Open MPI's wrappers, so both libraries are asked for by name. Where
# both are installed, plain mpiexec is Open MPI's.
mpi_dep = dependency('', required: false)
foreach candidate : [['openmpi', 'ompi-c'], ['mpich', 'mpich']]
  if not mpi_dep.found() and get_option('mpi') in ['auto', candidate[0]]
    mpi_name = candidate[0]
    mpi_package = candidate[1]
    mpi_dep = dependency(mpi_package, method: 'pkg-config', required: get_option('mpi') != 'auto', include_type: 'system')
  endif
endforeach
mpi_args = ['-DMPICH_SKIP_MPICXX', '-DOMPI_SKIP_MPICXX']
gradwire_mpi_dep = mpi_dep.found() ? declare_dependency(dependencies: [gradwire_dep, mpi_dep], compile_args: mpi_args) : mpi_dep

openssl_dep = dependency('openssl', version: '>= 1.1.1', method: 'pkg-config', required: false)
gradwire_tcp_dep = openssl_dep.found() ? declare_dependency(dependencies: [gradwire_dep, openssl_dep]) : openssl_dep

blas_dep = dependency('openblas', 'cblas', 'blas', required: false, include_type: 'system')
gradwire_muon_dep = blas_dep.found() ? declare_dependency(dependencies: [gradwire_dep, blas_dep]) : blas_dep

json_dep = dependency('nlohmann_json', required: false)
gradwire_io_dep = json_dep.found() ? declare_dependency(dependencies: [gradwire_dep, json_dep]) : json_dep

# Meson's own CUDA language tracks no headers, so nvcc is a generator of object files.
cuda_dep = dependency('', required: false)
nccl_dep = cuda_dep
cudnn_dep = cuda_dep
cublas_dep = cuda_dep
want_cuda = get_option('cuda').disable_auto_if(meson.is_cross_build() or get_option('b_sanitize') != 'none')
nvcc_program = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: want_cuda)
if nvcc_program.found()
  subdir('tools/nvcc')
endif

subdir('tools/c')

foreach name, part : {'': gradwire_dep, '-mpi': gradwire_mpi_dep, '-tcp': gradwire_tcp_dep, '-io': gradwire_io_dep, '-muon': gradwire_muon_dep,
  '-cuda': cuda_dep, '-nccl': nccl_dep, '-c': gradwire_c_dep}
  meson.override_dependency('gradwire' + name, part)
endforeach
if meson.is_subproject()
  subdir_done()
endif

# The folder itself goes to the linker, since it may hold the newer libstdc++ that LibTorch needs.
torch = get_option('torch')
torch_dep = dependency('', required: false)
if torch != ''
  torch_headers = ['-isystem', torch / 'include', '-isystem', torch / 'include/torch/csrc/api/include']
  torch_dep = declare_dependency(dependencies: gradwire_dep, compile_args: torch_headers,
    link_args: ['-L' + torch / 'lib', '-Wl,-rpath,' + torch / 'lib', '-ltorch_cpu', '-lc10'])
endif

native_args = meson.is_cross_build() ? [] : cpp.get_supported_arguments('-march=native')
have_c = not meson.is_cross_build() and add_languages('c', native: false, required: false)
c99 = ['-std=c99', '-Wshadow', '-Wconversion', '-Wstrict-prototypes']
summary({'C interface': gradwire_c_dep.found(), 'TCP': openssl_dep.found(), 'MPI': mpi_dep.found(), 'BLAS': blas_dep.found(), 'CUDA': cuda_dep.found(), 'NCCL': nccl_dep.found(), 'cuDNN': cudnn_dep.found(), 'LibTorch': torch_dep.found()}, bool_yn: true)

subdir('cmake')
subdir('examples')
subdir('bench')
subdir('tests')
