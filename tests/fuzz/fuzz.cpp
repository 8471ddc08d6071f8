// libFuzzer's entry points, for each parser that is ours. scripts/fuzz builds and runs it.

#include <map>

#include "fuzz/checkpoint.hpp"
#include "fuzz/codecs.hpp"
#include "fuzz/data_files.hpp"
#include "fuzz/schedules.hpp"
#include "fuzz/wire.hpp"

namespace {

void (*parse)(std::string_view input) = nullptr;

}  // namespace

/// The first argument names the target. Its seeds go to the folder "corpus".
// NOLINTNEXTLINE(readability-identifier-naming,readability-non-const-parameter)
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::map<std::string_view, fuzz::Target> targets{{"--checkpoint", fuzz::checkpoint},
                                                         {"--message", fuzz::message},
                                                         {"--spec", fuzz::spec},
                                                         {"--schedule", fuzz::schedule},
                                                         {"--data", fuzz::data_file},
                                                         {"--frames", fuzz::frames},
                                                         {"--hello", fuzz::hello}};
  const fuzz::Target target = targets.at(*argc > 1 ? (*argv)[1] : "");
  std::filesystem::create_directory("corpus");
  int number = 0;
  for (const std::string& seed : target.seeds()) fuzz::write("corpus/seed-" + std::to_string(number++), seed);
  parse = target.parse;
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* input, std::size_t size) {
  parse({input, size});
  return 0;
}
