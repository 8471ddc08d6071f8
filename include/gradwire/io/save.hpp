#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "gradwire/io/clerk.hpp"
#include "gradwire/io/inventory.hpp"

namespace gradwire {
namespace detail {

inline constexpr const char* ranks_key = "gradwire.ranks";
/// The checksum of the model file that a state file belongs to.
inline constexpr const char* model_key = "gradwire.model";

/// State lies in the order of its tensor's memory. This is "" for one that is row-major.
inline std::string strides_of(const Tensor& tensor) {
  return tensor.strides.empty() ? "" : describe(Shape(tensor.strides));
}
inline std::string strides_key(const Tensor& tensor) { return text("gradwire.strides/", tensor.name); }

/// Rank 0 hands `append` its own state, and then what each other rank has that it has not.
inline void collect_state(const Replica& replica, const Inventory& inventory,
                          FunctionRef<void(const std::string&, View)> append) {
  Channel& channel = replica.world.channel();
  const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
  channel.run("save", [&] {
    inventory.visit([&](const Holding& holding, const State& state) {
      if (channel.rank() != 0 && holding.form.spread == Spread::same) return;
      fetch_chunks(replica.parameters, state.values, room.span(), [&](View chunk) {
        channel.rank() == 0 ? append(holding.key, chunk)
                            : send_message(channel, 0, chunk.type(), chunk.bytes());
      });
    });
    for (int rank = 1; rank < channel.size() && channel.rank() == 0; ++rank) {
      for (const Holding& holding : inventory.of_rank(rank)) {
        if (holding.form.spread == Spread::same) continue;
        for_each_chunk(holding.form.count, size_of(holding.form.type),
                       [&](std::size_t /*first*/, std::size_t count) {
                         const View chunk = View(room.span(), holding.form.type).subview(0, count);
                         receive_message(channel, rank, chunk.type(), chunk.bytes());
                         append(holding.key, chunk);
                       });
      }
    }
  });
}

GRADWIRE_COLD inline void save_settled(const Path& path, const Replica& replica, const UserState& user) {
  replica.require_common_weights("save");
  const Inventory inventory(replica, user, "save");
  Clerk clerk(replica.world, "save");
  std::unique_ptr<Draft> draft;
  std::unique_ptr<SafetensorsWriter> writer;
  clerk.attempt([&] {
    if (const Tensor* diverged = first_diverged(replica.parameters))
      throw Error(text("tensor ", in_quotes(diverged->name),
                       " is not finite, so nothing is saved, and earlier checkpoints stay. To look at such "
                       "weights, use save_weights."));
    std::vector<StoredArray> arrays;
    for (const auto& [key, entry] : inventory.entries())
      arrays.push_back({key, entry.form.type, entry.shape});
    draft = std::make_unique<Draft>(path);
    const std::uint32_t model = write_weights(draft->path() / model_file, replica.parameters);
    Metadata metadata{{ranks_key, text(replica.world.size())}, {model_key, checksum_text(model)}};
    replica.parameters.for_each([&](const Tensor& tensor) {
      if (!tensor.strides.empty()) metadata[strides_key(tensor)] = strides_of(tensor);
    });
    writer = std::make_unique<SafetensorsWriter>(draft->path() / state_file, arrays, metadata);
  });
  clerk.report();
  collect_state(replica, inventory, [&](const std::string& key, View chunk) {
    clerk.attempt([&] { writer->append(key, chunk.bytes()); });
  });
  clerk.attempt([&] {
    writer->finish();
    draft->commit();
  });
  clerk.report();
}

}  // namespace detail

/// Saves a sync, a strategy or a `Trainer` in a folder, between steps. All ranks call this together, and rank
/// 0 alone writes. The new checkpoint takes the old one's place only once it is whole and synced.
GRADWIRE_COLD inline void save(const std::filesystem::path& path, const detail::Replica& replica,
                               const UserState& user = {}) {
  replica.while_settled([&] { detail::save_settled(path, replica, user); });
}

}  // namespace gradwire
