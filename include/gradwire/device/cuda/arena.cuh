#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "gradwire/core/function_ref.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/device/scratch.hpp"

namespace gradwire::detail {

/// A GPU's temporary memory, as one stack of bytes that goes on from chunk to chunk. A step that repeats the
/// one before allocates nothing.
class ScratchArena {
 public:
  template <Element T>
  Lease<T> lease(std::size_t count, FunctionRef<Buffer<std::byte>(std::size_t)> allocate) {
    const std::size_t bytes = round_up(checked_bytes(count, sizeof(T)), alignment);
    if (bytes == 0) return {{}, top_, top_};
    std::size_t base = 0, index = 0;
    while (index < chunks_.size() && std::max(top_, base) + bytes > base + chunks_[index].size())
      base += chunks_[index++].size();
    if (index == chunks_.size()) {
      // While nothing is in use, one chunk takes the place of all.
      const std::size_t length = std::max(bytes, round_up(peak_ == 0 ? base : base / 4, alignment));
      if (peak_ == 0) chunks_.clear(), base = index = 0;
      chunks_.push_back(allocate(length));
    }
    const std::size_t begin = std::max(top_, base);
    peak_ = std::max(peak_, begin + bytes);
    return {elements_in<T>(chunks_[index].span().subspan(begin - base, bytes)).first(count), top_,
            begin + bytes};
  }

  [[nodiscard]] std::size_t top() const { return top_; }
  void restore(std::size_t top) { top_ = top; }

  /// Memory whose lease has ended, but which kernels that are held back will use.
  [[nodiscard]] std::size_t held_bytes() const { return peak_ - top_; }
  /// The next leases keep clear of it.
  void skip_held() { top_ = peak_; }
  /// No kernel is held back.
  void release_held() { peak_ = top_; }

 private:
  static constexpr std::size_t alignment = 256;

  std::vector<Buffer<std::byte>> chunks_;
  std::size_t top_ = 0, peak_ = 0;
};

}  // namespace gradwire::detail
