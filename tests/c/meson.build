if not quick_c_dep.found()
  test('C', python, args: skip + 'it needs a C compiler', suite: 'programs')
  subdir_done()
endif

c_tests = executable('c_tests', custom_target(input: ['worlds_test.cpp', 'strategies_test.cpp', 'checkpoints_test.cpp'], output: 'c_bundle.cpp', command: bundle),
  dependencies: [quick_c_dep, test_dep], link_with: test_main, override_options: ['optimization=0', 'cpp_std=c++17'])
test('C', c_tests, suite: 'programs', timeout: long)

c_programs = programs
c_programs.set('CC', meson.get_compiler('c').cmd_array()[-1])
c_manual = static_library('c_manual', custom_target(input: manual_pages, output: 'manual.c', command: to_cpp),
  c_args: [c99, manual_args], dependencies: gradwire_dep, build_by_default: false)
test('C trainer', python, args: [files('../programs/c_test.py'), 'Trainer'], env: c_programs, depends: [c_examples, c_manual], suite: 'programs', timeout: long)

if not emulator_dep.found()
  subdir_done()
endif

whole_c_parts = [emulator_dep, json_dep, blas_dep, gradwire_mpi_dep]
whole_c_dep = declare_dependency(dependencies: whole_c_parts, link_with: static_library('whole_c', 'whole.cpp',
  cpp_args: mpi_dep.found() ? '-DGRADWIRE_WITH_MPI' : [], dependencies: whole_c_parts, override_options: ['optimization=0'], build_by_default: false))

whole_c = {'dependencies': whole_c_dep, 'override_options': ['optimization=0'], 'build_by_default': false}
test('C, every part', executable('whole_c_tests', 'like_cpp_test.cpp', 'gpu_test.cpp', link_with: test_main, kwargs: whole_c), suite: 'long', timeout: long)

long_c_programs = [c_examples, executable('trainer_in_cpp', 'trainer_in_cpp.cpp', link_with: c_model, kwargs: whole_c)]
if mpi_dep.found()
  long_c_programs += executable('mpi_job', 'mpi_job.c', c_args: c99, kwargs: whole_c)
endif
test('C programs', python, args: [files('../programs/c_test.py'), 'LikeCpp', 'OnMpi'], env: c_programs, depends: long_c_programs, suite: 'long', timeout: long)

# The emulator's own headers need C++20, so nvcc alone shows that the trainer does not.
emulated_cuda17 = executable('cuda17_trainer', '../cuda/emulated/cuda17_trainer.cpp', kwargs: whole_c)
test('C++17 CUDA trainer', python, args: [files('../programs/gpu_programs_test.py'), 'InCpp17'], env: programs,
  depends: [emulated_cuda17, nccl_dep.found() ? cuda17_trainer : []], suite: 'long', timeout: long)
