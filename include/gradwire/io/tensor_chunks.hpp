#pragma once

// Brings a model's tensors, on any device and in any memory format, to files and back.

#include <cstddef>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/io/safetensors.hpp"
#include "gradwire/io/strides.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/step/soundness.hpp"

namespace gradwire::detail {

/// Calls `use` on `values` chunk by chunk, in host memory.
inline void fetch_chunks(const AnyParameters& parameters, View values, std::span<std::byte> room,
                         FunctionRef<void(View)> use) {
  for_each_chunk(values.size(), size_of(values.type()), [&](std::size_t first, std::size_t count) {
    use(parameters.fetch(values.subview(first, count), room));
  });
}

/// `fill(first, chunk)` supplies `values` chunk by chunk, in host memory.
inline void store_chunks(const AnyParameters& parameters, View values, std::span<std::byte> room,
                         FunctionRef<void(std::size_t, View)> fill) {
  for_each_chunk(values.size(), size_of(values.type()), [&](std::size_t first, std::size_t count) {
    parameters.store(values.subview(first, count), room, [&](View chunk) { fill(first, chunk); });
  });
}

/// Calls `use` on a tensor's weights in row-major order. They may be on the device.
inline void in_row_major(const AnyParameters& parameters, const Tensor& tensor, FunctionRef<void(View)> use) {
  if (tensor.strides.empty()) return use(tensor.weights);
  const std::size_t bytes = tensor.weights.bytes().size();
  const Buffer<std::byte> strided = allocate_on_host<std::byte>(bytes),
                          in_order = allocate_on_host<std::byte>(bytes);
  reorder(tensor.shape, tensor.strides, Reorder::to_row_major,
          parameters.fetch(tensor.weights, strided.span()), in_order.span());
  use(View(in_order.span(), tensor.weights.type()));
}

/// Like `store_chunks`, for a tensor's weights in row-major order.
inline void store_weights(const AnyParameters& parameters, const Tensor& tensor, std::span<std::byte> room,
                          FunctionRef<void(std::size_t, View)> fill) {
  if (tensor.strides.empty()) return store_chunks(parameters, tensor.weights, room, fill);
  const std::size_t bytes = tensor.weights.bytes().size();
  const Buffer<std::byte> strided = allocate_on_host<std::byte>(bytes),
                          in_order = allocate_on_host<std::byte>(bytes);
  const View values(in_order.span(), tensor.weights.type());
  store_chunks(parameters, values, room, fill);
  parameters.store(tensor.weights, strided.span(), [&](View to) {
    reorder(tensor.shape, tensor.strides, Reorder::from_row_major, values, to.bytes());
  });
}

/// Calls `use` on each array that a file of the model holds. Tied weights come once for each name.
inline void for_model_arrays(const AnyParameters& parameters,
                             FunctionRef<void(const Tensor&, StoredArray)> use) {
  parameters.for_each([&](const Tensor& tensor) {
    StoredArray array{tensor.name, tensor.weights.type(), tensor.stored.shape.value_or(tensor.shape)};
    if (tensor.stored.is_bool) array.type_name = "BOOL";
    use(tensor, array);
    for (const std::string& alias : tensor.stored.aliases) {
      array.name = alias;
      use(tensor, array);
    }
  });
}

/// Call it before and after the weights are read, since a GPU's failure may show only then.
inline void require_whole(const AnyParameters& parameters) {
  if (!parameters.status().whole()) refuse_torn_weights();
}

/// A tensor of one extent, as when it was added without a shape, fits any shape of its size.
inline bool fits(const StoredArray& array, const Tensor& tensor) {
  return array.shape == tensor.shape ||
         (array.size() == tensor.weights.size() && tensor.shape.extents().size() == 1);
}

/// A tensor that was loaded from `array` is saved in the same form.
inline void take_form(const StoredArray& array, const Tensor& tensor, StoredForm& form) {
  if (array.shape != tensor.shape && fits(array, tensor)) form.shape = array.shape;
  if (array.type_name == "BOOL" && tensor.weights.type() == DType::u8) form.is_bool = true;
}

using TensorsByName = std::map<std::string_view, const Tensor*>;

/// Parameters and buffers, without their aliases.
inline TensorsByName tensors_by_name(const AnyParameters& parameters) {
  TensorsByName tensors;
  parameters.for_each([&](const Tensor& tensor) { tensors[tensor.name] = &tensor; });
  return tensors;
}

[[noreturn]] inline void refuse_model(const Path& file, std::string_view fault, std::string_view advice) {
  throw InvalidArgument(text(quoted_path(file), " ", fault, ". ", advice));
}

inline std::string misfit(const StoredArray& array, const Tensor& tensor) {
  return text("has tensor ", in_quotes(array.name), " as ", describe(array.shape), ", and the model as ",
              describe(tensor.shape));
}

}  // namespace gradwire::detail
