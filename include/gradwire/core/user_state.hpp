#pragma once

#include <functional>
#include <ranges>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/core/packet.hpp"
#include "gradwire/core/state.hpp"

namespace gradwire {

/// The user's own state for a checkpoint, by name. It borrows all that it is given. Ranks add the same names
/// with the same lengths, and by default each rank keeps values of its own.
class UserState {
 public:
  UserState() = default;

  /// Takes all the state of one holder, such as a `LossScale`.
  template <Stateful S>
    requires(!std::same_as<S, UserState>)
  UserState(S& holder) {
    add("", holder);
  }

  /// Adds a vector or a span, on the host or on the model's GPU. A vector may be resized before it is used.
  template <WritableElements R>
    requires std::ranges::borrowed_range<R>
  UserState& add(const std::string& name, R&& values, Spread spread = Spread::own) {
    if constexpr (std::ranges::view<std::remove_cvref_t<R>>) {
      return add_view(
          name, [view = View(values)] { return view; }, spread);
    } else {
      return add_view(
          name, [&values] { return View(values); }, spread);
    }
  }

  /// Adds a number, or the bytes of an object such as a std::mt19937. Only a build with the same layout of
  /// that object can load them.
  template <detail::Plain T>
    requires(!std::ranges::range<T> && !Stateful<T> && !std::is_const_v<T>)
  UserState& add(const std::string& name, T& value, Spread spread = Spread::own) {
    if constexpr (Element<T>) {
      return add(name, std::span(&value, 1), spread);
    } else {
      return add(name, std::as_writable_bytes(std::span(&value, 1)), spread);
    }
  }

  template <Stateful S>
  UserState& add(const std::string& name, S& holder) {
    return add_holder(name, [&holder](StateVisitor visit) { holder.visit_state(visit); });
  }

  /// Adds an optimizer of LibTorch, with <gradwire/torch.hpp>.
  template <class S>
    requires requires(S& holder, StateVisitor visit) { detail::ForeignState<S>::visit(holder, visit); }
  UserState& add(const std::string& name, S& holder) {
    return add_holder(name, [&holder](StateVisitor visit) { detail::ForeignState<S>::visit(holder, visit); });
  }

  void visit_state(StateVisitor visit) const {
    for (const auto& part : parts_) part(visit);
  }

 private:
  UserState& add_holder(std::string name, std::function<void(StateVisitor)> visit_holder) {
    parts_.emplace_back([name = std::move(name), visit_holder = std::move(visit_holder)](StateVisitor visit) {
      visit_holder([&](State state) {
        const std::string whole = detail::text(name, name.empty() ? "" : "/", state.name);
        state.name = whole;
        visit(state);
      });
    });
    return *this;
  }

  UserState& add_view(std::string name, std::function<View()> view, Spread spread) {
    if (spread == Spread::sliced)
      throw InvalidArgument(
          detail::text(detail::in_quotes(name), " cannot be sliced without an offset. Use visit_state."));
    parts_.emplace_back([name = std::move(name), view = std::move(view), spread](StateVisitor visit) {
      visit(detail::loose_state(name, view(), spread));
    });
    return *this;
  }

  std::vector<std::function<void(StateVisitor)>> parts_;
};

}  // namespace gradwire
