#include <doctest/doctest.h>

#include <gradwire/swarm/backlog.hpp>

namespace {

struct Join {
  std::size_t bytes_sent;  ///< When the members begin to wait.
  bool has_caught_up;
};

/// A run makes a record of 1 MB in each step, and the link carries so many bytes meanwhile.
Join join_at(std::size_t link_bytes_per_step, std::size_t snapshot) {
  constexpr std::size_t record = 1'000'000;
  gradwire::detail::Backlog backlog;
  backlog.add_snapshot(snapshot);
  std::size_t sent = snapshot, carried = 0, next_receipt = snapshot;
  while (!backlog.is_short() && !backlog.is_hopeless() && sent < 100 * snapshot) {
    backlog.add(record);
    sent += record;
    carried = std::min(sent, carried + link_bytes_per_step);
    for (; next_receipt <= carried; next_receipt += record) backlog.confirm_oldest();
  }
  return {sent, !backlog.is_hopeless()};
}

}  // namespace

TEST_CASE("a join takes at most three times the state's bytes, whatever the link's rate") {
  constexpr std::size_t snapshot = 300'000'000;
  for (const std::size_t percent : {10U, 90U, 100U, 101U, 110U, 140U, 160U, 1000U}) {
    CAPTURE(percent);
    const Join join = join_at(percent * 10'000, snapshot);
    CHECK(join.bytes_sent <= 3 * snapshot + 1'000'000);
    CHECK(join.has_caught_up == (percent > 150));
  }
}
