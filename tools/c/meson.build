# Defines `gradwire_c_dep`: the implementation of gradwire.h as a static library, with what the option parts names.

c_source = files('../../include/gradwire/c/gradwire.cpp')
c_cuda_source = files('../../include/gradwire/c/gradwire.cu')
gradwire_c_dep = dependency('', required: false)

c_parts = get_option('parts')
c_on_gpu = 'cuda' in c_parts or 'nccl' in c_parts
c_needs = {'tcp': openssl_dep, 'mpi': mpi_dep, 'io': json_dep, 'muon': blas_dep, 'double': gradwire_dep, 'cuda': cuda_dep, 'nccl': nccl_dep}
c_args = mpi_args
c_deps = [gradwire_dep]
c_lacks = []
foreach part : c_parts
  c_args += '-DGRADWIRE_WITH_' + part.to_upper()
  foreach needed : [c_needs[part]] + (part == 'muon' and c_on_gpu ? [cublas_dep] : [])
    c_deps += needed
    c_lacks += needed.found() ? [] : part
  endforeach
endforeach

c_lack = 'the libraries of these parts were not found: ' + ', '.join(c_lacks)
if not get_option('c').require(c_lacks == [], error_message: c_lack).allowed()
  message('There is no gradwire-c, since ' + (get_option('c').disabled() ? 'the option c is disabled' : c_lack))
  subdir_done()
endif

c_input = c_source
if c_on_gpu
  # A generator takes no dependencies, so nvcc is told of their headers.
  nvcc_c_args = c_args + (get_option('optimization') in ['0', 'g', 'plain'] ? [] : ['-O2'])
  foreach part : c_parts
    if c_needs[part].type_name() == 'pkgconfig'
      nvcc_c_args += '-I' + c_needs[part].get_variable(pkgconfig: 'includedir', default_value: '/usr/include')
    endif
  endforeach
  c_input = nvcc.process(c_cuda_source, extra_args: nvcc_c_args)
endif

gradwire_c_dep = declare_dependency(dependencies: c_deps,
  link_with: static_library('gradwire-c', c_input, cpp_args: c_args, dependencies: c_deps, link_language: 'cpp',
    override_options: ['cpp_std=c++20'], build_by_default: not meson.is_subproject(), install: not meson.is_subproject()))
