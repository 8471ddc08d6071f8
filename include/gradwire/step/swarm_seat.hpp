#pragma once

#include <algorithm>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/step/reducer.hpp"
#include "gradwire/step/seat.hpp"

namespace gradwire::detail {

/// Gives all members rank 0's weights and buffers, or changes nothing. If that rank goes meanwhile, it
/// throws, unless the next will do.
GRADWIRE_COLD inline void broadcast_in_swarm(ChangingWorld& swarm, const AnyParameters& parameters,
                                             bool any_will_do) {
  const std::vector<int> meant(swarm.members().begin(), swarm.members().end());
  const std::uint64_t hash = checksum_of(parameters);
  bool differ = false, has_source = true;
  Packet first;
  swarm.jointly([&](Channel& members) {
    members.run("broadcast_weights", [&] {
      members.meet(Call("broadcast_weights"), hash);
      differ = false;
      for (int rank = 0; rank < members.size(); ++rank)
        differ |= members.note_of<std::uint64_t>(rank) != hash;
      has_source = swarm.members().empty() || swarm.members().front() == meant.front();
      if (!differ || !(has_source || any_will_do)) return;
      Packet own;
      parameters.for_each([&](const Tensor& tensor) {
        if (members.rank() == 0)
          parameters.download(tensor.weights, own.put_room(tensor.weights.bytes().size()));
      });
      first = broadcast_packet(members, "broadcast_weights", std::move(own));
    });
  });
  if (!has_source && !any_will_do)
    throw PeerFailure(
        "rank 0 has gone before broadcast_weights had brought its weights. Nothing has changed.");
  if (differ)
    parameters.for_each([&](const Tensor& tensor) { parameters.upload(first.take_bytes(), tensor.weights); });
  parameters.status().restored_best = false;
  parameters.table().note_rewrite();
}

/// A pipeline's place in a swarm. It makes each step a transaction, and moves the `Reducer` from one
/// membership to the next. An exchange overwrites the gradients, so it keeps a copy for a step that must be
/// made again.
template <Real T, Device D>
class SwarmSeat final : public Seat {
 public:
  /// All that a newcomer must have in common with the members. Strategies add to it.
  Agreement settings;

  GRADWIRE_COLD SwarmSeat(std::shared_ptr<ChangingWorld> swarm, std::string_view name, Reducer<T, D>& reducer)
      : swarm_(std::move(swarm)),
        reducer_(&reducer),
        step_(&reducer.context()),
        home_(step_->world),
        channel_id_(swarm_->reserve_channel()),
        copies_(step_->table.parameters().size()) {
    step_->ranks_change = true;
    copied_.reserve(copies_.size());
    settings.add("the strategy", name);
    settings.add(reducer.settings());
    settings.add(agreement_on("parameter", step_->table.parameters()));
    settings.add(agreement_on("buffer", step_->table.buffers()));
    if constexpr (std::same_as<D, Host>) settings.add("the instruction set", to_string(step_->device.isa()));
  }

  SwarmSeat(const SwarmSeat&) = delete;
  SwarmSeat& operator=(const SwarmSeat&) = delete;

  GRADWIRE_COLD ~SwarmSeat() override try {
    if (!home_->link().in_forked_child() && step_->has_feedback)
      swarm_->bequeath("feedback", [this] { return estate(); });
  } catch (const std::exception&) {  // The device has failed, so the residual is lost as in a death.
    return;
  }

  [[nodiscard]] ChangingWorld& swarm() const override { return *swarm_; }
  [[nodiscard]] Channel& home() const override { return *home_; }

  /// At the end of a strategy's constructor. Returns whether this is a founder, whose weights are still its
  /// own.
  GRADWIRE_COLD bool enrol(Trainee& trainee) {
    enrolment_ = swarm_->enrol(trainee);
    return !swarm_->is_newcomer();
  }

  void open(Trainee* trainee) override {
    copied_.clear();
    while (!is_open_) {
      try {
        sit_in(swarm_->open_step(*channel_id_, trainee));
        is_open_ = true;
      } catch (...) {
        swarm_->recover();
      }
    }
  }

  void run(Trainee* trainee, FunctionRef<void()> attempt, FunctionRef<void()> forget) override {
    for (;;) {
      if (!is_open_) open(trainee);
      try {
        return attempt();
      } catch (...) {
        forget();
        if (!std::exchange(is_open_, false)) throw;
        for (const std::size_t slot : copied_) step_->device.copy(copy_of(slot), gradient_of(slot));
        swarm_->recover();
      }
    }
  }

  [[nodiscard]] bool is_open() const override { return is_open_; }

  void commit() override {
    swarm_->commit();
    is_open_ = false;
    scaled_for_ = step_->ranks();
  }

  void keep_gradients(const Bucket& bucket) override {
    for (const Member& member : bucket.members) {
      const std::size_t bytes = gradient_of(member.slot).size();
      if (copies_[member.slot].size() < bytes)
        copies_[member.slot] = step_->device.template allocate<std::byte>(bytes);
      if (bytes == 0) continue;
      step_->device.copy(gradient_of(member.slot), copy_of(member.slot));
      copied_.push_back(member.slot);
    }
  }

  /// A member that joins again is like one that has died.
  GRADWIRE_COLD void forget_run() {
    reducer_->regroup(home_);
    for_feedback([this](std::span<float> values) { step_->device.zero(std::as_writable_bytes(values)); });
    scaled_for_ = 0;
  }

  GRADWIRE_COLD void inherit(Packet& estate) {
    const int theirs = estate.take<int>();
    if (scaled_for_ == 0) scaled_for_ = theirs;
    const float factor = static_cast<float>(scaled_for_) / static_cast<float>(theirs);
    for_feedback([&, this](std::span<float> values) {
      const std::span<const std::byte> bytes = estate.take_bytes();
      if (bytes.size() != values.size_bytes()) return;
      const auto more = step_->device.template scratch<float>(values.size());
      step_->device.upload(bytes, std::as_writable_bytes(more.span()));
      step_->device.for_each(AddScaled<float>{factor}, read_only(more.span()), values);
    });
  }

 private:
  [[nodiscard]] std::span<std::byte> gradient_of(std::size_t slot) const {
    return step_->tensor(slot).gradient.bytes();
  }
  [[nodiscard]] std::span<std::byte> copy_of(std::size_t slot) const {
    return copies_[slot].span().first(gradient_of(slot).size());
  }

  void for_feedback(FunctionRef<void(std::span<float>)> use) const {
    for (const Feedback& feedback : step_->feedback) {
      for (const Carry* carry : {&feedback.residual, &feedback.velocity}) {
        if (carry->enabled()) use(carry->current());
      }
    }
  }

  /// A residual enters the mean divided by the number of ranks, so it grows with that number.
  void sit_in(const std::shared_ptr<Channel>& channel) {
    if (channel == step_->world) return;
    reducer_->regroup(channel);
    channel->attach(AcceleratorFor<D>::make(step_->device, nullptr));
    if (scaled_for_ == 0 || scaled_for_ == channel->size()) return;
    const float factor =
        static_cast<float>(channel->size()) / static_cast<float>(std::exchange(scaled_for_, channel->size()));
    for_feedback(
        [&, this](std::span<float> values) { convert<float>(step_->device, values, values, factor); });
  }

  GRADWIRE_COLD [[nodiscard]] Packet estate() const {
    Packet estate;
    if (scaled_for_ == 0) return estate;
    estate.put(scaled_for_);
    for_feedback([&, this](std::span<float> values) {
      step_->device.download(std::as_bytes(values), estate.put_room(values.size_bytes()));
    });
    return estate;
  }

  std::shared_ptr<ChangingWorld> swarm_;
  Reducer<T, D>* reducer_;
  StepContext<T, D>* step_;
  std::shared_ptr<Channel> home_;
  std::shared_ptr<int> channel_id_;
  std::shared_ptr<void> enrolment_;
  std::vector<Buffer<std::byte>> copies_;  ///< By slot.
  std::vector<std::size_t> copied_;        ///< In this attempt.
  int scaled_for_ = 0;  ///< The ranks among which the feedback has its size, or 0 before a step.
  bool is_open_ = false;
};

}  // namespace gradwire::detail
