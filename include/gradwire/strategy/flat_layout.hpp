#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/parameters.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/state.hpp"

namespace gradwire::detail {

struct FlatTensor {
  std::size_t slot = 0;
  Range range;
  TensorOptions options;
  std::size_t fragment = 0;
};

/// The trainable tensors, laid end to end in one array. Those that a codec may compress come first.
struct FlatLayout {
  std::vector<FlatTensor> tensors;
  std::size_t compressible = 0;
  std::size_t count = 0;
  std::size_t fragments = 1;

  GRADWIRE_COLD static FlatLayout of(std::span<const Tensor> all, std::size_t dense_below) {
    FlatLayout layout;
    for (const bool compressible : {true, false}) {
      for (std::size_t slot = 0; slot < all.size(); ++slot) {
        const TensorOptions& options = all[slot].options;
        const std::size_t size = all[slot].weights.size();
        if (size == 0 || options.frozen || (options.compress && size >= dense_below) != compressible)
          continue;
        layout.tensors.push_back({slot, {layout.count, layout.count + size}, options});
        layout.count += size;
      }
      if (compressible) layout.compressible = layout.count;
    }
    return layout;
  }

  /// The same with up to so many fragments of nearly equal size: each tensor, the largest first, goes to the
  /// fragment that is shortest so far.
  GRADWIRE_COLD [[nodiscard]] FlatLayout in_fragments(std::size_t most) const {
    FlatLayout layout = *this;
    layout.fragments = std::max<std::size_t>(1, std::min(most, tensors.size()));
    std::vector<std::size_t> by_size(tensors.size());
    std::iota(by_size.begin(), by_size.end(), std::size_t{0});
    const auto size_at = [this](std::size_t index) { return tensors[index].range.size(); };
    heap_sort(by_size, [&](std::size_t a, std::size_t b) {
      return size_at(a) != size_at(b) ? size_at(a) > size_at(b) : a < b;
    });
    std::vector<std::size_t> lengths(layout.fragments);
    for (const std::size_t index : by_size) {
      const std::size_t shortest = layout.tensors[index].fragment = index_of_least(lengths);
      lengths[shortest] += size_at(index);
    }
    return layout;
  }

  GRADWIRE_COLD [[nodiscard]] std::size_t longest_fragment() const {
    std::vector<std::size_t> lengths(fragments);
    std::size_t longest = 0;
    for (const FlatTensor& tensor : tensors)
      longest = std::max(longest, lengths[tensor.fragment] += tensor.range.size());
    return longest;
  }
};

/// Tensors like the model's, without gradients, in an array that has its layout.
template <Real T, Device D>
GRADWIRE_COLD Parameters<T, D> tensors_over(const Parameters<T, D>& model, const FlatLayout& layout,
                                            std::span<T> values, bool scales_rates) {
  Parameters<T, D> tensors(model.device());
  for (const FlatTensor& flat : layout.tensors) {
    const Tensor& original = model[{flat.slot}];
    Tensor tensor{original.name, original.shape,   flat.range.of(values), {},
                  flat.options,  original.strides, flat.fragment};
    if (!scales_rates) tensor.options.lr_scale = 1;
    tensors.table()->add(std::move(tensor));
  }
  return tensors;
}

/// Shows an array that has the model's layout, tensor by tensor.
template <Real T, Device D>
GRADWIRE_COLD void visit_tensors(const Parameters<T, D>& model, const FlatLayout& layout,
                                 std::string_view name, std::span<T> values, Spread spread,
                                 StateVisitor visit) {
  for (const FlatTensor& flat : layout.tensors)
    visit({model[{flat.slot}].name, name, 0, flat.range.of(values), true, spread});
}

}  // namespace gradwire::detail
