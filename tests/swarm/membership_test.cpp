#include <doctest/doctest.h>

#include "swarm/simulation.hpp"

namespace {

void simulate(std::uint64_t schedules) {
  simulation::Coverage seen;
  for (std::uint64_t seed = 0; seed < schedules; ++seed) {
    CAPTURE(seed);
    REQUIRE_NOTHROW(simulation::Schedule(gradwire::detail::mix64(seed), seen).run());
  }
  MESSAGE(schedules, " schedules: ", seen.commits, " commits by votes, ", seen.commits_by_change,
          " by a change, ", seen.undone, " undone; ", seen.joins, " joins, ", seen.leaves, " leaves, ",
          seen.expulsions, " expulsions; ", seen.ends_with_quorum, " went on, and ", seen.ends_without,
          " had no quorum left");
  for (const std::int64_t count : {seen.commits_by_change, seen.undone, seen.leaves, seen.expulsions,
                                   seen.ends_with_quorum, seen.ends_without})
    CHECK(count > static_cast<std::int64_t>(schedules / 50));
}

}  // namespace

TEST_CASE("members agree on every transaction and membership, and a quorum goes on") { simulate(2'000); }
TEST_CASE("they do so in 100,000 schedules" * doctest::test_suite("soak")) { simulate(100'000); }

TEST_CASE("a quorum is more than half, or half with the oldest") {
  const gradwire::detail::Membership four{1, 0, {7, 3, 9, 5}};
  CHECK(four.is_quorum([](int member) { return member != 7; }));
  CHECK(four.is_quorum([](int member) { return member > 6; }));
  CHECK_FALSE(four.is_quorum([](int member) { return member < 6; }));
  CHECK_FALSE(four.is_quorum([](int member) { return member == 7; }));
}
