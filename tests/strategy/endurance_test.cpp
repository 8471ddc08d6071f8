#include <unistd.h>

#include <fstream>
#include <iostream>

#include "support/strategies.hpp"

namespace {

/// Of this process, or 0 off Linux.
std::int64_t resident_bytes() {
  std::int64_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace

TEST_CASE("after 100,000 steps all ranks hold the same bits, in no more memory" *
          doctest::test_suite("soak")) {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const char* codec : {"none", "topk:0.1+quantize:8"}) {
          test::Bowl model(test::rank_of(world));
          test::AnyStep dp(world, model.params, gw::parse_codec(codec), gw::AdamW{}, {.check_every = 1000});
          std::int64_t early = 0;
          std::size_t applied = 0;
          for (std::size_t step = 0; step < 100'000; ++step) {
            if (step == 5000) early = resident_bytes();
            model.backward(test::rank_of(world), step);
            applied += dp.step().applied;
          }
          const std::int64_t growth = resident_bytes() - early;
          CHECK(applied == 100'000);
          CHECK(test::same_on_all_ranks(world, model.w));
          CHECK(early > 0);
          CHECK(growth < 500'000);  // A leak of one allocation a step would be 3 MB.
          if (world.rank() == 0)
            std::cout << codec << ": memory grew by " << growth << " bytes\n" << std::flush;
        }
      },
      test::of_size(4));
}
