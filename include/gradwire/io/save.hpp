#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <numeric>
#include <vector>

#include "gradwire/comm/byte_stream.hpp"
#include "gradwire/io/manifest.hpp"
#include "gradwire/io/root_io.hpp"

namespace gradwire {
namespace detail {

inline constexpr const char* ranks_key = "gradwire.ranks";
/// The key of the checksum of the model file that a state file belongs to.
inline constexpr const char* model_key = "gradwire.model";

/// Describes a tensor's strides, or returns "" if it is row-major. State lies in the order of its tensor's
/// memory.
inline std::string strides_of(const Tensor& tensor) {
  return tensor.strides.empty() ? "" : describe(Shape(tensor.strides));
}
inline std::string strides_key(const Tensor& tensor) { return text("gradwire.strides/", tensor.name); }

using AppendState = FunctionRef<void(const std::string& key, View chunk)>;

/// On rank 0, calls `append` on that rank's pieces which are `wanted`, and then on those which only the
/// `others` have, in their order.
inline void collect_pieces(const Replica& replica, const Manifest& manifest,
                           FunctionRef<bool(const StateInfo&)> wanted, std::span<const int> others,
                           AppendState append) {
  Channel& channel = replica.world.channel();
  const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
  const auto differs = [&](const StateInfo& info) {
    return wanted(info) && info.form.spread != Spread::same;
  };
  channel.run("save", [&] {
    const bool is_root = channel.rank() == 0;
    const auto send = [&](std::span<std::byte> message) { send_message(channel, 0, DType::u8, message); };
    ByteStream outgoing(is_root ? 0 : total_bytes(manifest.own(), differs), send);
    const auto pass_on = [&](const StateInfo& info, const State& state) {
      if (!(is_root ? wanted(info) : differs(info))) return;
      fetch_chunks(replica.parameters, state.values, room.span(),
                   [&](View chunk) { is_root ? append(info.key, chunk) : outgoing.write(chunk.bytes()); });
    };
    if (std::ranges::any_of(manifest.own(), wanted)) manifest.visit(pass_on);
    outgoing.finish();
    for (const int rank : others) {
      const auto receive = [&](std::span<std::byte> message) {
        receive_message(channel, rank, DType::u8, message);
      };
      ByteStream incoming(total_bytes(manifest.of_rank(rank), differs), receive);
      for (const StateInfo& info : manifest.of_rank(rank)) {
        if (!differs(info)) continue;
        for_each_chunk(info.form.count, size_of(info.form.type),
                       [&](std::size_t /*first*/, std::size_t count) {
                         const View chunk = View(room.span(), info.form.type).subview(0, count);
                         incoming.read(chunk.bytes());
                         append(info.key, chunk);
                       });
      }
    }
  });
}

/// Gives rank 0 each array from its start to its end. That is in the order of the ranks, or for an array with
/// a row for each host in that of the hosts, whose ranks need not follow each other.
inline void collect_state(const Replica& replica, const Manifest& manifest, AppendState append) {
  std::vector<int> others(replica.world.rank() == 0 ? static_cast<std::size_t>(replica.world.size() - 1) : 0);
  std::iota(others.begin(), others.end(), 1);
  for (const bool by_host : {false, true}) {
    const auto wanted = [&](const StateInfo& info) {
      return !info.form.part.is_copy && info.form.by_host() == by_host;
    };
    const auto host_of = [&](int rank) {
      const auto first = std::ranges::find_if(manifest.of_rank(rank), wanted);
      return first != manifest.of_rank(rank).end() ? first->form.part.host : 0;
    };
    if (by_host) std::ranges::stable_sort(others, {}, host_of);
    collect_pieces(replica, manifest, wanted, others, append);
  }
}

GRADWIRE_COLD inline void save_settled(const Path& path, const Replica& replica, const UserState& user) {
  replica.require_common_weights("save");
  const Manifest manifest(replica, user, "save");
  RootIo root(replica.world, "save");
  std::unique_ptr<Draft> draft;
  std::unique_ptr<SafetensorsWriter> writer;
  root.attempt([&] {
    if (const Tensor* diverged = first_diverged(replica.parameters))
      throw Error(text("tensor ", in_quotes(diverged->name),
                       " is not finite, so nothing is saved, and earlier checkpoints stay. To look at such "
                       "weights, use save_weights."));
    std::vector<StoredArray> arrays;
    for (const auto& [key, entry] : manifest.entries()) arrays.push_back({key, entry.form.type, entry.shape});
    draft = std::make_unique<Draft>(path);
    const std::uint32_t model = write_weights(draft->path() / model_file, replica.parameters);
    Metadata metadata{{ranks_key, text(replica.world.size())}, {model_key, checksum_text(model)}};
    replica.parameters.for_each([&](const Tensor& tensor) {
      if (!tensor.strides.empty()) metadata[strides_key(tensor)] = strides_of(tensor);
    });
    writer = std::make_unique<SafetensorsWriter>(draft->path() / state_file, arrays, metadata);
  });
  root.share_result();
  collect_state(replica, manifest, [&](const std::string& key, View chunk) {
    root.attempt([&] { writer->append(key, chunk.bytes()); });
  });
  root.attempt([&] {
    writer->finish();
    draft->commit();
  });
  root.share_result();
}

}  // namespace detail

/// Saves a sync, a strategy or a `Trainer` in a folder, between steps. All ranks call this together, and rank
/// 0 alone writes. The new checkpoint takes the old one's place only once it is whole and synced.
GRADWIRE_COLD inline void save(const std::filesystem::path& path, const detail::Replica& replica,
                               const UserState& user = {}) {
  replica.while_settled([&] { detail::save_settled(path, replica, user); });
}

}  // namespace gradwire
