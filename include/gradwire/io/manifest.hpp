#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/core/user_state.hpp"
#include "gradwire/io/format.hpp"
#include "gradwire/strategy/replica.hpp"

namespace gradwire::detail {

constexpr bool is_per_rank(Spread spread) { return spread != Spread::same && spread != Spread::sliced; }

/// Returns the text of a label.
inline std::string text_in(std::span<const std::byte> label) {
  const std::span<const char> letters = elements_in<const char>(label);
  return {letters.begin(), std::ranges::find(letters, '\0')};
}

/// The name of a `WeightStatus::owed` gradient in a checkpoint.
inline constexpr std::string_view owed_name = "owed_gradient";

/// Describes one piece of a rank's `State`, without its values.
struct StateInfo {
  std::string key;  ///< The state's name, then a slash and its tensor's name if it has a tensor.
  std::size_t name_length;
  Range range;  ///< In its row.
  DType type;
  Spread spread;
  bool optional;
  Storage storage;
  HostPart part;

  [[nodiscard]] std::string_view name() const { return std::string_view(key).substr(0, name_length); }
  [[nodiscard]] std::string_view tensor() const {
    return std::string_view(key).substr(std::min(key.size(), name_length + 1));
  }

  /// Whether each host has a row of the state.
  [[nodiscard]] bool by_host() const { return part.hosts > 0 && is_per_rank(spread); }
  /// Whether every rank has a piece of this name and length.
  [[nodiscard]] bool on_every_rank() const { return spread != Spread::sliced && !by_host(); }

  [[nodiscard]] Place place_on(const AnyBackend& world) const {
    if (!is_per_rank(spread)) return {0, 1, range.begin};
    return {static_cast<std::size_t>(by_host() ? part.host : world.rank()),
            static_cast<std::size_t>(by_host() ? part.hosts : world.size()), range.begin};
  }
};

/// Lists the state that one rank has for a checkpoint.
class Manifest {
 public:
  /// A save leaves out blank state, and a load what is owed, since it makes that anew.
  enum class For : std::uint8_t { save, load };

  GRADWIRE_COLD Manifest(const Replica& replica, const UserState& user, For purpose)
      : replica_(&replica), user_(&user), purpose_(purpose) {
    visit([&, this](StateInfo info, const State& state) {
      if (state.storage == Storage::label) labels_[info.key] = text_in(state.values.bytes());
      pieces_.push_back(std::move(info));
    });
  }

  /// Visits this rank's state, in the same order every time.
  void visit(FunctionRef<void(StateInfo, const State&)> use) const {
    const auto pass_on = [&](std::string_view prefix, const State& state) {
      if (state.storage == Storage::blank && purpose_ == For::save) return;
      use({text(prefix, state.name, state.tensor.empty() ? "" : "/", state.tensor),
           prefix.size() + state.name.size(),
           {state.offset, state.offset + state.values.size()},
           state.values.type(),
           state.spread,
           state.optional,
           state.storage,
           state.part},
          state);
    };
    const AnyParameters& parameters = replica_->parameters;
    (*replica_)->visit_state([&](const State& state) { pass_on("", state); });
    // Until the ranks next average them, each has buffers of its own.
    for (const Tensor& buffer : parameters.buffers())
      pass_on("", {buffer.name, "buffer", 0, buffer.weights, true, Spread::averaged});
    for (auto& [slot, owed] : parameters.status().owed) {
      if (purpose_ == For::save)
        pass_on("", {parameters.tensors()[slot].name, owed_name, 0, owed.values, false, Spread::averaged});
    }
    user_->visit_state([&](const State& state) { pass_on("user/", state); });
  }

  /// In the order of `visit`.
  [[nodiscard]] std::span<const StateInfo> pieces() const { return pieces_; }
  [[nodiscard]] const std::string& label_of(const std::string& key) const { return labels_.at(key); }

  /// Part of an operation of `channel`. It does not touch the replica.
  GRADWIRE_COLD void require_same_on_all_ranks(Channel& channel) const {
    if (channel.size() == 1) return;
    Agreement agreement;
    std::size_t number = 0;
    for (const StateInfo& info : pieces_) {
      if (!info.on_every_rank() || info.name() == owed_name) continue;
      agreement.add(text("piece ", number++, " of the state"),
                    info.storage == Storage::records
                        ? in_quotes(info.key)
                        : text(in_quotes(info.key), " with ", info.range.size(), " ", name_of(info.type),
                               is_per_rank(info.spread) ? " of its own" : ""));
    }
    agreement.require(channel, "Give every rank the same callbacks and state.");
  }

 private:
  const Replica* replica_;
  const UserState* user_;
  For purpose_;
  std::vector<StateInfo> pieces_;
  std::map<std::string, std::string> labels_;
};

}  // namespace gradwire::detail
