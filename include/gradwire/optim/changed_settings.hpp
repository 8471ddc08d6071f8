// Carries through a checkpoint what a run has changed of its optimizer, beyond the `Knobs`.

#pragma once

#include <array>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "gradwire/optim/probe.hpp"

namespace gradwire::detail {

/// A setting that the run has left alone is not stored, so a program may resume with another one. Of an
/// optimizer that does not list its `settings`, a checkpoint can only note that one of them has changed.
template <Optimizer O, Real T>
class ChangedSettings {
 public:
  explicit ChangedSettings(O initial) : initial_(std::move(initial)) {}

  GRADWIRE_COLD void visit_state(O& optimizer, StateVisitor visit) {
    std::array<Change, most_settings> changes{};
    for_each_listed(optimizer, [&](std::size_t place, auto& now, const auto& at_first) {
      if (now != at_first) changes[place] = {1, static_cast<double>(now)};
    });
    visit(stored_as(Storage::plain, state_of_fields<double>("optimizer_changes", changes, Spread::same)));
    for_each_listed(optimizer, [&]<class Setting>(std::size_t place, Setting& now, const Setting& at_first) {
      now = changes[place].made != 0 ? static_cast<Setting>(changes[place].value) : at_first;
    });

    const std::uint64_t at_first = unlisted_of(initial_);
    const bool changed = unlisted_of(optimizer) != at_first;
    if (changed) outdated_ = at_first;
    visit(stored_as(Storage::plain, loose_state("optimizer_outdated", std::span(&outdated_, 1))));
    if (changed) outdated_ = 0;  // The program has made the change, and may take it back.
  }

  /// Before a step. Throws if the optimizer is still one that the saved run had left behind.
  void require_restored(const O& optimizer) {
    if (outdated_ == 0) return;
    if (unlisted_of(optimizer) == outdated_) refuse(optimizer);
    outdated_ = 0;
  }

 private:
  static constexpr std::size_t most_settings = 16;

  struct Change {
    double made, value;
  };

  /// Calls `use(place, setting, its initial value)`.
  template <class Use>
  void for_each_listed([[maybe_unused]] O& optimizer, [[maybe_unused]] const Use& use) {
    if constexpr (ListsSettings<O>) {
      const auto now = optimizer.settings(), at_first = initial_.settings();
      constexpr std::size_t count = std::tuple_size_v<std::remove_const_t<decltype(now)>>;
      static_assert(count <= most_settings, "an optimizer lists at most 16 settings");
      [&]<std::size_t... Place>(std::index_sequence<Place...> /*places*/) {
        (use(Place, std::get<Place>(now), std::get<Place>(at_first)), ...);
      }(std::make_index_sequence<count>{});
    }
  }

  /// A fingerprint that depends only on what checkpoints do not keep.
  GRADWIRE_COLD std::uint64_t unlisted_of(O optimizer) {
    const Knobs has = knobs_of(optimizer), had = knobs_of(initial_);
    set_knobs(optimizer, {had.lr > 0 ? had.lr : 1e-3, has.momentum ? had.momentum : std::nullopt,
                          has.weight_decay ? had.weight_decay : std::nullopt});
    for_each_listed(optimizer,
                    [](std::size_t /*place*/, auto& now, const auto& at_first) { now = at_first; });
    return fingerprint<T>(optimizer, Isa::portable);
  }

  GRADWIRE_COLD [[noreturn]] static void refuse(const O& optimizer) {
    throw InvalidArgument(text(
        "the run that was saved had changed a setting of the optimizer ", updater(optimizer).layout().name(),
        " that checkpoints do not know of. Change it again after the load, or list it in "
        "the optimizer's settings()."));
  }

  O initial_;
  std::uint64_t outdated_ = 0;  ///< The fingerprint that the next step must not find, or 0.
};

}  // namespace gradwire::detail
