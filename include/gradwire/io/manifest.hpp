#pragma once

// Lists the state that the ranks hold for a checkpoint's state file, and lays it out there.

#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/comm/packets.hpp"
#include "gradwire/io/user_state.hpp"
#include "gradwire/io/weights.hpp"

namespace gradwire::detail {

constexpr bool is_per_rank(Spread spread) { return spread != Spread::same && spread != Spread::sliced; }

/// Returns the text of a label in host memory.
inline std::string text_in(View label) {
  const std::span<char> letters = elements_in<char>(label.bytes());
  return {letters.begin(), std::ranges::find(letters, '\0')};
}

/// Describes one piece of a rank's `State`, without its values.
struct StateInfo {
  struct Form {
    std::size_t offset, count;
    DType type;
    Spread spread;
    bool optional;
    Storage storage;
    HostPart part;

    /// Whether each host has a row of the array.
    [[nodiscard]] bool by_host() const { return part.hosts > 0 && is_per_rank(spread); }
    [[nodiscard]] std::size_t row_length() const { return by_host() ? part.whole : count; }
    [[nodiscard]] int rows(int ranks) const { return by_host() ? part.hosts : ranks; }
  };

  std::string key;  ///< The state's name, then a slash and its tensor's name if it has a tensor.
  Form form;
};

/// Adds up the bytes of those pieces that `selects` accepts.
inline std::size_t total_bytes(std::span<const StateInfo> infos,
                               FunctionRef<bool(const StateInfo&)> selects) {
  std::size_t bytes = 0;
  for (const StateInfo& info : infos) bytes += selects(info) ? info.form.count * size_of(info.form.type) : 0;
  return bytes;
}

class Manifest {
 public:
  /// An array of the file. An array of which each rank or host has its own gets their number as its first
  /// extent.
  struct Entry {
    StateInfo::Form form;  ///< The count covers all slices together.
    Shape shape;
  };

  /// All ranks call this together. Blank state is listed only if `operation` is "load".
  GRADWIRE_COLD Manifest(const Replica& replica, const UserState& user, std::string_view operation)
      : replica_(&replica), user_(&user), with_blanks_(operation == "load") {
    Agreement agreement;
    Packet own;
    std::size_t number = 0;
    visit([&](const StateInfo& info, const State& state) {
      if (state.storage == Storage::label) labels_[info.key] = text_in(state.values);
      own_.push_back(info);
      own.put_all(info.key);
      own.put(info.form);
      if (info.form.spread == Spread::sliced || info.form.by_host()) return;
      agreement.add(text("piece ", number++, " of the state"),
                    text(in_quotes(info.key), " with ", info.form.count, " ", name_of(info.form.type),
                         is_per_rank(info.form.spread) ? " of its own" : ""));
    });
    Channel& channel = replica.world.channel();
    channel.run(operation,
                [&] { agreement.require(channel, "Give every rank the same callbacks and state."); });
    for (Packet& packet : gather_packets(replica.world, operation, std::move(own))) {
      std::vector<StateInfo>& infos = by_rank_.emplace_back();
      while (!packet.exhausted()) infos.push_back({packet.take_all(), packet.take<StateInfo::Form>()});
    }
  }

  /// Visits this rank's state, in the same order every time.
  void visit(FunctionRef<void(const StateInfo&, const State&)> use) const {
    const auto pass_on = [&](std::string_view prefix, const State& state) {
      if (state.storage == Storage::blank && !with_blanks_) return;
      use({text(prefix, state.name, state.tensor.empty() ? "" : "/", state.tensor),
           {state.offset, state.values.size(), state.values.type(), state.spread, state.optional,
            state.storage, state.part}},
          state);
    };
    (*replica_)->visit_state([&](const State& state) { pass_on("", state); });
    // Until the ranks next average them, each has buffers of its own.
    for (const Tensor& buffer : replica_->parameters.buffers())
      pass_on("", {buffer.name, "buffer", 0, buffer.weights, true, Spread::averaged});
    user_->visit_state([&](const State& state) { pass_on("user/", state); });
  }

  /// Describes this rank's state, in the order of `visit`.
  [[nodiscard]] std::span<const StateInfo> own() const { return own_; }

  /// Returns the text of each label, by key.
  [[nodiscard]] const std::map<std::string, std::string>& labels() const { return labels_; }

  // Only rank 0 may call the functions below.

  [[nodiscard]] std::span<const StateInfo> of_rank(int rank) const {
    return by_rank_[static_cast<std::size_t>(rank)];
  }

  GRADWIRE_COLD [[nodiscard]] std::map<std::string, Entry> entries() const {
    std::map<std::string, Entry> entries;
    for (int rank = 0; rank < replica_->world.size(); ++rank) {
      for (const auto& [key, form] : of_rank(rank)) {
        const bool sliced = form.spread == Spread::sliced;
        if (form.by_host())
          entries.try_emplace(key, Entry{form, {}}).first->second.form.count = form.part.whole;
        if (form.by_host() || form.part.is_copy || (rank > 0 && !sliced)) continue;
        const auto [place, is_new] = entries.try_emplace(key, Entry{form, {}});
        StateInfo::Form& whole = place->second.form;
        const bool goes_on = sliced && whole.spread == Spread::sliced &&
                             (form.offset == whole.count || form.storage == Storage::records);
        if (is_new ? form.offset != 0 : !goes_on)
          throw InvalidArgument(
              text("the state ", in_quotes(key), " comes twice, or its slices do not follow each other."));
        whole.count += is_new ? 0 : form.count;
      }
    }
    give_shapes(entries);
    return entries;
  }

 private:
  /// Gives state that has one element for each weight of its tensor the shape of that tensor.
  void give_shapes(std::map<std::string, Entry>& entries) const {
    std::map<std::string_view, const Tensor*> tensors;
    replica_->parameters.for_each([&](const Tensor& tensor) { tensors[tensor.name] = &tensor; });
    for (auto& [key, entry] : entries) {
      const auto tensor = tensors.find(std::string_view(key).substr(key.find('/') + 1));
      std::vector<std::int64_t> extents{static_cast<std::int64_t>(entry.form.count)};
      if (tensor != tensors.end() && tensor->second->weights.size() == entry.form.count)
        extents = tensor->second->shape.extents();
      if (is_per_rank(entry.form.spread))
        extents.insert(extents.begin(), entry.form.rows(replica_->world.size()));
      entry.shape = extents;
    }
  }

  const Replica* replica_;
  const UserState* user_;
  bool with_blanks_;
  std::map<std::string, std::string> labels_;
  std::vector<StateInfo> own_;
  std::vector<std::vector<StateInfo>> by_rank_;
};

}  // namespace gradwire::detail
