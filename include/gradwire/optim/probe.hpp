// Learns about any optimizer, a user's too, by running its formula on a few fixed values.

#pragma once

#include <array>
#include <span>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/random.hpp"
#include "gradwire/optim/update.hpp"

namespace gradwire::detail {

/// A few weights on the host, with their states.
template <Real T>
struct Probe {
  using Row = std::array<T, most_lanes>;

  std::array<Row, 1 + most_states> rows{};  ///< The weights come first.
  std::array<double, 2> squares{};

  template <Optimizer O>
  void update(const O& optimizer, Isa isa, const Row& gradient, std::int64_t t, bool has_momentum = false) {
    const Layout layout = updater(optimizer).layout();
    std::array<std::span<T>, most_states> states;
    for (std::size_t i = 0; i < most_states; ++i) states[i] = rows[1 + i];
    const std::array ranges{UpdateRange<T>{rows[0], gradient, 0, t, {}, squares.data()}};
    const Verdict apply;
    UpdateJob<T> job{ranges, std::span(states).first(layout.state_names.size()), &apply, has_momentum, true};
    if (layout.layerwise) updater(optimizer).update(Host(isa), job);
    job.measures = false;
    updater(optimizer).update(Host(isa), job);
  }
};

/// A hash of what an optimizer does. By it ranks notice, every step, that their settings differ, with no need
/// to know what a user's optimizer holds.
template <Real T, Optimizer O>
std::uint64_t fingerprint(const O& optimizer, Isa isa) {
  constexpr typename Probe<T>::Row gradient{0x1p-30, -0x1p-15, 0.75, -300, 0, 0x1p-7, -0.5, 3};
  Probe<T> probe;
  probe.rows[0] = {0, 0, 0, 0, 1, -0x1p20, 0.25, -2};
  for (const std::int64_t t : {1, 2}) probe.update(optimizer, isa, gradient, t);
  // A sign would hide the momentum, so that is hashed as it is.
  const std::array numbers{probe.squares[0], probe.squares[1], knobs_of(optimizer).momentum.value_or(0)};
  const Layout layout = updater(optimizer).layout();
  return hash_bytes(std::as_bytes(std::span(probe.rows).first(1 + layout.state_names.size())),
                    hash_bytes(array_bytes(numbers), layout.settings_hash));
}

/// Whether a gradient still moves the weights in the step after it. `told` is what `Step::has_momentum` says.
template <Real T, Optimizer O>
GRADWIRE_COLD bool adds_momentum(O optimizer, bool told) {
  optimizer.lr = 1.0f;
  const auto moves_after = [&](T gradient) {
    Probe<T> probe;
    probe.update(optimizer, Isa::portable, {gradient}, 1, told);
    probe.rows[0] = {};  // Or weight decay would move them.
    probe.update(optimizer, Isa::portable, {}, 2, told);
    return probe.rows[0][0] != 0;
  };
  return moves_after(1) && !moves_after(0);
}

/// For gradients that `source` has given momentum already.
GRADWIRE_COLD [[noreturn]] inline void refuse_second_momentum(std::string_view source,
                                                              std::string_view optimizer) {
  throw InvalidArgument(text(
      source, " gives the gradients momentum, and the optimizer ", optimizer,
      " would add its own. Turn that off, or leave it out of the formula where step.has_momentum is true."));
}

template <Real T, Optimizer O>
GRADWIRE_COLD void require_no_second_momentum(const O& optimizer, std::string_view source) {
  if (adds_momentum<T>(optimizer, true)) refuse_second_momentum(source, updater(optimizer).layout().name());
}

}  // namespace gradwire::detail
