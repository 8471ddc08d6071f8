project('gradwire', 'cpp',
  version: '0.1.0',
  meson_version: '>= 1.0.1',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=3'])

cpp = meson.get_compiler('cpp')

gradwire_dep = declare_dependency(include_directories: 'include', dependencies: dependency('threads'))
meson.override_dependency('gradwire', gradwire_dep)

# Meson's own probe for MPI knows only Open MPI's wrappers, so both libraries are asked for by name. Where
# both are installed, plain mpiexec is Open MPI's.
mpi_dep = dependency('', required: false)
foreach candidate : [['openmpi', 'ompi-c'], ['mpich', 'mpich']]
  if not mpi_dep.found() and get_option('mpi') in ['auto', candidate[0]]
    mpi_name = candidate[0]
    mpi_dep = dependency(candidate[1], method: 'pkg-config', required: get_option('mpi') != 'auto', include_type: 'system')
  endif
endforeach
gradwire_mpi_dep = mpi_dep
if mpi_dep.found()
  gradwire_mpi_dep = declare_dependency(
    dependencies: [gradwire_dep, mpi_dep],
    compile_args: ['-DMPICH_SKIP_MPICXX', '-DOMPI_SKIP_MPICXX'])
endif

if meson.is_subproject()
  subdir_done()
endif

warnings = ['-Wshadow', '-Wconversion', '-Wsign-conversion', '-Wold-style-cast', '-Woverloaded-virtual']
add_project_arguments(warnings, language: 'cpp')
native_args = meson.is_cross_build() ? [] : cpp.get_supported_arguments('-march=native')

# Meson's own CUDA language tracks no headers, so nvcc is a generator of object files.
cuda_dep = dependency('', required: false)
nccl_dep = cuda_dep
cudnn_dep = cuda_dep
want_cuda = get_option('cuda').disable_auto_if(meson.is_cross_build() or get_option('b_sanitize') != 'none')
nvcc_program = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: want_cuda)
if nvcc_program.found()
  subdir('cuda')
endif
summary({'MPI': mpi_dep.found(), 'CUDA': cuda_dep.found(), 'NCCL': nccl_dep.found(), 'cuDNN': cudnn_dep.found()}, bool_yn: true)

subdir('examples')
subdir('bench')
subdir('tests')
