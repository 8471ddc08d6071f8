#pragma once

#include <fnmatch.h>

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/core/checks.hpp"
#include "gradwire/io/safetensors_writer.hpp"
#include "gradwire/io/tensor_chunks.hpp"
#include "gradwire/io/weight_files.hpp"

namespace gradwire {

struct SaveOptions {
  /// If above 0, the path is a folder, which gets files of at most so many bytes of tensors, and their index.
  /// A larger tensor has a file to itself.
  Count shard_bytes = 0;
};

namespace detail {

/// The arrays of one file of weights, and the tensor of each.
struct WeightShard {
  std::vector<StoredArray> arrays;
  std::vector<const Tensor*> tensors;
  std::size_t bytes = 0;

  GRADWIRE_COLD void write(const Path& path, const AnyParameters& parameters, Metadata metadata) {
    require_whole(parameters);
    const File file = File::to_write(path);
    SafetensorsWriter writer([&](std::uint64_t at, std::span<const std::byte> part) { file.write(at, part); },
                             std::move(arrays), std::move(metadata));
    const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
    for (const Tensor* tensor : tensors) {
      in_row_major(parameters, *tensor, [&](View values) {
        fetch_chunks(parameters, values, room.span(), [&](View chunk) { writer.append(chunk.bytes()); });
      });
    }
    require_whole(parameters);
    writer.finish();
    file.sync();
  }
};

inline std::vector<WeightShard> cut_into_shards(const AnyParameters& parameters, std::size_t most_bytes) {
  std::vector<WeightShard> shards(1);
  for_model_arrays(parameters, [&](const Tensor& tensor, StoredArray array) {
    const std::size_t bytes = tensor.weights.bytes().size();
    if (shards.back().bytes > 0 && shards.back().bytes + bytes > most_bytes) shards.emplace_back();
    shards.back().arrays.push_back(std::move(array));
    shards.back().tensors.push_back(&tensor);
    shards.back().bytes += bytes;
  });
  return shards;
}

/// Names the files as Hugging Face's libraries do. All are written before the first takes an old one's place.
GRADWIRE_COLD inline void save_shards(const Path& folder, const AnyParameters& parameters,
                                      std::size_t most_bytes) {
  if (holds_checkpoint(folder))
    throw InvalidArgument(
        text(quoted_path(folder), " holds a checkpoint. Give the shards a folder of their own."));
  std::vector<WeightShard> shards = cut_into_shards(parameters, most_bytes);
  const Metadata metadata{{id_key, text(draw_id())}};
  nlohmann::json index;
  std::size_t total = 0;
  std::vector<Path> paths;
  const auto draft_of = [](Path path) { return path += draft_suffix; };
  try {
    for (WeightShard& shard : shards) {
      const std::string name = text("model-", zero_padded(std::ssize(paths) + 1, 5), "-of-",
                                    zero_padded(std::ssize(shards), 5), ".safetensors");
      for (const StoredArray& array : shard.arrays) index[weight_map_key][array.name] = name;
      total += shard.bytes;
      shard.write(draft_of(paths.emplace_back(folder / name)), parameters, metadata);
    }
    index["metadata"]["total_size"] = total;
    const File file = File::to_write(draft_of(paths.emplace_back(folder / text(model_file, index_suffix))));
    file.write(0, bytes_in(index.dump(2) + "\n"));
    file.sync();
  } catch (...) {
    for (const Path& path : paths) ::unlink(draft_of(path).c_str());
    throw;
  }
  for (const Path& path : paths) rename_path(draft_of(path), path);
  // Readers would take a whole file before the index.
  for (const Path& entry : entries_of(folder)) {
    const std::string name = entry.filename().string();
    const bool is_old =
        name == model_file || ::fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name.c_str(), 0) == 0;
    if (is_old && std::ranges::count(paths, entry) == 0) std::filesystem::remove(entry);
  }
  File::to_read(folder).sync();
}

}  // namespace detail

/// Writes a `Parameters`' weights and buffers as a safetensors file, which replaces any other in one step, or
/// as shards. No other rank is involved. It refuses weights that a failed step has left partly written.
GRADWIRE_COLD inline void save_weights(const std::filesystem::path& path,
                                       const detail::AnyParameters& parameters,
                                       const SaveOptions& options = {}) {
  detail::require_at_least("save_weights' shard_bytes", options.shard_bytes, 0);
  if (options.shard_bytes > 0)
    return detail::save_shards(path, parameters, static_cast<std::size_t>(options.shard_bytes));
  detail::replace_file(path, [&](const detail::Path& draft) {
    detail::cut_into_shards(parameters, SIZE_MAX)[0].write(draft, parameters, {});
  });
}

}  // namespace gradwire
