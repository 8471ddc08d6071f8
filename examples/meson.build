short_examples = []
foreach name : ['plain_trainer', 'own_codec', 'own_optimizer', 'own_backend']
  short_examples += executable(name, name + '.cpp', dependencies: gradwire_dep)
endforeach

train_deps = []
have_train = true
foreach name : ['zlib', 'CLI11', 'nlohmann_json', 'eigen3']
  train_deps += dependency(name, required: get_option('train'), include_type: 'system')
  have_train = have_train and train_deps[-1].found()
endforeach
if not have_train
  subdir_done()
endif

# The model's arithmetic alone is built for this processor. GCC 12 warns falsely inside its AVX-512 headers.
network = static_library('network', 'train/network.cpp',
  cpp_args: native_args + ['-DNDEBUG'] + cpp.get_supported_arguments('-Wno-maybe-uninitialized', '-Wno-uninitialized'),
  dependencies: train_deps)
train_parts_dep = declare_dependency(
  include_directories: 'train',
  link_with: [network, static_library('idx', 'train/idx.cpp', dependencies: train_deps)])

gradwire_train = executable('gradwire-train',
  'train/main.cpp', 'train/job.cpp', 'train/settings.cpp', 'train/report.cpp',
  cpp_args: ['-DGRADWIRE_TRAIN_DATA="@0@"'.format(get_option('data')),
             '-DGRADWIRE_TRAIN_MPI=@0@'.format(mpi_dep.found().to_int())],
  dependencies: [gradwire_dep, gradwire_mpi_dep, train_parts_dep, train_deps])
