#include <gradwire/comm/threads.hpp>
#include <mutex>

#include "support/processes.hpp"
#include "support/worlds.hpp"

using test::stderr_of;

TEST_CASE("without a log, a warning is one line on stderr that names the rank once") {
  const auto printed = [](std::string_view message) {
    return stderr_of([&] {
      gw::run_threads(3, [&](gw::Threads& world) {
        const gw::AnyBackend alone = world.split(world.rank());
        if (world.rank() == 1) alone.channel().warn(message);
      });
    });
  };
  CHECK(printed("it is late.") == "gradwire: rank 1: it is late.\n");
  CHECK(printed("rank 1 is late.") == "gradwire: rank 1 is late.\n");
  CHECK(printed("rank 12 is late.") == "gradwire: rank 1: rank 12 is late.\n");
  CHECK(printed(std::string_view("a\nb\r\x1b[2J\0%s", 11)) == "gradwire: rank 1: a b\\x0d\\x1b[2J\\x00%s\n");
}

TEST_CASE("what all ranks would say is printed once, and a log gets it from each and as it is") {
  const auto rank = [](gw::Threads& world) { world.split(0, -world.rank()).channel().warn_once("a\nb"); };
  CHECK(stderr_of([&] { gw::run_threads(3, rank); }) == "gradwire: rank 2: a b\n");

  std::mutex mutex;
  std::vector<std::string> lines;
  const auto log = [&](std::string_view line) {
    const std::scoped_lock lock(mutex);
    lines.emplace_back(line);
  };
  CHECK(stderr_of([&] { gw::run_threads(3, rank, {.log = log}); }).empty());
  CHECK(lines == std::vector<std::string>(3, "gradwire: a\nb"));
}

TEST_CASE("without a log, every backend prints that half of a deadline has passed") {
  std::string expected;
  const std::string printed = stderr_of([&] {
    test::on_every_backend(
        [&](gw::AnyBackend& world) {
          world.barrier();
          if (world.rank() == 0)
            expected += "gradwire: rank 0 waited in barrier for rank 1 for half of its 2 s.\n";
          if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1400));
          world.barrier();
        },
        {.sizes = {2}, .options = {.timeout = gw::Seconds(2)}});
  });
  CHECK(printed == expected);
}
