#include <gradwire/core/range.hpp>

#include "support/checks.hpp"

TEST_CASE("a partition covers every element once, in parts that differ by at most one unit") {
  for (const std::size_t count : {0UL, 1UL, 5UL, 97UL, 1024UL, (1UL << 33U) + 5}) {
    for (const int parts : {1, 2, 3, 7, 64}) {
      for (const std::size_t unit : {1UL, 16UL, 256UL}) {
        const gw::detail::Partition partition{count, parts, unit};
        std::size_t next = 0;
        bool sound = true;
        for (int part = 0; part < parts; ++part) {
          const gw::detail::Range range = partition[part];
          sound = sound && range.begin == next && range.size() <= partition.longest();
          sound = sound && (range.end == count ||
                            (range.end % unit == 0 && range.size() + unit >= partition.longest()));
          next = range.end;
        }
        CHECK(sound);
        CHECK(next == count);
      }
    }
  }
}
