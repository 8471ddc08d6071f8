# What `meson install` adds to the programs. No file names the prefix, so an install can be moved.

install_subdir('../include/gradwire', install_dir: get_option('includedir'))
install_data('../tools/gradwire-report', install_dir: get_option('bindir'), install_mode: 'rwxr-xr-x')

cmake_dir = get_option('datadir') / 'cmake/gradwire'
to_prefix = '.'
foreach folder : cmake_dir.split('/')
  to_prefix = to_prefix / '..'
endforeach
install_data('gradwire-config.cmake', 'gradwire-config-version.cmake', install_dir: cmake_dir)
configure_file(input: 'installed-include-dir.cmake.in', output: 'gradwire-include-dir.cmake', install_dir: cmake_dir,
  configuration: {'path': (cmake_dir.startswith('/') ? get_option('prefix') : to_prefix) / get_option('includedir')})

packages = {
  'gradwire': {'description': 'Data-parallel training for C++20', 'extra_cflags': '-pthread', 'libraries': '-pthread'},
  'gradwire-tcp': {'description': 'The TCP backend', 'requires': ['gradwire', 'openssl']},
  'gradwire-io': {'description': 'Checkpoints and logs', 'requires': ['gradwire', 'nlohmann_json']},
  'gradwire-cuda': {'description': 'The CUDA device', 'requires': 'gradwire', 'libraries': '-lcudart'},
  'gradwire-nccl': {'description': 'The NCCL backend', 'requires': 'gradwire-cuda', 'libraries': '-lnccl'},
}
if blas_dep.found()
  packages += {'gradwire-muon': {'description': 'Muon on the host', 'requires': ['gradwire', blas_dep.name()]}}
endif
if mpi_dep.found()
  packages += {'gradwire-mpi': {'description': 'The MPI backend', 'requires': ['gradwire', mpi_package], 'extra_cflags': mpi_args}}
endif
if gradwire_c_dep.found()
  # A C compiler adds neither of the last two libraries by itself.
  cpp_runtime = cpp.get_define('_LIBCPP_VERSION', prefix: '#include <version>') == '' ? '-lstdc++' : '-lc++'
  c_requires = ['gradwire']
  foreach part : c_parts
    c_requires += part == 'double' ? [] : 'gradwire-' + part
  endforeach
  packages += {'gradwire-c': {'description': 'The C interface, with the parts: ' + ' '.join(c_parts), 'requires': c_requires,
    'libraries': ['-L${libdir}', '-lgradwire-c', c_on_gpu and 'muon' in c_parts ? '-lcublas' : [], cpp_runtime, '-lm']}}
endif
foreach name, fields : packages
  import('pkgconfig').generate(name: name, install_dir: get_option('datadir') / 'pkgconfig', kwargs: fields)
endforeach
