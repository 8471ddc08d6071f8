#pragma once

#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "gradwire/core/device.hpp"
#include "gradwire/core/random.hpp"
#include "gradwire/core/tensor_table.hpp"

namespace gradwire {
namespace detail {

template <class E, class T>
concept StoredAs = std::same_as<E, T> || (std::same_as<T, float> && Float16<canonical_t<E>>);

/// A view of memory that a `Parameters<T>` can borrow. It refuses other types and temporaries.
template <Real T>
struct TensorMemory : View {
  TensorMemory() = default;

  template <WritableElements R>
    requires std::ranges::borrowed_range<R> && StoredAs<std::ranges::range_value_t<R>, T>
  TensorMemory(R&& elements) : View(std::forward<R>(elements)) {}

  template <StoredAs<T> E>
  TensorMemory(E* first, Count count) : View(std::span(first, static_cast<std::size_t>(count))) {}
};

}  // namespace detail

/// A model's tensors, by name. It borrows their memory and never copies it. A copy of a `Parameters` is
/// another handle to the same list, as is the one that a sync keeps.
///
/// `T` is the type of sums and updates. With float, tensors may also be `Half` or `BFloat16`.
template <Real T = float, class D = Host>
class Parameters {
 public:
  Parameters() = default;
  explicit Parameters(D device) : device_(std::move(device)) {}
  // With these declared, a move copies, so no handle is ever left empty.
  Parameters(const Parameters&) = default;
  Parameters& operator=(const Parameters&) = default;
  ~Parameters() = default;

  /// An empty gradient counts as zeros until `rebind` supplies one.
  Slot add(std::string_view name, detail::TensorMemory<T> weights, detail::TensorMemory<T> gradient,
           Shape shape = {}, TensorOptions options = {}) {
    return table_->add({std::string(name), std::move(shape), weights, gradient, options});
  }

  /// The same without a shape. As a template it yields to the other where braces fit both.
  template <std::same_as<TensorOptions> Options = TensorOptions>
  Slot add(std::string_view name, detail::TensorMemory<T> weights, detail::TensorMemory<T> gradient,
           const Options& options) {
    return add(name, weights, gradient, Shape(), options);
  }

  /// A tensor without a gradient, such as batch-norm statistics or a counter. A step that is not applied
  /// rolls it back. Of the options, only `frozen` counts.
  void add_buffer(std::string_view name, View values, Shape shape = {}, TensorOptions options = {}) {
    table_->add_buffer({std::string(name), std::move(shape), values, {}, {.frozen = options.frozen}});
  }

  /// Another name of tied weights. They load from a file that has either name, and are saved under both.
  void add_alias(Slot slot, std::string_view name) { table_->add_alias(slot, std::string(name)); }

  /// Points a slot at memory that came late or moved. Residuals and optimizer state stay with the slot.
  void rebind(Slot slot, detail::TensorMemory<T> weights, detail::TensorMemory<T> gradient) {
    table_->rebind(slot, weights, gradient);
  }

  const Tensor& operator[](Slot slot) const { return table_->at(slot); }
  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] std::span<const Tensor> buffers() const { return table_->buffers(); }
  [[nodiscard]] const D& device() const { return device_; }

  /// For gradwire's own use.
  [[nodiscard]] std::shared_ptr<detail::TensorTable> table() const { return table_; }

 private:
  static_assert(Device<D>);

  D device_;
  std::shared_ptr<detail::TensorTable> table_ = std::make_shared<detail::TensorTable>();
};

namespace detail {

template <Device D>
std::uint64_t hash_weights(const D& device, const Tensor& tensor, std::uint64_t hash = 0) {
  const auto copy = allocate_on_host<std::byte>(tensor.weights.bytes().size());
  device.download(tensor.weights.bytes(), copy.span());
  return hash_bytes(copy.span(), hash);
}

}  // namespace detail

/// A hash of the bits of all weights. Ranks that have not drifted apart get the same one.
template <Real T, Device D>
std::uint64_t weights_hash(const Parameters<T, D>& parameters) {
  parameters.table()->follow_weights();
  std::uint64_t hash = 0;
  for (const Tensor& tensor : parameters.tensors())
    hash = detail::hash_weights(parameters.device(), tensor, hash);
  return hash;
}

}  // namespace gradwire
