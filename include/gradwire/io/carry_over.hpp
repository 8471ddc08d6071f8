#pragma once

// What still applies of a checkpoint that another strategy or codec has saved, or a run with other tensors
// frozen. This file alone knows what the states of gradwire's strategies mean.

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/io/catalogue.hpp"
#include "gradwire/io/manifest.hpp"

namespace gradwire::detail {

inline bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// States that are some version of their tensor's weights.
inline bool is_weights(std::string_view name) {
  return is_among(name, {"master", "local", "anchor", "sent", "centre", "pulled"});
}
/// What a rank has not sent yet. A `Simulator` numbers those of its workers.
inline bool is_unsent(std::string_view name) { return name.starts_with("residual") || name == owed_name; }
/// The states of a tensor that only an optimizer can have.
inline bool is_of_optimizer(std::string_view name) {
  return !is_weights(name) && !is_unsent(name) && !name.ends_with("basis") &&
         name.find("velocity") == std::string_view::npos && !name.ends_with("step") &&
         !name.ends_with("momentum_product") && !is_among(name, {"written", "staleness", "buffer"});
}

class CarryOver {
 public:
  /// What a piece of state starts from if the checkpoint has nothing for it.
  enum class Start : std::uint8_t { as_it_is, zeros, weights, nothing };
  /// A state's mean over its rows, times a factor.
  using Term = std::pair<const StoredState*, double>;

  /// `wanted` says of each of the catalogue's states whether any rank has a piece of that key.
  GRADWIRE_COLD CarryOver(const Catalogue& catalogue, const Manifest& manifest,
                          const AnyParameters& parameters, FunctionRef<bool(const StoredState&)> wanted,
                          bool is_format_1)
      : catalogue_(&catalogue),
        then_(family_of([&](std::string_view key) { return catalogue.find(key) != nullptr; })),
        now_(family_of([&](std::string_view key) {
          return std::ranges::count(manifest.pieces(), key, &StateInfo::key) > 0;
        })),
        restarts_(then_ != now_),
        is_format_1_(is_format_1) {
    for (const Tensor& tensor : parameters.tensors()) {
      if (then_ == Family::synchronous || tensor.weights.empty()) continue;
      const bool was_trained = find("local", tensor) != nullptr || find("centre", tensor) != nullptr;
      const StoredState* delta = then_ == Family::local_sgd ? find("residual", tensor) : nullptr;
      restarts_ = restarts_ || was_trained == tensor.options.frozen || (delta != nullptr && !wanted(*delta));
    }
    for (const auto& [key, state] : catalogue.states())
      restarts_ = restarts_ || (key.starts_with("order of tensors ") && !wanted(state));
  }

  /// Whether the strategy's own counts and periods start anew, from the mean of what the ranks had.
  [[nodiscard]] bool restarts() const { return restarts_; }

  /// The stored state that a key continues, if any.
  [[nodiscard]] const StoredState* source_of(std::string_view key) const {
    const std::string_view name = name_in(key);
    if (!restarts_ || !belongs_to_strategy(key)) return catalogue_->find(key);
    if (is_among(key, {"step", "steps"})) {
      const StoredState* all_calls = catalogue_->find("steps");
      return all_calls != nullptr ? all_calls : catalogue_->find("step");
    }
    const bool holds_deltas = then_ == Family::local_sgd || now_ == Family::local_sgd;
    const bool applies = tensor_in(key).empty() ? name.starts_with("optimizer") || name.starts_with("outer_")
                                                : !is_weights(name) && name != "written" &&
                                                      !(name == "residual" && holds_deltas);
    return applies ? catalogue_->find(key) : nullptr;
  }

  [[nodiscard]] Start start_of(const StateInfo& info) const {
    // Only a server of format 1 lacks this flag because it did not lower the rate itself.
    if (info.key == "automatic_rate" && (restarts_ || !is_format_1_)) return Start::as_it_is;
    if (belongs_to_strategy(info.key) && is_weights(info.name()) && info.storage != Storage::blank)
      return Start::weights;
    if (info.storage == Storage::zero_if_absent || info.storage == Storage::records)
      return info.optional ? Start::zeros : Start::nothing;
    if (info.optional || info.name().ends_with("basis") ||
        is_among(info.key, {"outer_optimizer", "trainer/turns"}))
      return Start::as_it_is;
    return belongs_to_strategy(info.key) && (restarts_ || !info.tensor().empty()) ? Start::zeros
                                                                                  : Start::nothing;
  }

  /// The terms of a tensor's weights in full precision, with the steps that ranks had not shared yet. There
  /// are none where the model file has those weights.
  [[nodiscard]] std::vector<Term> weights_of(const Tensor& tensor) const {
    std::vector<Term> terms;
    const auto add = [&, this](std::string_view name, double factor) {
      const StoredState* state = find(name, tensor);
      if (state != nullptr) terms.emplace_back(state, factor);
      return state != nullptr;
    };
    if (!restarts_) return terms;
    if (then_ == Family::local_sgd) {
      add("local", 1);
      if (add("sent", -1)) add("anchor", 1);
      add("residual", -1);
    } else if (size_of(tensor.weights.type()) < sizeof(float) && !add("centre", 1)) {
      add("master", 1);
    }
    return terms;
  }

  /// Whether a key holds gradients that were not sent, and that no residual of this run takes over.
  [[nodiscard]] bool is_owed(std::string_view key, bool wanted) const {
    const std::string_view name = name_in(key);
    if (!is_unsent(name) || (name == "residual" && then_ == Family::local_sgd)) return false;
    return !wanted || source_of(key) == nullptr;
  }

  /// A `Simulator` has no step that all of its workers take together.
  [[nodiscard]] bool can_deliver() const { return now_ != Family::simulator; }

 private:
  enum class Family : std::uint8_t { synchronous, local_sgd, elastic, server, simulator };

  static Family family_of(FunctionRef<bool(std::string_view)> has) {
    if (has("outer_optimizer")) return Family::local_sgd;
    if (has("last_rate")) return Family::elastic;
    if (has("pushes")) return Family::server;
    return has("pushes of worker 0") ? Family::simulator : Family::synchronous;
  }

  [[nodiscard]] const StoredState* find(std::string_view name, const Tensor& tensor) const {
    return catalogue_->find(text(name, "/", tensor.name));
  }

  const Catalogue* catalogue_;
  Family then_, now_;
  bool restarts_, is_format_1_;
};

}  // namespace gradwire::detail
