#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/compress/chain.hpp"
#include "gradwire/core/algorithms.hpp"

namespace gradwire::detail {

/// The sum of several sparse messages on the host, kept as their lists of indices and values. It yields any
/// range of the sum on demand.
class SparseSum {
 public:
  /// For up to `lists` messages with `capacity` values in all.
  GRADWIRE_COLD SparseSum(std::size_t capacity, std::size_t lists)
      : indices_(allocate_on_host<std::uint32_t>(capacity)), values_(allocate_on_host<float>(capacity)) {
    lists_.reserve(lists);
  }

  [[nodiscard]] std::size_t capacity() const { return values_.size(); }
  void clear() { lists_.clear(); }

  /// Adds `factor` times a message about `length` values.
  template <class C>
  void add(Host& host, const C& codec, std::span<const std::byte> message, std::size_t length, float factor) {
    const std::size_t first = lists_.empty() ? 0 : lists_.back().end;
    const Range list{first, first + unpack(host, codec, message, length, indices_.span().subspan(first),
                                           values_.span().subspan(first))};
    if (list.empty()) return;
    require_rising(list.of(indices_.span()), length);
    convert<float>(host, list.of(values_.span()), list.of(values_.span()), factor);
    lists_.push_back(list);
  }

  /// Adds the sum's `range` to `sums`.
  void add_to(Range range, std::span<float> sums) const {
    for_entries(range, [&](std::size_t at, float value) { sums[at] += value; });
  }

  /// Undoes `add_to` on zeros.
  void clear_from(Range range, std::span<float> sums) const {
    for_entries(range, [&](std::size_t at, float /*value*/) { sums[at] = 0; });
  }

  /// Of the sum's `range`. `zeros` is as long, and holds zeros before and after.
  [[nodiscard]] double squares(Range range, std::span<float> zeros) const {
    add_to(range, zeros);
    double total = 0;
    for_entries(range, [&](std::size_t at, float /*value*/) {
      const double sum = std::exchange(zeros[at], 0.0f);
      total += sum * sum;
    });
    return total;
  }

 private:
  template <class Use>
  void for_entries(Range range, const Use& use) const {
    for (const Range list : lists_) {
      const std::span<const std::uint32_t> indices = list.of(indices_.span());
      std::size_t i = partition_index(indices, [&](std::uint32_t index) { return index < range.begin; });
      for (; i < indices.size() && indices[i] < range.end; ++i)
        use(indices[i] - range.begin, values_[list.begin + i]);
    }
  }

  Buffer<std::uint32_t> indices_;
  Buffer<float> values_;
  std::vector<Range> lists_;
};

}  // namespace gradwire::detail
