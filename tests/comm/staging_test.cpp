#include <gradwire/comm/transport/shm/staging_copy.hpp>
#include <numeric>
#include <vector>

#include "support/checks.hpp"

TEST_CASE("a staging copy goes past the caches only while that is much faster") {
  gw::detail::StagingCopy copy;
  const auto streamed_of_256 = [&](double cached, double streamed) {
    int count = 0;
    for (int piece = 0; piece < 256; ++piece) {
      count += copy.streams();
      const double interruption = piece % 3 == 1 ? 100 : 0;
      copy.count((copy.streams() ? streamed : cached) + interruption);
    }
    return count;
  };
  CHECK(streamed_of_256(1, 2) == 3);
  CHECK(streamed_of_256(5, 1) == 253);
  CHECK(streamed_of_256(1.5, 1) == 3);
}

TEST_CASE("a staging copy writes the same bytes either way") {
  gw::detail::StagingCopy copy;
  for (std::size_t piece = 0; piece < 8; ++piece) {
    std::vector<int> from(5001 + piece), to(from.size() + 2, -1);
    std::iota(from.begin(), from.end(), static_cast<int>(piece));
    copy(std::as_bytes(std::span(from)), std::as_writable_bytes(std::span(to).subspan(1)).data());
    CHECK(std::ranges::equal(from, std::span(to).subspan(1, from.size())));
    CHECK((to.front() == -1 && to.back() == -1));
  }
}
