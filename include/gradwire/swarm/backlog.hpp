#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <numeric>

namespace gradwire::detail {

/// The letters that a newcomer has yet to confirm, by their lengths. They decide when the members wait for
/// it.
class Backlog {
 public:
  /// The snapshot comes before any other letter.
  void add_snapshot(std::size_t bytes) {
    snapshot_bytes_ = bytes;
    lengths_.push_back(bytes);
  }

  void add(std::size_t bytes) {
    later_bytes_ += bytes;
    lengths_.push_back(bytes);
  }

  void confirm_oldest() {
    if (lengths_.empty()) return;
    lengths_.pop_front();
    has_confirmed_ = true;
  }

  [[nodiscard]] bool has_snapshot() const { return snapshot_bytes_ > 0; }
  [[nodiscard]] bool empty() const { return lengths_.empty(); }

  /// The newcomer has nearly caught up.
  [[nodiscard]] bool is_short() const {
    return empty() || (has_confirmed_ && bytes() <= std::max(2 * lengths_.back(), little));
  }

  /// The waiting records outweigh the state, or twice its weight of them has not let the newcomer catch up.
  /// The second bounds a join on a link that carries records barely faster than the run makes them.
  [[nodiscard]] bool is_hopeless() const {
    const std::size_t limit = std::max(snapshot_bytes_, 2 * little);
    const std::size_t waiting = bytes() - (has_confirmed_ ? 0 : snapshot_bytes_);
    return waiting > limit || (later_bytes_ > 2 * limit && !is_short());
  }

 private:
  static constexpr std::size_t little = 256 << 10;

  [[nodiscard]] std::size_t bytes() const { return std::reduce(lengths_.begin(), lengths_.end()); }

  std::deque<std::size_t> lengths_;
  std::size_t snapshot_bytes_ = 0, later_bytes_ = 0;
  bool has_confirmed_ = false;
};

}  // namespace gradwire::detail
