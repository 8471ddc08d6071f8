#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <span>
#include <vector>

#include "gradwire/core/convert.hpp"
#include "gradwire/io/weight_match.hpp"

namespace gradwire {
namespace detail {

/// Brings the arrays of a `WeightMatch` into their tensors, in the tensors' types.
class WeightReader {
 public:
  explicit WeightReader(const AnyParameters& parameters) : parameters_(&parameters) {}

  /// Throws if `load` would, and changes nothing.
  void try_out(const WeightMatch::Pair& pair) const {
    const WeightFiles::Array& array = pair.arrays[0];
    const DType type = pair.tensor->weights.type();
    for (const WeightFiles::Array& each : pair.arrays) each.file->verify(*each.stored, room_.span());
    for_each_chunk(array.stored->type == type ? 0 : array.stored->size(), size_of(type),
                   [&, this](std::size_t first, std::size_t count) {
                     read(array, first, View(room_.span(), type).subview(0, count));
                   });
  }

  void load(const WeightMatch::Pair& pair) const {
    const Tensor& tensor = *pair.tensor;
    if (pair.transposes || !fits(*pair.arrays[0].stored, tensor)) return load_rearranged(pair);
    store_weights(*parameters_, tensor, room_.span(),
                  [&, this](std::size_t first, View to) { read(pair.arrays[0], first, to); });
  }

 private:
  void load_rearranged(const WeightMatch::Pair& pair) const {
    const Tensor& tensor = *pair.tensor;
    const StoredArray& array = *pair.arrays[0].stored;
    const DType type = tensor.weights.type();
    const Buffer<std::byte> stored = allocate_on_host<std::byte>(array.size() * size_of(type)),
                            whole = allocate_on_host<std::byte>(tensor.weights.bytes().size());
    read(pair.arrays[0], 0, {stored.span(), type});
    in_row_major(*parameters_, tensor,
                 [&, this](View values) { parameters_->download(values, whole.span()); });

    std::vector<std::int64_t> extents = tensor.shape.extents();
    // A tensor without a shape has that of the transposed matrix.
    if (extents.size() != array.shape.extents().size())
      extents.assign(array.shape.extents().rbegin(), array.shape.extents().rend());
    std::vector<std::int64_t> strides(extents.size(), 1);
    for (std::size_t axis = extents.size() - 1; axis > 0; --axis)
      strides[axis - 1] = strides[axis] * extents[axis];
    if (pair.transposes) std::ranges::reverse(strides);
    reorder(array.shape, strides, Reorder::from_row_major, {stored.span(), type}, whole.span());
    store_weights(*parameters_, tensor, room_.span(), [&](std::size_t first, View to) {
      copy_into(View(whole.span(), type).subview(first, to.size()).bytes(), to.bytes());
    });
  }

  void read(const WeightFiles::Array& from, std::size_t first, View to) const {
    const StoredArray& array = *from.stored;
    const auto refuse = [&](std::string_view fault) {
      refuse_model(from.file->path(),
                   text("has tensor ", in_quotes(array.name), " ", fault, " ", name_of(to.type())),
                   "Give the model's tensor another type.");
    };
    if (array.type == to.type()) return from.file->read(array, first, to);
    if (!array.type || is_floating(*array.type) != is_floating(to.type()))
      refuse("of a type that cannot become");
    for_each_chunk(to.size(), sizeof(double),
                   [&, this, type = array.type.value()](std::size_t at, std::size_t count) {
                     const View stored(stored_.span().first(count * size_of(type)), type);
                     const std::span<double> wide = wide_.span().first(count);
                     from.file->read(array, first + at, stored);
                     if (is_floating(type)) to_doubles(stored, wide);
                     if (!(is_floating(type) ? from_doubles(wide, to.subview(at, count))
                                             : convert_integers(stored, to.subview(at, count))))
                       refuse("with a value beyond the range of");
                   });
  }

  const AnyParameters* parameters_;
  Buffer<std::byte> room_ = allocate_on_host<std::byte>(file_chunk_bytes);
  Buffer<std::byte> stored_ = allocate_on_host<std::byte>(file_chunk_bytes);
  Buffer<double> wide_ = allocate_on_host<double>(file_chunk_bytes / sizeof(double));
};

}  // namespace detail

/// Loads a `Parameters`' weights and buffers by name, from any safetensors file, from an index of shards, or
/// from a folder with either, such as a checkpoint. It converts among floating types, and among integers.
/// After an error, nothing has changed.
///
/// Before a sync is made, rank 0 alone will do. Afterwards all ranks call it, or rank 0 and then
/// `broadcast_weights`.
GRADWIRE_COLD inline LoadReport load_weights(const std::filesystem::path& path,
                                             const detail::AnyParameters& parameters,
                                             const LoadOptions& options = {}) {
  parameters.status().for_saves(&detail::PendingSaves::join);
  const detail::WeightFiles files(path);
  const detail::WeightMatch match(files, parameters, options);
  const detail::WeightReader reader(parameters);
  for (const auto& pair : match.pairs()) reader.try_out(pair);
  std::map<const Tensor*, const detail::WeightMatch::Pair*> loaded;
  for (const auto& pair : match.pairs()) reader.load(*(loaded[pair.tensor] = &pair));
  parameters.table().for_stored_forms([&](const Tensor& tensor, detail::StoredForm& form) {
    const auto found = loaded.find(&tensor);
    if (found != loaded.end() && !found->second->transposes)
      take_form(*found->second->arrays[0].stored, tensor, form);
  });
  parameters.note_replaced([&](const Tensor& tensor) { return loaded.contains(&tensor); });
  return match.report();
}

}  // namespace gradwire
