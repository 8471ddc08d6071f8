if not torch_dep.found()
  test('torch', python, args: skip + 'the option torch names no LibTorch', suite: 'torch')
  subdir_done()
endif

torch_tests = executable('torch_tests', custom_target(input: ['parameters_test.cpp', 'files_test.cpp', 'roles_test.cpp', 'model_test.cpp'], output: 'torch_bundle.cpp', command: bundle),
  dependencies: [test_dep, torch_dep, json_dep], link_with: test_main, override_options: ['optimization=0'])
test('torch', torch_tests, env: {'OMP_NUM_THREADS': '1'}, suite: 'torch', timeout: long)

# scripts/test --full installs transformers, and the test downloads distilgpt2.
if have_train
  with_transformers = programs
  with_transformers.set('PYTHONPATH', meson.project_source_root() / 'build/transformers')
  torch_python = find_program(torch / 'bin/python', required: false)
  test('distilgpt2', torch_python.found() ? torch_python : python,
    args: torch_python.found() ? files('../programs/gpt2_test.py') : skip + 'this LibTorch has no Python', env: with_transformers, depends: gradwire_lm, suite: 'long', timeout: long)
endif

if not (mpi_dep.found() and have_train)
  test('torch programs', python, args: skip + 'they need MPI and the libraries of gradwire-train', suite: 'long')
  subdir_done()
endif

# It includes every header, so linking it to itself finds what one defines without `inline`.
torch_manual = static_library('torch_manual', custom_target(input: '../../docs/torch.md', output: 'torch_manual.cpp', command: to_cpp),
  dependencies: [emulator_headers, torch_dep, json_dep, blas_dep, gradwire_mpi_dep], cpp_args: manual_args, override_options: ['optimization=0'],
  build_by_default: false)
test('every header, twice', find_program('ld'), args: ['-r', '--whole-archive', torch_manual, torch_manual, '-o', meson.current_build_dir() / 'twice.o'], suite: 'long')

# It runs in scripts/gpu-check. PyTorch's own build files give nvcc this flag.
torch_on_gpu = []
if cuda_dep.found()
  torch_on_gpu = custom_target(input: 'gpu_test.cu', output: 'gpu_test.ptx', depfile: 'gpu_test.d',
    command: [nvcc_program, '-std=c++20', nvcc_args, torch_headers, '-I' + tests_root, '--expt-relaxed-constexpr', '-arch=sm_90',
      '-MD', '-MF', '@DEPFILE@', '-ptx', '@INPUT@', '-o', '@OUTPUT@'])
endif

with_torch = programs
with_torch.set('TORCH_PYTHON', torch / 'bin/python')
test('torch programs', python, args: files('../programs/torch_test.py'), env: with_torch, depends: [torch_examples, torch_steps, torch_on_gpu], suite: 'long', timeout: 3 * long)
