#pragma once

#include <map>
#include <string>
#include <utility>

#include "gradwire/step/trainee.hpp"
#include "gradwire/swarm/state_transfer.hpp"

namespace gradwire::detail {

/// What a newcomer gets beside the strategy's state, such as a `Trainer`'s position. It comes before the
/// program has made its holders, so it is kept until they ask for it.
class CarriedState {
 public:
  void add(const std::string& name, const Agreement& settings, ChangingWorld::Visit visit) {
    holders_.erase(name);
    if (visit) holders_[name] = {settings, std::move(visit)};
  }

  /// Sums over samples stay with the member that has made them.
  GRADWIRE_COLD void pack(const AnyParameters& parameters, Packet& to) const {
    const auto packing_of = [](const State& state) {
      return state.spread == Spread::summed ? Packing::not_at_all : Packing::whole;
    };
    for (const auto& [name, holder] : holders_) {
      to.put_all(name);
      to.put_all(holder.settings.facts());
      to.put_all(pack_state(parameters, holder.visit, packing_of).bytes());
    }
  }

  /// Takes what is left in `from`, and fills the holders that it has already.
  GRADWIRE_COLD void receive(const AnyParameters& parameters, Packet& from) {
    received_.clear();
    while (!from.exhausted()) {
      const std::string name = from.take_all();
      received_[name] = {Agreement(from.take_all()), Packet(from.take_all())};
    }
    for (const auto& [name, holder] : holders_) fill(parameters, name);
  }

  GRADWIRE_COLD void fill(const AnyParameters& parameters, const std::string& name) {
    const Holder& holder = holders_.at(name);
    auto entry = received_.extract(name);
    if (!entry) refuse(name, "the newcomer", "the run");
    auto& [settings, state] = entry.mapped();
    if (settings.facts() != holder.settings.facts()) {
      throw Mismatch(text("a newcomer and its swarm disagree on ",
                          settings.difference("the run", holder.settings, "the newcomer"),
                          ".\nGive it the same data and options."));
    }
    unpack_state(parameters, holder.visit, state);
  }

  void require_all_taken() const {
    if (!received_.empty()) refuse(received_.begin()->first, "the run", "the newcomer");
  }

 private:
  struct Holder {
    Agreement settings;
    ChangingWorld::Visit visit;
  };

  struct Received {
    Agreement settings;
    Packet state;
  };

  GRADWIRE_COLD [[noreturn]] static void refuse(std::string_view name, std::string_view has,
                                                std::string_view lacks) {
    throw Mismatch(text(has, " carries ", name, ", and ", lacks,
                        " does not. Run the same program on all members of a swarm."));
  }

  std::map<std::string, Holder> holders_;
  std::map<std::string, Received> received_;
};

}  // namespace gradwire::detail
