#pragma once

#include <array>
#include <string_view>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/step/trainee.hpp"

namespace gradwire::detail {

/// A `LocalSgd`, as a swarm sees it. A newcomer replays the averages, and starts from the anchor with the
/// inner optimizer's state of its sponsor.
template <class L>
class LocalTrainee final : public Trainee {
 public:
  static constexpr const char* progress_estate = "progress";

  explicit LocalTrainee(L& strategy) : local_(&strategy) {}

  AnyParameters parameters() override { return local_->parameters(); }
  const Agreement& settings() override { return local_->together_->seat().settings; }

  void visit(StateVisitor visit) override {
    constexpr std::array<std::string_view, 9> of_own_steps{"residual", "local",      "sent",
                                                           "written",  "has_writes", "activity",
                                                           "owed",     "samples",    "earlier_samples"};
    visit_tensors(visit, true);
    const bool in_step = local_->is_warming_up();
    visit(loose_state("warm_up_step", std::span(&local_->together_->context().applied_steps, 1)));
    visit(local_->anchor_->heard_stop());
    local_->visit_state([&](State state) {
      // An inner optimizer may have a state of the name "velocity" too.
      if ((is_feedback(state) && state.name.starts_with("outer_")) || contains(of_own_steps, state.name))
        return;
      if (in_step) state.spread = Spread::same;
      visit(state);
    });
  }

  bool replays() override { return true; }
  void replay(Packet& record) override { local_->anchor_->outer().replay(record); }

  void forget_run() override {
    local_->anchor_->forget_run();
    local_->together_->seat().forget_run();
  }

  void enter_run() override {
    local_->anchor_->enter_run();
    local_->schedule_.forget_samples();
    local_->round_clock_.reset();
    local_->local_->start_anew();
    local_->local_->show_own();
    local_->has_just_landed_ = true;
    parameters().table().note_rewrite();
  }

  void inherit(std::string_view name, Packet& estate) override {
    name == progress_estate ? local_->anchor_->inherit(estate)
                            : local_->anchor_->outer().pipeline().seat().inherit(estate);
  }

 private:
  L* local_;
};

}  // namespace gradwire::detail
