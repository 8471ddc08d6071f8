#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

/// Checks before each step that a sync's tensors still fit its plan. It allocates only when it is made.
class TableGuard {
 public:
  template <Device D>
  TableGuard(TensorTable& table, const D& device) : count_(count_of(table)) {
    table.follow_weights();
    regions_.reserve(2 * table.parameters().size());
    require_on(device, table.buffers());
    require_sound(table, device);
  }

  template <Device D>
  void check(TensorTable& table, const D& device) {
    table.follow_all();
    check_as_bound(table, device);
    // To list a framework's parameters takes longer than a small model's step.
    if (table.framework() != nullptr && checks_++ % 64 == 0) table.framework()->require_complete();
  }

  /// Here and not in `rebind`, where two tensors that swap their memory would overlap for a moment.
  template <Device D>
  void check_as_bound(const TensorTable& table, const D& device) {
    require_same_count(table);
    if (table.rebinds() != rebinds_seen_) require_sound(table, device);
  }

  void require_same_count(const TensorTable& table) const {
    if (count_of(table) == count_) return;
    throw InvalidArgument(
        "a tensor was added after the sync was made. Add all first; rebind takes memory that comes late.");
  }

 private:
  struct Region {
    std::span<const std::byte> bytes;
    const Tensor* tensor;
  };

  static std::size_t count_of(const TensorTable& table) {
    return table.parameters().size() + table.buffers().size();
  }

  template <Device D>
  void require_sound(const TensorTable& table, const D& device) {
    require_on(device, table.parameters());
    require_disjoint(table);
    rebinds_seen_ = table.rebinds();
  }

  template <Device D>
  static void require_on(const D& device, std::span<const Tensor> tensors) {
    for (const Tensor& tensor : tensors) {
      for (const View& view : {tensor.weights, tensor.gradient}) {
        if (view.empty() || device.holds(view.bytes())) continue;
        throw InvalidArgument(text("tensor ", in_quotes(tensor.name), " is not in the memory of ", D::name,
                                   " that its Parameters were made for."));
      }
    }
  }

  /// Memory that is listed twice would be averaged or updated twice.
  void require_disjoint(const TensorTable& table) {
    regions_.clear();
    for (const Tensor& tensor : table.parameters()) {
      for (const View& view : {tensor.weights, tensor.gradient}) {
        if (!view.empty()) regions_.push_back({view.bytes(), &tensor});
      }
    }
    heap_sort(regions_, [](const Region& a, const Region& b) {
      return a.bytes.data() == b.bytes.data() ? a.tensor < b.tensor
                                              : std::less{}(a.bytes.data(), b.bytes.data());
    });
    for (std::size_t i = 1; i < regions_.size(); ++i) {
      if (!overlap(regions_[i - 1].bytes, regions_[i].bytes)) continue;
      throw InvalidArgument(text("tensor ", in_quotes(regions_[i - 1].tensor->name), " shares memory with ",
                                 in_quotes(regions_[i].tensor->name), ". Add tied weights once."));
    }
  }

  std::size_t count_;
  std::uint64_t rebinds_seen_ = 0, checks_ = 0;
  std::vector<Region> regions_;
};

}  // namespace gradwire::detail
