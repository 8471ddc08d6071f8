project('gradwire', 'cpp',
  version: '0.1.0',
  meson_version: '>= 1.0.1',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=3'])

cpp = meson.get_compiler('cpp')

gradwire_dep = declare_dependency(include_directories: 'include', dependencies: dependency('threads'))
meson.override_dependency('gradwire', gradwire_dep)

# gradwire uses MPI's C interface. Debian's mpi-c is the MPI that its plain mpiexec belongs to. Meson's own
# probe knows only Open MPI's wrappers, so MPICH is asked for by name.
mpi_names = {'auto': ['mpi-c', 'ompi-c', 'mpich'], 'mpich': ['mpich'], 'openmpi': ['ompi-c'], 'none': []}
mpi_choice = get_option('mpi')
mpi_dep = dependency('', required: false)
if mpi_choice != 'none'
  mpi_dep = dependency(mpi_names[mpi_choice], required: mpi_choice != 'auto', include_type: 'system')
endif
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

subdir('examples')
subdir('bench')
subdir('tests')
