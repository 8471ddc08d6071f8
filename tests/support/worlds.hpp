#pragma once

// Tests that call `on_every_backend` are linked twice: with worlds of threads, and with worlds of MPI.

#include <functional>
#include <gradwire/comm/backend.hpp>
#include <vector>

#include "support/checks.hpp"

namespace test {

struct Worlds {
  std::vector<int> sizes{1, 2, 3, 4, 7};
  gw::BackendOptions options{.timeout = gw::Seconds(120)};
  /// Leaves out the user's transport, which can neither probe nor pass on news.
  bool built_in_only = false;
  bool over_tcp = true;
};

/// A rank throws this to end as a failing program would. It does not fail the test.
struct Quit : std::exception {
  [[nodiscard]] const char* what() const noexcept override { return "the disk is on fire"; }
};

using Body = std::function<void(gw::AnyBackend&)>;

/// Runs `body` on every rank of a new world, for each backend and size.
void on_every_backend(const Body& body, const Worlds& worlds = {});

inline void run_labelled(const Body& body, gw::AnyBackend& world, const std::string& backend) {
  INFO(backend, ", rank ", world.rank(), " of ", world.size());
  body(world);
}

inline std::size_t rank_of(const gw::AnyBackend& world) { return static_cast<std::size_t>(world.rank()); }
inline std::size_t size_of(const gw::AnyBackend& world) { return static_cast<std::size_t>(world.size()); }

/// Whether every rank holds the bits that rank 0 does.
template <class T>
bool same_on_all_ranks(gw::AnyBackend& world, const std::vector<T>& values) {
  std::vector<T> first = values;
  world.broadcast(first, 0);
  return same_bits(first, values);
}

}  // namespace test
