short_examples = []
by_default = get_option('examples').allowed()
short_examples += executable('plain_trainer', 'plain_trainer.cpp', dependencies: gradwire_dep, build_by_default: by_default)
foreach name : ['own_codec', 'own_optimizer', 'own_backend']
  short_examples += executable(name, name + '.cpp', dependencies: gradwire_dep, override_options: ['optimization=0'], build_by_default: by_default)
endforeach
short_examples += executable('apex', 'apex/main.cpp', dependencies: gradwire_dep, override_options: ['optimization=3'], build_by_default: by_default)
if openssl_dep.found()
  executable('tutorial', 'tutorial.cpp', dependencies: gradwire_tcp_dep, build_by_default: by_default)
endif

# The tests cannot wait for gradwire-c to be optimized, so they and the example share a build of their own.
quick_c_dep = dependency('', required: false)
if have_c and openssl_dep.found() and json_dep.found()
  quick_c_parts = [gradwire_tcp_dep, gradwire_io_dep]
  quick_c_dep = declare_dependency(dependencies: quick_c_parts, link_with: static_library('quick_c', c_source,
    cpp_args: ['-DGRADWIRE_WITH_TCP', '-DGRADWIRE_WITH_IO'], dependencies: quick_c_parts, override_options: ['optimization=0'], build_by_default: false))
  c_model = static_library('c_model', 'c_trainer/model.c', c_args: c99, build_by_default: false)
  c_examples = [
    executable('c_single', 'c_trainer/single.c', c_args: c99, link_with: c_model, build_by_default: by_default),
    executable('c_trainer', 'c_trainer/trainer.c', c_args: c99, link_with: c_model, dependencies: quick_c_dep, build_by_default: by_default)]
endif

if nccl_dep.found()
  cuda17_trainer = executable('cuda17_trainer', nvcc17.process('cuda17_trainer/trainer.cu'), nvcc.process(c_cuda_source, extra_args: '-DGRADWIRE_WITH_NCCL'),
    dependencies: nccl_dep, link_language: 'cpp', build_by_default: false)
  cuda_trainer = executable('cuda_trainer', nvcc.process('cuda_trainer.cu', extra_args: '-O2'), dependencies: nccl_dep, link_language: 'cpp',
    build_by_default: by_default)
endif

# It lacks only `add_product`, which is the one use of Eigen.
network_dep = declare_dependency(include_directories: 'train', dependencies: gradwire_dep,
  link_with: static_library('network', 'train/network.cpp', 'train/host_engine.cpp', 'train/loader.cpp',
    dependencies: gradwire_dep, override_options: ['optimization=3'], build_by_default: false))
train_include = '-I' + meson.current_source_dir() / 'train'

train_deps = []
have_train = true
foreach name : ['openssl', 'zlib', 'CLI11', 'nlohmann_json', 'eigen3', 'openblas']
  train_deps += dependency(name, required: get_option('train'), include_type: 'system')
  have_train = have_train and train_deps[-1].found()
endforeach
if not have_train
  subdir_done()
endif

# Matrix products alone are built for this processor. GCC 12 warns falsely inside its AVX-512 headers.
multiply = static_library('multiply', 'train/multiply.cpp',
  cpp_args: native_args + ['-DNDEBUG'] + cpp.get_supported_arguments('-Wno-maybe-uninitialized', '-Wno-uninitialized'),
  dependencies: train_deps)

images = static_library('images', 'train/images.cpp', 'train/idx.cpp', 'train/cifar.cpp', dependencies: train_deps)
data_args = '-DGRADWIRE_TRAIN_DATA="@0@"'.format(get_option('data'))

# What gradwire-train and gradwire-lm share, but for their use of GPUs.
common_dep = declare_dependency(dependencies: [gradwire_dep, gradwire_mpi_dep, train_deps], link_whole: [
  static_library('common', 'common/strategies.cpp', 'common/launch.cpp', 'common/job.cpp', 'common/output.cpp', 'common/choices.cpp',
    cpp_args: '-DGRADWIRE_TRAIN_MPI=@0@'.format(mpi_dep.found().to_int()), dependencies: [gradwire_dep, gradwire_mpi_dep, train_deps]),
  static_library('common_flags', 'common/flags.cpp', dependencies: train_deps, override_options: ['optimization=0'])])

train_dep = declare_dependency(dependencies: [network_dep, common_dep], link_whole: [multiply, images,
  static_library('train', 'train/main.cpp', 'train/job.cpp', dependencies: [gradwire_dep, train_deps]),
  static_library('train_flags', 'train/settings.cpp', cpp_args: data_args,
    dependencies: train_deps, override_options: ['optimization=0'])])

# Debian's dlib-1.pc also names image and database libraries, which this needs none of.
dlib_dep = cpp.find_library('dlib', has_headers: 'dlib/dnn.h', required: false)
if dlib_dep.found()
  dlib_trainer = executable('dlib_trainer', 'dlib/main.cpp', include_directories: 'train', cpp_args: data_args, link_with: images,
    dependencies: [dlib_dep, gradwire_dep, train_deps], override_options: ['optimization=1'], build_by_default: false)
endif

# Each takes a minute to compile, so they are built only by name.
if torch_dep.found() and mpi_dep.found()
  torch_examples = []
  foreach name : ['classifier', 'events']
    torch_examples += executable('torch_' + name, 'torch' / name + '.cpp', include_directories: 'train', cpp_args: data_args, link_with: images,
      dependencies: [torch_dep, gradwire_mpi_dep, train_deps], override_options: ['optimization=1'], build_by_default: false)
  endforeach
endif

train_on_gpu = get_option('gpu_tools') and nccl_dep.found() and cudnn_dep.found()
gpus = train_on_gpu ? nvcc.process('common/gpus.cu', extra_args: '-O2') : []
gradwire_train = executable('gradwire-train', train_on_gpu ? [gpus, nvcc.process('train/gpu.cu', extra_args: '-O2')] : 'common/no_gpu.cpp',
  dependencies: [train_dep, train_on_gpu ? [nccl_dep, cudnn_dep] : []], link_language: 'cpp', install: true)

if not torch_dep.found()
  subdir_done()
endif
# Nothing refers to libtorch_cuda, which registers its kernels when it is loaded.
lm_on_gpu = train_on_gpu and import('fs').exists(torch / 'lib/libtorch_cuda.so')
lm_gpu_args = torch_headers + ['--expt-relaxed-constexpr']
gradwire_lm = executable('gradwire-lm', 'lm/main.cpp', 'lm/published.cpp', 'lm/text.cpp',
  lm_on_gpu ? [gpus, nvcc.process('lm/gpu.cu', extra_args: lm_gpu_args + '-O2')] : 'common/no_gpu.cpp',
  link_with: static_library('lm_flags', 'lm/settings.cpp', dependencies: train_deps, override_options: ['optimization=0']),
  link_args: lm_on_gpu ? ['-Wl,--no-as-needed', '-ltorch_cuda'] : [], dependencies: [torch_dep, common_dep, lm_on_gpu ? [nccl_dep, cudnn_dep] : []],
  override_options: ['optimization=1'], link_language: 'cpp', install: true)
