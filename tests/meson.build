have_libraries = (json_dep.found() and openssl_dep.found() and blas_dep.found()) or meson.is_cross_build()
if get_option('tests').enabled() and not have_libraries
  error('The tests need nlohmann/json, OpenSSL and a CBLAS.')
endif
# Debian's doctest has no pkg-config file, and finding its CMake package would need CMake.
if not cpp.has_header('doctest/doctest.h', required: get_option('tests')) or not have_libraries
  subdir_done()
endif
test_dep = declare_dependency(dependencies: meson.is_cross_build() ? gradwire_dep : gradwire_tcp_dep, include_directories: '.')
test_main = static_library('test_main', 'support/main.cpp')
long = 1200
tests_root = meson.current_source_dir()

# Each of the library's test files stands in one of these three lists.

# One rank's arithmetic. These also run on other processors, under an emulator.
of_kernels = [
  'compress/conformance_test.cpp',
  'compress/spec_test.cpp',
  'core/half_test.cpp',
  'core/parameters_test.cpp',
  'core/range_test.cpp',
  'device/host_test.cpp',
  'device/select_test.cpp',
  'io/crc32c_test.cpp',
  'optim/optimizers_test.cpp',
  'optim/schedule_test.cpp',
]
on_threads_and_mpi = [
  'comm/conformance_test.cpp',
  'comm/faults_test.cpp',
  'io/checkpoint_test.cpp',
  'io/checkpoints_test.cpp',
  'io/logs_test.cpp',
  'io/weights_test.cpp',
  'optim/muon_test.cpp',
  'step/compression_test.cpp',
  'strategy/data_parallel_test.cpp',
  'strategy/departures_test.cpp',
  'strategy/diloco_test.cpp',
  'strategy/endurance_test.cpp',
  'step/errors_test.cpp',
  'strategy/gradient_sync_test.cpp',
  'step/injected_faults_test.cpp',
  'step/layerwise_test.cpp',
  'step/overlap_test.cpp',
  'strategy/parameter_server_test.cpp',
  'strategy/periodic_test.cpp',
  'step/precision_test.cpp',
  'step/properties_test.cpp',
  'strategy/simulator_test.cpp',
  'train/evaluator_test.cpp',
  'train/metrics_test.cpp',
  'train/strategies_test.cpp',
  'train/streams_test.cpp',
  'train/trainer_test.cpp',
]
on_threads_only = [
  'comm/launcher_test.cpp',
  'comm/meeting_point_test.cpp',
  'comm/meeting_test.cpp',
  'comm/processes_test.cpp',
  'comm/staging_test.cpp',
  'comm/tcp_test.cpp',
  'comm/threads_test.cpp',
  'comm/warnings_test.cpp',
  'io/carry_over_test.cpp',
  'io/formats_test.cpp',
  'io/kills_test.cpp',
  'io/sites_test.cpp',
  'io/two_jobs_test.cpp',
  'promises/bad_steps_test.cpp',
  'promises/counts_test.cpp',
  'promises/defaults_test.cpp',
  'promises/resume_test.cpp',
  'promises/writes_test.cpp',
  'step/buckets_test.cpp',
  'step/flights_test.cpp',
  'step/fork_test.cpp',
  'step/per_host_test.cpp',
  'step/tiles_test.cpp',
  'step/traffic_test.cpp',
  'swarm/backlog_test.cpp',
  'swarm/deaths_test.cpp',
  'swarm/features_test.cpp',
  'swarm/joins_test.cpp',
  'swarm/keepers_test.cpp',
  'swarm/membership_test.cpp',
  'swarm/refusals_test.cpp',
  'swarm/trainer_test.cpp',
  'train/flights_test.cpp',
  'train/sampler_test.cpp',
]

# Sanitizers replace operator new themselves.
counted_new = []
if get_option('b_sanitize') == 'none'
  counted_new = files('support/allocations.cpp')
  on_threads_only += 'step/allocation_test.cpp'
endif

# Headers and templates take most of a test's compile time, and a bundle compiles them once for all of its
# files. So all tests that use the step are one bundle, and one core builds it while the other builds the rest.
groups = {'kernels': of_kernels, 'comm': [], 'step': []}
foreach file : on_threads_and_mpi + on_threads_only
  name = file.startswith('comm/') ? 'comm' : 'step'
  groups += {name: groups[name] + [file]}
endforeach
bundle = [find_program('../scripts/bundle'), '@OUTPUT@', '@INPUT@']
sources = {}
foreach name, group : groups
  sources += {name: get_option('bundle_tests') ? custom_target(input: group, output: name + '_bundle.cpp', command: bundle) : files(group)}
endforeach

kernel_tests = executable('kernel_tests', sources['kernels'], dependencies: test_dep, link_with: test_main)
test('kernels', kernel_tests, suite: 'library', timeout: long)
if meson.is_cross_build()
  subdir_done()
endif

# -O1 takes a third less time than the default. With this flag, g++ still fuses multiply-adds as it does at -O2.
quickly = get_option('optimization') == '2' ? ['-O1', cpp.get_supported_arguments('-fexpensive-optimizations')] : []
backend_tests = static_library('backend_tests', sources['step'], sources['comm'],
  cpp_args: [quickly, '-DGRADWIRE_FIXTURES="@0@"'.format(tests_root / 'io/fixtures')], dependencies: [test_dep, json_dep, blas_dep])
thread_worlds = static_library('thread_worlds', 'support/thread_worlds.cpp', dependencies: test_dep)

thread_tests = executable('thread_tests', counted_new, dependencies: test_dep, link_whole: backend_tests, link_with: [thread_worlds, test_main])
# The tests of `comm` and `swarm` mostly wait for deadlines, so the edit loop runs them beside the others.
foreach name, others : {'threads, comm': ['io', 'optim', 'promises', 'step', 'strategy', 'train'], 'threads': ['comm', 'swarm']}
  test(name, thread_tests, suite: 'library', timeout: long,
    args: ['--test-suite-exclude=huge,soak', '--source-file-exclude=*tests/' + '/*,*tests/'.join(others) + '/*'])
endforeach
# What runs on MPI, on TCP alone. See support/thread_worlds.cpp.
on_tcp = '--source-file-exclude=*/' + ',*/'.join(on_threads_only)
test('tcp', thread_tests, args: [on_tcp, '--test-suite-exclude=huge,soak,one host'], env: {'RANKS_PER_TCP_HOST': '1'}, suite: 'long', timeout: long)
test('tcp, one host', thread_tests, args: [on_tcp, '--test-suite-exclude=huge,soak'], env: {'RANKS_PER_TCP_HOST': '7'}, suite: 'long', timeout: long)
test('tcp, pairs', thread_tests, args: [on_tcp, '--test-suite-exclude=huge,one host', '--source-file=*comm/*,*overlap_test*'],
  env: {'RANKS_PER_TCP_HOST': '2'}, suite: 'long', timeout: long)
test('soak-tcp', thread_tests, args: '--test-suite=soak', env: {'RANKS_PER_TCP_HOST': '1'}, suite: 'soak', timeout: 3 * long)
test('soak-threads', thread_tests, args: '--test-suite=soak', suite: 'soak', timeout: 3 * long)
test('threads, 2 GB', thread_tests, args: '--test-suite=huge', suite: 'huge', timeout: long)

if get_option('b_sanitize') != 'none'
  # The part of the library's tests for which a quick run has the time.
  conformance = custom_target(output: 'collectives_bundle.cpp', command: bundle, input: ['comm/conformance_test.cpp', 'comm/faults_test.cpp',
    'comm/threads_test.cpp', 'comm/meeting_test.cpp', 'comm/tcp_test.cpp', 'compress/conformance_test.cpp', 'support/thread_worlds.cpp'])
  conformance_tests = executable('conformance_tests', conformance, dependencies: [test_dep, json_dep], link_with: test_main)
  test('conformance', conformance_tests, args: ['--test-suite-exclude=huge', '--test-case-exclude=*64 MB*'], suite: 'conformance', timeout: long)
endif

python = find_program('python3')
skip = ['-c', 'import sys; print(sys.argv[1]); sys.exit(77)']
programs = environment({'PYTHONDONTWRITEBYTECODE': '1', 'EXAMPLES': meson.project_build_root() / 'examples', 'DATA': get_option('data')})

if torch != ''
  programs.set('TORCHRUN', torch / 'bin/torchrun')
endif

subdir('emulator')

# Building this is the test that the manual's code compiles.
to_cpp = [python, files('programs/manual_to_cpp.py'), '@OUTPUT@', '@INPUT@']
manual_args = ['-Wno-shadow', '-Wno-unused-variable', '-Wno-unused-but-set-variable']
# docs/torch.md has a check of its own. Meson does not notice a new page until it configures again.
manual_pages = files(run_command('sh', '-c', 'ls ../README.md ../docs/*.md | grep -v /torch.md', check: true).stdout().split())
manual = custom_target('manual', output: 'manual.cpp', input: manual_pages, command: to_cpp)
compiled_manual = static_library('manual', manual, dependencies: [emulator_headers, json_dep, openssl_dep, blas_dep], cpp_args: manual_args, override_options: ['optimization=0'])
test('manual', python, args: files('programs/manual_test.py'), depends: compiled_manual, suite: 'programs')

if mpi_dep.found()
  mpiexec = find_program('mpiexec.' + mpi_name, 'mpiexec')
  # Open MPI must be told that more ranks than cores, and root, are meant.
  programs.set('OMPI_MCA_rmaps_base_oversubscribe', '1')
  programs.set('PRTE_MCA_rmaps_default_mapping_policy', ':oversubscribe')
  programs.set('OMPI_ALLOW_RUN_AS_ROOT', '1')
  programs.set('OMPI_ALLOW_RUN_AS_ROOT_CONFIRM', '1')
  programs.set('MPIEXEC', mpiexec.full_path())
  programs.set('LSAN_OPTIONS', 'print_suppressions=0:suppressions=' + tests_root / 'support/mpi_leaks.txt')

  mpi_worlds = static_library('mpi_worlds', 'support/mpi_worlds.cpp', dependencies: [test_dep, gradwire_mpi_dep])
  mpi_tests = executable('mpi_tests', dependencies: gradwire_mpi_dep, link_whole: [backend_tests, mpi_worlds])
  on_mpi = ['-n', '7', mpi_tests, '--source-file-exclude=*/' + ',*/'.join(on_threads_only)]
  # A quick run takes the tests in which the transport matters most.
  on_the_wire = '*comm/*,*overlap_test*,*faults_test*,*departures_test*'
  test('mpi', mpiexec, args: [on_mpi, '--test-suite-exclude=huge,soak', '--source-file=' + on_the_wire], env: programs, suite: 'mpi', timeout: long)
  test('mpi, the rest', mpiexec, args: ['-n', '7', mpi_tests, '--test-suite-exclude=huge,soak', on_mpi[-1] + ',' + on_the_wire], env: programs,
    suite: ['long', 'mpi-long'], timeout: long)
  test('soak-mpi', mpiexec, args: [on_mpi, '--test-suite=soak'], env: programs, suite: 'soak', timeout: 3 * long)
  if mpi_name == 'mpich'
    # MPICH can pretend that its ranks are on several hosts.
    three_hosts = programs
    three_hosts.set('MPIR_CVAR_NUM_CLIQUES', '3')
    test('mpi, three hosts', mpiexec, env: three_hosts, suite: 'long', timeout: long,
      args: [on_mpi, '--test-suite-exclude=huge,one host', '--source-file=*comm/*,*overlap_test*'])
  endif
  test('mpi, 2 GB', mpiexec, args: [on_mpi, '--test-suite=huge'], env: programs, suite: 'huge', timeout: long)

  mpi_job = executable('mpi_job', 'programs/mpi_job.cpp', dependencies: gradwire_mpi_dep, override_options: ['optimization=0'])
  frozen_peer = executable('frozen_peer', 'programs/frozen_peer.cpp', dependencies: gradwire_mpi_dep, override_options: ['optimization=0'])
  programs.set('MPI_JOB', mpi_job.full_path())
  breakdown = executable('breakdown', 'programs/breakdown.cpp', dependencies: [gradwire_mpi_dep, json_dep],
    override_options: ['optimization=0'], build_by_default: false)
  test('breakdowns', python, args: files('programs/breakdown_test.py'), env: programs, depends: breakdown, suite: ['long', 'launcher'], timeout: long)
  test('mpi jobs', python, args: files('programs/mpi_job_test.py'), env: programs, depends: [mpi_job, frozen_peer], suite: 'mpi', timeout: long)
else
  test('mpi', python, args: skip + 'no MPI was found', suite: 'mpi')
endif

subdir('c')
subdir('cuda')
subdir('torch')

test('short examples', python, args: files('programs/examples_test.py'), env: programs, depends: short_examples, suite: 'programs', timeout: long)

oldest_clang = find_program('clang++-14', required: false)
if not oldest_clang.found()
  test('clang 14', python, args: skip + 'it needs clang++-14', suite: 'compilers')
else
  json_args = run_command('pkg-config', '--cflags', 'nlohmann_json', check: false).stdout().split()
  every_strategy = custom_target(input: 'packaging/every_strategy.cpp', output: 'every_strategy', depfile: 'every_strategy.d',
    command: [oldest_clang, '-std=c++20', '-pthread', '-Wall', '-Wextra', '-Wpedantic', '-Werror', '-I' + meson.project_source_root() / 'include',
      json_args, '-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@'])
  test('clang 14', find_program('env'), args: [every_strategy, meson.current_build_dir() / 'every_strategy.saved'], depends: every_strategy,
    suite: 'compilers')
endif

test('planted faults', python, args: files('swarm/planted_faults_test.py'), env: {'CXX': cpp.cmd_array()[-1]}, suite: 'long', timeout: long)
test('scripts', python, args: files('packaging/scripts_test.py'), suite: 'scripts', timeout: long)
programs.set('CXX', cpp.cmd_array()[-1])
test('skipped steps', python, args: files('programs/skipped_steps_test.py'), env: programs, suite: 'compilers', timeout: long)
test('misfits', python, args: files('packaging/misfits_test.py'), env: {'CXX': cpp.cmd_array()[-1]}, suite: 'long', timeout: long)
test('packaging', python, args: mpi_dep.found() ? files('packaging/packaging_test.py') : skip + 'no MPI was found', env: {'TORCH': torch}, suite: 'long', timeout: 3 * long)

if have_tools
  programs.set('PERF', gradwire_perf.full_path())
  foreach name, setting : {'churn': ['long', '60'], 'soak-churn': ['soak', '2000']}
    test(name, python, args: [files('swarm/churn.py'), swarm_member, setting[1]], suite: setting[0], timeout: 3 * long)
  endforeach
  test('gradwire-perf', python, args: [files('programs/perf_test.py'), 'OnTheHost'], env: programs, depends: gradwire_perf, suite: 'programs', timeout: long)
else
  test('gradwire-perf', python, args: skip + 'the benchmarks are not built', suite: 'programs')
endif

if have_train
  network_tests = executable('network_tests', 'examples/network_test.cpp', 'examples/loader_test.cpp', dependencies: [test_dep, network_dep], link_with: [test_main, multiply])
  test('network', network_tests, suite: 'programs')
  test('gradwire-train', python, args: files('programs/train_test.py'), env: programs, depends: gradwire_train, suite: 'programs', timeout: long)
  with_readers = programs
  with_readers.prepend('PYTHONPATH', meson.project_source_root() / 'build/readers')
  test('gradwire-train, files', python, args: files('programs/files_test.py'), env: with_readers, depends: gradwire_train, suite: 'programs', timeout: long)
  test('gradwire-train, --out', python, args: files('programs/out_folder_test.py'), env: programs, depends: gradwire_train, suite: 'programs', timeout: long)
  test('gradwire-train, strategies', python, args: files('programs/strategies_test.py'), env: programs, depends: gradwire_train, suite: 'programs', timeout: long)
  test('gradwire-train, tcp', python, args: files('programs/tcp_test.py'), env: programs,
    depends: [gradwire_train, have_tools ? gradwire_perf : []], suite: 'programs', timeout: long)
  test('gradwire-lm', python, args: torch_dep.found() ? files('programs/lm_test.py') : skip + 'the option torch names no LibTorch', env: programs,
    depends: torch_dep.found() ? gradwire_lm : [], suite: 'torch', timeout: long)
  test('gradwire-train, swarm', python, args: files('programs/swarm_test.py'), env: programs, depends: gradwire_train, suite: 'programs', timeout: long)
  test('restart', python, args: [files('programs/restart_test.py'), 'Recipe'], env: programs, depends: gradwire_train, suite: ['long', 'launcher'], timeout: long)
  test('soak-kills', python, args: [files('programs/restart_test.py'), 'Kills'], env: programs, depends: gradwire_train, suite: 'soak', timeout: 3 * long)
  test('dlib', python, args: dlib_dep.found() ? files('programs/dlib_test.py') : skip + 'dlib was not found', env: programs,
    depends: dlib_dep.found() ? dlib_trainer : [], suite: 'long', timeout: long)
  test('accuracy', python, args: files('programs/accuracy_test.py'), env: programs, depends: [gradwire_train, short_examples], suite: 'long', timeout: 3 * long)
else
  test('gradwire-train', python, args: skip + 'OpenSSL, OpenBLAS, zlib, CLI11, nlohmann/json or Eigen is missing', suite: 'programs')
endif
