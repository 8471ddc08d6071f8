#pragma once

// Saves and loads weights and buffers alone, in one safetensors file, with no other rank involved.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "gradwire/io/folder.hpp"
#include "gradwire/io/safetensors.hpp"
#include "gradwire/io/strides.hpp"
#include "gradwire/strategy/replica.hpp"

namespace gradwire {

struct LoadOptions {
  /// If false, the tensors that fit by name and shape are loaded, as for fine-tuning with a new last layer.
  bool strict = true;
};

/// The names of the tensors that `load_weights` has left out.
struct LoadReport {
  std::vector<std::string> missing;     ///< The file has no such tensor, or has it in another shape.
  std::vector<std::string> unexpected;  ///< The model has no such tensor.
};

namespace detail {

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

/// Like `fetch_chunks`, for a tensor's weights in row-major order.
inline void fetch_weights(const AnyParameters& parameters, const Tensor& tensor, std::span<std::byte> room,
                          FunctionRef<void(View)> use) {
  if (tensor.strides.empty()) return fetch_chunks(parameters, tensor.weights, room, use);
  const std::size_t bytes = tensor.weights.bytes().size();
  const Buffer<std::byte> strided = allocate_on_host<std::byte>(bytes),
                          in_order = allocate_on_host<std::byte>(bytes);
  reorder(tensor, Reorder::to_row_major, parameters.fetch(tensor.weights, strided.span()).bytes(),
          in_order.span());
  fetch_chunks(parameters, View(in_order.span(), tensor.weights.type()), room, use);
}

/// Like `store_chunks`, for a tensor's weights in row-major order.
inline void store_weights(const AnyParameters& parameters, const Tensor& tensor, std::span<std::byte> room,
                          FunctionRef<void(std::size_t, View)> fill) {
  if (tensor.strides.empty()) return store_chunks(parameters, tensor.weights, room, fill);
  const std::size_t bytes = tensor.weights.bytes().size();
  const Buffer<std::byte> strided = allocate_on_host<std::byte>(bytes),
                          in_order = allocate_on_host<std::byte>(bytes);
  store_chunks(parameters, View(in_order.span(), tensor.weights.type()), room, fill);
  parameters.store(tensor.weights, strided.span(),
                   [&](View to) { reorder(tensor, Reorder::from_row_major, in_order.span(), to.bytes()); });
}

/// Writes the weights and buffers, and returns the file's checksum.
GRADWIRE_COLD inline std::uint32_t write_weights(const Path& path, const AnyParameters& parameters) {
  if (!parameters.status().whole()) refuse_torn_weights();
  std::vector<StoredArray> arrays;
  parameters.for_each([&](const Tensor& tensor) {
    arrays.push_back({tensor.name, tensor.weights.type(), tensor.shape});
  });
  SafetensorsWriter writer(path, arrays);
  const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
  parameters.for_each([&](const Tensor& tensor) {
    fetch_weights(parameters, tensor, room.span(),
                  [&](View chunk) { writer.append(tensor.name, chunk.bytes()); });
  });
  // A GPU's failure may show only once the weights have been read.
  if (!parameters.status().whole()) refuse_torn_weights();
  return writer.finish();
}

/// A tensor of one extent, as when it was added without a shape, fits any shape of its size.
inline bool fits(const StoredArray& array, const Tensor& tensor) {
  return array.shape == tensor.shape ||
         (array.size() == tensor.weights.size() && tensor.shape.extents().size() == 1);
}

[[noreturn]] inline void refuse_model(const SafetensorsReader& file, std::string_view fault,
                                      std::string_view advice) {
  throw InvalidArgument(text(quoted_path(file.path()), " ", fault, ". ", advice));
}

/// Lists the tensors that the file and the model do not share. With `advice`, any such tensor is an error.
GRADWIRE_COLD inline LoadReport match_weights(const SafetensorsReader& file, const AnyParameters& parameters,
                                              std::string_view advice) {
  LoadReport report;
  std::set<std::string_view> names;
  parameters.for_each([&](const Tensor& tensor) {
    names.insert(tensor.name);
    const StoredArray* array = file.find(tensor.name);
    if (array != nullptr && fits(*array, tensor)) return;
    report.missing.push_back(tensor.name);
    if (advice.empty()) return;
    refuse_model(file,
                 array == nullptr
                     ? text("has no tensor ", in_quotes(tensor.name))
                     : text("has tensor ", in_quotes(tensor.name), " as ", describe(array->shape),
                            ", and the model as ", describe(tensor.shape)),
                 advice);
  });
  for (const auto& entry : file.arrays()) {
    if (names.contains(entry.first)) continue;
    if (!advice.empty())
      refuse_model(file, text("has a tensor ", in_quotes(entry.first), " that the model lacks"), advice);
    report.unexpected.push_back(entry.first);
  }
  return report;
}

/// Reads arrays as another type than they are stored in.
class Converter {
 public:
  explicit Converter(const SafetensorsReader& file) : file_(&file) {}

  void read(const StoredArray& array, std::size_t first, View to) const {
    if (array.type == to.type()) return file_->read(array, first, to);
    if (!array.type || is_floating(*array.type) != is_floating(to.type()))
      refuse(array, text("of a type that cannot become ", name_of(to.type())));
    for_each_chunk(to.size(), sizeof(double),
                   [&, this, type = *array.type](std::size_t at, std::size_t count) {
                     const View stored(stored_.span().first(count * size_of(type)), type);
                     const std::span<double> wide = wide_.span().first(count);
                     file_->read(array, first + at, stored);
                     if (is_floating(type)) to_doubles(stored, wide);
                     if (is_floating(type) ? from_doubles(wide, to.subview(at, count))
                                           : convert_integers(stored, to.subview(at, count)))
                       return;
                     refuse(array, text("with a value beyond the range of ", name_of(to.type())));
                   });
  }

 private:
  [[noreturn]] void refuse(const StoredArray& array, std::string_view fault) const {
    refuse_model(*file_, text("has tensor ", in_quotes(array.name), " ", fault),
                 "Give the model's tensor another type.");
  }

  const SafetensorsReader* file_;
  Buffer<std::byte> stored_ = allocate_on_host<std::byte>(file_chunk_bytes);
  Buffer<double> wide_ = allocate_on_host<double>(file_chunk_bytes / sizeof(double));
};

}  // namespace detail

/// Writes a `Parameters`' weights and buffers as a safetensors file, which replaces any other in one step.
/// It refuses weights that a failed step has left partly written.
GRADWIRE_COLD inline void save_weights(const std::filesystem::path& path,
                                       const detail::AnyParameters& parameters) {
  detail::replace_file(path, [&](const detail::Path& draft) { detail::write_weights(draft, parameters); });
}

/// Loads a `Parameters`' weights and buffers by name, from any safetensors file or from a checkpoint's
/// folder. It converts among floating types, and among integers. After an error, nothing has changed.
///
/// Before a sync is made, rank 0 alone will do. Afterwards all ranks call it, or rank 0 and then
/// `broadcast_weights`.
GRADWIRE_COLD inline LoadReport load_weights(const std::filesystem::path& path,
                                             const detail::AnyParameters& parameters,
                                             const LoadOptions& options = {}) {
  const detail::Path place = detail::CheckpointFolder(path).current();
  std::error_code ignored;
  const detail::SafetensorsReader file(is_directory(place, ignored) ? place / detail::model_file : path);
  file.verify();
  LoadReport report =
      detail::match_weights(file, parameters, options.strict ? "To load the rest, turn strict off." : "");
  if (!report.missing.empty() &&
      report.missing.size() == parameters.tensors().size() + parameters.buffers().size()) {
    detail::refuse_model(
        file, detail::text("has none of the model's tensors, such as ", detail::in_quotes(report.missing[0])),
        "Names and shapes must match.");
  }
  const detail::Converter converter(file);
  const Buffer<std::byte> room = detail::allocate_on_host<std::byte>(detail::file_chunk_bytes);
  for (const bool trial :
       {true, false}) {  // A conversion can fail, so all are tried before anything changes.
    parameters.for_each([&](const Tensor& tensor) {
      const detail::StoredArray* array = file.find(tensor.name);
      if (array == nullptr || !detail::fits(*array, tensor)) return;
      const DType type = tensor.weights.type();
      const auto fill = [&](std::size_t first, View chunk) { converter.read(*array, first, chunk); };
      if (!trial) return detail::store_weights(parameters, tensor, room.span(), fill);
      detail::for_each_chunk(array->type == type ? 0 : array->size(), detail::size_of(type),
                             [&](std::size_t first, std::size_t count) {
                               fill(first, View(room.span(), type).subview(0, count));
                             });
    });
  }
  parameters.note_replaced(
      [&](const Tensor& tensor) { return std::ranges::count(report.missing, tensor.name) == 0; });
  return report;
}

}  // namespace gradwire
