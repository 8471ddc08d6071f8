#include <deque>
#include <gradwire/step/buckets.hpp>

#include "support/checks.hpp"

using Slots = std::vector<std::vector<std::size_t>>;

namespace {

/// A negative size stands for a tensor with `.compress = false`.
std::vector<gw::detail::Bucket> plan(const std::vector<int>& sizes, bool compress) {
  std::deque<test::Floats> memory;
  std::vector<gw::Tensor> tensors;
  tensors.reserve(sizes.size());
  for (const int size : sizes) {
    tensors.push_back(
        {"", {}, memory.emplace_back(static_cast<std::size_t>(std::abs(size))), {}, {.compress = size >= 0}});
  }
  return gw::detail::plan_buckets(
      tensors, {160, 160, 10}, [&](const gw::Tensor& tensor) { return compress && tensor.options.compress; },
      1, [](const gw::Tensor& /*tensor*/) { return false; });
}

Slots slots_of(const std::vector<gw::detail::Bucket>& buckets) {
  Slots slots;
  for (const gw::detail::Bucket& bucket : buckets) {
    slots.emplace_back();
    std::size_t offset = 0;
    for (const gw::detail::Member& member : bucket.members) {
      slots.back().push_back(member.slot);
      CHECK(member.range.begin == std::exchange(offset, member.range.end));
    }
    CHECK(offset == bucket.count);
  }
  return slots;
}

}  // namespace

TEST_CASE("buckets are whole tensors, from the last to the first") {
  CHECK(slots_of(plan({100, 100, 50, 0, 10}, true)) == Slots{{1, 2, 4}, {0}});
  CHECK(slots_of(plan({5, 500, 5}, true)) == Slots{{1}, {0, 2}});
  CHECK(slots_of(plan({50, -2, 50, -2}, true)) == Slots{{1, 3}, {0, 2}});
  CHECK(slots_of(plan({50, 2, 50, 2}, false)) == Slots{{2}, {1, 3}, {0}});
}
