#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/save.hpp"

namespace gradwire {
namespace detail {

/// An open checkpoint that is whole and fits the ranks' manifest. Only rank 0 has one.
class Checkpoint {
 public:
  GRADWIRE_COLD Checkpoint(const Path& folder, const Replica& replica, const Manifest& manifest)
      : model_(part_of(folder, model_file)),
        state_(part_of(folder, state_file)),
        ranks_now_(replica.world.size()) {
    const std::optional<double> ranks = parse_number(state_.metadata(ranks_key).value_or(""));
    if (!state_.metadata(version_key) || !ranks || *ranks < 1 || *ranks > 1e9)
      state_.refuse("it lacks gradwire's metadata");
    ranks_ = static_cast<int>(*ranks);
    state_.verify();
    if (state_.metadata(model_key) != checksum_text(model_.verify())) {
      throw DamagedFile(text(quoted_path(model_.path()), " does not belong to the ", state_file,
                             " beside it. For the weights alone, use load_weights."));
    }
    match_weights(model_, replica.parameters, advice);
    replica.parameters.for_each([&](const Tensor& tensor) {
      require_type(model_, *model_.find(tensor.name), tensor.weights.type());
      if (state_.metadata(strides_key(tensor)).value_or("") != strides_of(tensor))
        refuse_model(
            state_,
            text("has the state of ", in_quotes(tensor.name), " in another memory format than the model"),
            advice);
    });
    match_labels(manifest);
    match_state(manifest);
  }

  [[nodiscard]] int ranks() const { return ranks_; }
  /// The keys of optional state that the checkpoint lacks.
  [[nodiscard]] const std::vector<std::string>& absent() const { return absent_; }

  /// The keys of the loop's, the model's or the user's state that nobody has asked for.
  [[nodiscard]] const std::vector<std::string>& unused() const { return unused_; }

  [[nodiscard]] std::string read_bytes(const std::string& key) const {
    const StoredArray& array = *state_.find(key);
    std::string bytes(array.bytes.size(), '\0');
    state_.read(array, 0, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  void read_weights(const std::string& name, std::size_t first, View to) const {
    model_.read(*model_.find(name), first, to);
  }

  /// Reads the values that `rank` is to hold, from their element `first` on.
  void read_state(const StateInfo& info, int rank, std::size_t first, View to) const {
    const StoredArray& array = *state_.find(info.key);
    const StateInfo::Form& form = info.form;
    const Spread spread = form.spread;
    const auto read_row = [&](int row) {
      state_.read(array, static_cast<std::size_t>(row) * form.row_length() + form.offset + first, to);
    };
    if (!is_per_rank(spread)) return read_row(0);
    const int rows = rows_of(array, spread);
    if ((ranks_ == ranks_now_ && rows == form.rows(ranks_now_)) || spread == Spread::own)
      return read_row((form.by_host() ? form.part.host : rank) % rows);
    if (!is_floating(to.type())) return read_row(0);

    std::vector<double> sums(to.size()), row_values(to.size());
    for (int row = 0; row < rows && (spread == Spread::averaged || rank == 0); ++row) {
      read_row(row);
      to_doubles(to, row_values);
      std::ranges::transform(sums, row_values, sums.begin(), std::plus());
    }
    for (double& sum : sums) sum /= spread == Spread::averaged ? rows : 1;
    from_doubles(sums, to);
  }

 private:
  static constexpr std::string_view advice =
      "Resume with the model, strategy, codec and optimizer that were saved, with a momentum just if that "
      "had one, or "
      "take the weights alone with load_weights.";

  /// An `averaged` array has a row for each rank that saved it, or for each of their hosts.
  [[nodiscard]] int rows_of(const StoredArray& array, Spread spread) const {
    if (!is_per_rank(spread)) return 1;
    const std::int64_t first = array.shape.extents().empty() ? 0 : array.shape.extents().front();
    return spread == Spread::averaged && first > 0 && ranks_ % first == 0 ? static_cast<int>(first) : ranks_;
  }

  static Path part_of(const Path& folder, std::string_view name) {
    if (!is_there(folder)) throw Error(text("there is no checkpoint ", quoted_path(folder), "."));
    if (is_there(folder / name)) return folder / name;
    throw DamagedFile(text(quoted_path(folder), " is no whole checkpoint: it is not a folder with a ", name,
                           ". For a file of weights, use load_weights."));
  }

  static void require_type(const SafetensorsReader& file, const StoredArray& array, DType type) {
    if (array.type == type) return;
    refuse_model(
        file,
        text("has ", in_quotes(array.name), " as ", array.type ? name_of(*array.type) : "another type",
             ", and this run as ", name_of(type)),
        advice);
  }

  /// A checkpoint of format 1 has no labels.
  void match_labels(const Manifest& manifest) const {
    for (const auto& [key, label] : manifest.labels()) {
      if (state_.find(key) == nullptr) continue;
      std::string stored = read_bytes(key);
      stored = text_in(std::as_writable_bytes(std::span(stored)));
      if (stored != label)
        refuse_model(state_,
                     text("has the ", key, " ", in_quotes(stored), ", and this run has ", in_quotes(label)),
                     advice);
    }
  }

  /// Throws if state is missing or does not fit. State that would be dropped is an error too, unless it
  /// belongs to the loop, the model or the user.
  void match_state(const Manifest& manifest) {
    const std::map<std::string, Manifest::Entry> entries = manifest.entries();
    for (const auto& [key, entry] : entries) {
      const StoredArray* array = state_.find(key);
      if (array == nullptr) {
        if (!entry.form.optional) refuse_model(state_, text("has no state ", in_quotes(key)), advice);
        absent_.push_back(key);
        continue;
      }
      require_type(state_, *array, entry.form.type);
      if (entry.form.storage == Storage::records) continue;
      const auto rows = static_cast<std::size_t>(rows_of(*array, entry.form.spread));
      if (array->size() != rows * entry.form.count) {
        refuse_model(state_,
                     text("has ", in_quotes(key), " as ", describe(array->shape), ", and this run has ",
                          entry.form.count, " elements", rows > 1 ? " on each rank" : ""),
                     advice);
      }
    }
    for (const auto& stored : state_.arrays()) {
      const std::string& key = stored.first;
      if (entries.contains(key)) continue;
      if (!key.starts_with("user/") && !key.starts_with("trainer/") && !key.starts_with("model/"))
        refuse_model(state_, text("has state ", in_quotes(key), " that this run does not keep"), advice);
      unused_.push_back(key);
    }
  }

  SafetensorsReader model_, state_;
  int ranks_ = 0, ranks_now_;
  std::vector<std::string> absent_, unused_;
};

/// Brings a checkpoint from rank 0's files into every rank's memory, as part of an operation of the world.
class Restorer {
 public:
  /// `absent` lists the state that the checkpoint lacks. `resized` says that another number of ranks saved
  /// it.
  Restorer(const Replica& replica, const Manifest& manifest, const Checkpoint* checkpoint, bool resized,
           const std::vector<std::string>& absent)
      : parameters_(&replica.parameters),
        channel_(&replica.world.channel()),
        manifest_(&manifest),
        checkpoint_(checkpoint),
        resized_(resized),
        absent_(absent.begin(), absent.end()) {}

  void restore_weights() const {
    std::size_t bytes = 0;
    parameters_->for_each([&](const Tensor& tensor) { bytes += tensor.weights.bytes().size(); });
    const auto broadcast = [&](std::span<std::byte> message) { channel_->host().broadcast(message, 0); };
    ByteStream stream(bytes, broadcast);
    parameters_->for_each([&, this](const Tensor& tensor) {
      store_weights(*parameters_, tensor, room_.span(), [&, this](std::size_t first, View to) {
        share(stream, to, [&] { checkpoint_->read_weights(tensor.name, first, to); });
      });
    });
    stream.finish();
  }

  void restore_state() const {
    restore_common_state();
    restore_own_state();
    for (int rank = 1; rank < channel_->size() && checkpoint_ != nullptr; ++rank) serve(rank);
  }

 private:
  enum class Route : std::uint8_t { none, records, to_all, to_each };

  [[nodiscard]] Route route_of(const StateInfo& info) const {
    if (absent_.contains(info.key)) return Route::none;
    if (info.form.storage == Storage::records) return Route::records;
    const Spread spread = info.form.spread;
    return spread == Spread::same || (resized_ && spread == Spread::averaged && !info.form.by_host())
               ? Route::to_all
               : Route::to_each;
  }

  [[nodiscard]] std::size_t bytes_on(Route route, std::span<const StateInfo> infos) const {
    return total_bytes(infos, [&, this](const StateInfo& info) { return route_of(info) == route; });
  }

  void restore_common_state() const {
    std::map<std::string, std::string> records;
    for (const StateInfo& info : manifest_->own()) {
      if (route_of(info) == Route::records) records[info.key] = share_records(info.key);
    }
    const auto broadcast = [&](std::span<std::byte> message) { channel_->host().broadcast(message, 0); };
    ByteStream stream(bytes_on(Route::to_all, manifest_->own()), broadcast);
    manifest_->visit([&, this](const StateInfo& info, const State& state) {
      if (route_of(info) == Route::records) *state.records = records[info.key];
      if (route_of(info) != Route::to_all) return;
      store_chunks(*parameters_, state.values, room_.span(), [&, this](std::size_t first, View to) {
        share(stream, to, [&] { checkpoint_->read_state(info, 0, first, to); });
      });
    });
    stream.finish();
  }

  void restore_own_state() const {
    const auto receive = [&](std::span<std::byte> message) {
      receive_message(*channel_, 0, DType::u8, message);
    };
    ByteStream stream(checkpoint_ != nullptr ? 0 : bytes_on(Route::to_each, manifest_->own()), receive);
    manifest_->visit([&, this](const StateInfo& info, const State& state) {
      if (route_of(info) == Route::none) return clear_if_asked(state);
      if (route_of(info) != Route::to_each) return;
      store_chunks(*parameters_, state.values, room_.span(), [&](std::size_t first, View to) {
        checkpoint_ != nullptr ? checkpoint_->read_state(info, 0, first, to) : stream.read(to.bytes());
      });
    });
    stream.finish();
  }

  /// Clears state that the checkpoint lacks, if its storage asks for that.
  void clear_if_asked(const State& state) const {
    if (state.records != nullptr) state.records->clear();
    if (state.storage == Storage::zero_if_absent)
      store_chunks(*parameters_, state.values, room_.span(),
                   [](std::size_t /*first*/, View to) { Host::zero(to.bytes()); });
  }

  /// Rank 0 calls `read`, which fills the chunk. The other ranks get the chunk through `stream`.
  void share(ByteStream& stream, View chunk, FunctionRef<void()> read) const {
    if (checkpoint_ == nullptr) return stream.read(chunk.bytes());
    read();
    stream.write(chunk.bytes());
  }

  [[nodiscard]] std::string share_records(const std::string& key) const {
    std::string records = checkpoint_ != nullptr ? checkpoint_->read_bytes(key) : "";
    std::uint64_t length = records.size();
    channel_->host().broadcast(std::as_writable_bytes(std::span(&length, 1)), 0);
    records.resize(length);
    channel_->host().broadcast(std::as_writable_bytes(std::span(records)), 0);
    return records;
  }

  /// Rank 0 sends `rank` the state that is that rank's own.
  void serve(int rank) const {
    const auto send = [&](std::span<std::byte> message) {
      send_message(*channel_, rank, DType::u8, message);
    };
    ByteStream stream(bytes_on(Route::to_each, manifest_->of_rank(rank)), send);
    for (const StateInfo& info : manifest_->of_rank(rank)) {
      if (route_of(info) != Route::to_each) continue;
      for_each_chunk(info.form.count, size_of(info.form.type), [&](std::size_t first, std::size_t count) {
        const View chunk = View(room_.span(), info.form.type).subview(0, count);
        checkpoint_->read_state(info, rank, first, chunk);
        stream.write(chunk.bytes());
      });
    }
  }

  const AnyParameters* parameters_;
  Channel* channel_;
  const Manifest* manifest_;
  const Checkpoint* checkpoint_;
  bool resized_;
  std::set<std::string> absent_;
  Buffer<std::byte> room_ = allocate_on_host<std::byte>(file_chunk_bytes);
};

inline void put_keys(Packet& packet, const std::vector<std::string>& keys) {
  packet.put(keys.size());
  for (const std::string& key : keys) packet.put_all(key);
}

inline std::vector<std::string> take_keys(Packet& packet) {
  std::vector<std::string> keys(packet.take<std::size_t>());
  for (std::string& key : keys) key = packet.take_all();
  return keys;
}

GRADWIRE_COLD inline void load_settled(const Path& path, const Replica& replica, const UserState& user) {
  const Manifest manifest(replica, user, "load");
  RootIo root(replica.world, "load");
  std::unique_ptr<Checkpoint> checkpoint;
  Packet result;
  root.attempt([&] {
    checkpoint = std::make_unique<Checkpoint>(CheckpointFolder(path).current(), replica, manifest);
    result.put(checkpoint->ranks());
    put_keys(result, checkpoint->absent());
    put_keys(result, checkpoint->unused());
  });
  result = root.share_result(std::move(result));
  const bool resized = result.take<int>() != replica.world.size();
  const Restorer restorer(replica, manifest, checkpoint.get(), resized, take_keys(result));

  WeightStatus& status = replica.parameters.status();
  status.torn = true;
  replica.world.channel().run("load", [&] { restorer.restore_weights(); });
  // A strategy treats the restored weights as the user's writes. It must take them over before its own state
  // is restored.
  replica->settle();
  replica.world.channel().run("load", [&] { restorer.restore_state(); });
  status.restored_best = false;
  replica.parameters.table().note_rewrite();
  replica.world.barrier();  // Rank 0 may still be restoring what servers hold.
  replica->note_load(take_keys(result));
}

}  // namespace detail

/// Restores what `save` wrote, on any number of ranks. All call this together, and rank 0 alone reads. It
/// checks every byte first, so after a `DamagedFile`, or an `InvalidArgument` for a checkpoint of another
/// model, nothing has changed.
GRADWIRE_COLD inline void load(const std::filesystem::path& path, const detail::Replica& replica,
                               const UserState& user = {}) {
  // A `Trainer` stays settled until its next step, so that its tensors hold the model that was saved.
  if (replica->is_trainer()) replica->settle();
  replica.while_settled([&] { detail::load_settled(path, replica, user); });
}

}  // namespace gradwire
