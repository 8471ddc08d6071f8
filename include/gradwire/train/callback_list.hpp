#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "gradwire/train/callback.hpp"

namespace gradwire::detail {

/// A `Trainer`'s callbacks in the order of their calls, and the keys of their state.
class CallbackList {
 public:
  [[nodiscard]] auto begin() const { return callbacks_.begin(); }
  [[nodiscard]] auto end() const { return callbacks_.end(); }

  /// Throws if a checkpoint that was already loaded had state for it.
  GRADWIRE_COLD void add(Callback& callback) {
    if (!unused_state_.empty())
      callback.visit_state([this](const State& state) { require_not_missed(state); });
    callbacks_.insert(
        callback.goes_last() ? callbacks_.end() : std::ranges::find_if(callbacks_, &Callback::goes_last),
        &callback);
  }

  /// See `Run::note_load`.
  void note_load(const std::vector<std::string>& unused) { unused_state_ = {unused.begin(), unused.end()}; }

  /// Those that save the run.
  [[nodiscard]] std::int64_t savers() const {
    return std::ranges::count_if(callbacks_, &Callback::goes_last);
  }

  [[nodiscard]] bool any_talks_at(std::int64_t step) const {
    return std::ranges::any_of(callbacks_,
                               [&](const Callback* callback) { return callback->talks_at(step); });
  }

  [[nodiscard]] bool any_is_busy() const { return std::ranges::any_of(callbacks_, &Callback::is_busy); }

  /// Visits the state of `first`, which a checkpoint may lack too, and then that of the callbacks. Two of one
  /// kind get different keys.
  GRADWIRE_COLD void visit_state(FunctionRef<void(StateVisitor)> first, StateVisitor visit) const {
    NamedValues seen;
    const auto keyed = [&](State state) {
      const double number = ++seen[text(state.name, "/", state.tensor)];
      const std::string name = text("trainer/", state.name, number > 1 ? text(" ", number) : "");
      state.name = name;
      state.optional = true;
      visit(state);
    };
    first(keyed);
    for (Callback* callback : callbacks_) callback->visit_state(keyed);
  }

 private:
  void require_not_missed(const State& state) const {
    const std::string key = text("trainer/", state.name, state.tensor.empty() ? "" : "/", state.tensor);
    if (unused_state_.contains(key))
      throw InvalidArgument(text("a callback was added after the checkpoint was loaded that has its state ",
                                 in_quotes(key), ". Add callbacks first."));
  }

  std::vector<Callback*> callbacks_;
  std::set<std::string> unused_state_;  ///< The keys of the last checkpoint that nobody has asked for.
};

}  // namespace gradwire::detail
