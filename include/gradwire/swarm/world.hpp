#pragma once

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/swarm/admission.hpp"
#include "gradwire/swarm/applicant.hpp"
#include "gradwire/swarm/carried_state.hpp"
#include "gradwire/swarm/departure.hpp"
#include "gradwire/swarm/member.hpp"

namespace gradwire::detail {

/// One process's life in a swarm: how it founds or joins a run, admits others, and hands over when it leaves.
class SwarmWorld final : public SwarmMember {
 public:
  GRADWIRE_COLD SwarmWorld(SwarmSettings where, const WaitPolicy& policy)
      : SwarmMember(std::move(where), policy), sponsor_(policy) {
    if (settings().join.empty()) {
      node().use([this] {
        node().founding = true;
        node().found();
      });
      greets_ = true;
    } else if (!join(nullptr)) {
      return;
    }
    become(Stage::member);
    admit_and_wait(nullptr);
    sponsor_.finish();
    node().use([this] { node().founding = false; });
  }

  SwarmWorld(const SwarmWorld&) = delete;
  SwarmWorld& operator=(const SwarmWorld&) = delete;

  GRADWIRE_COLD ~SwarmWorld() override {
    if (!node().engine()->in_forked_child()) depart();
  }

  [[nodiscard]] bool has_joined_late() const override { return has_joined_late_; }
  std::shared_ptr<int> reserve_channel() override {
    std::size_t free = 0;
    while (free < reserved_.size() && !reserved_[free].expired()) ++free;
    if (free == reserved_.size() || !enrolment_.expired())
      throw InvalidArgument(
          "a Swarm has one sync or strategy at a time, since a newcomer must get all of it at once. Put all "
          "tensors in one Parameters.");
    auto id = std::make_shared<int>(static_cast<int>(free) + 1);
    reserved_[free] = id;
    return id;
  }

  GRADWIRE_COLD std::shared_ptr<void> enrol(Trainee& trainee) override {
    parameters_.emplace(trainee.parameters());
    estate_.clear();
    is_newcomer()
        ? enter(trainee)
        : jointly([&](Channel& members) { require_settings_of_oldest(members, trainee.settings()); });
    std::shared_ptr<void> enrolment = std::make_shared<int>();
    enrolment_ = enrolment;
    return enrolment;
  }

  std::shared_ptr<Channel> open_step(int channel, Trainee* trainee) override {
    join_background();
    for (;; commit()) {
      trainee != nullptr ? between_rounds(*trainee) : require_member();
      open();
      if (trainee == nullptr || std::ssize(transactions().membership().members) >= transactions().min_ranks())
        return make_step(channel);
    }
  }

  void between_rounds(Trainee& trainee) override {
    if (stage() == Stage::newcomer) {
      noting_failure([this] { carried_.require_all_taken(); });
      show_last_transaction();
      become(Stage::member);
    }
    require_member();
    admit_and_wait(&trainee);
  }

  GRADWIRE_COLD void rejoin(Trainee& trainee, bool the_loop) override {
    if ((has_loop() && !the_loop) || stage() != Stage::behind) throw;
    wait_policy().warn(channel().rank(),
                       "the swarm has gone on without this member, which now joins it again.");
    own_run_ = run_id();
    noting_failure([this] { start_anew(); });
    enter(trainee);
  }

  [[nodiscard]] bool wants_records() const override { return sponsor_.wants_records(); }
  void record(Packet step) override { sponsor_.record(node(), std::move(step)); }

  GRADWIRE_COLD void bequeath(const std::string& name, FunctionRef<Packet()> estate) override {
    if (!estate_.takes_parts()) return;
    join_background();
    if (!has_failed() && transactions().notes().size() > 1) estate_.add(name, estate());
  }

  GRADWIRE_COLD void carry(const std::string& name, const Agreement& settings, Visit visit) override {
    const bool fills = visit && stage() == Stage::newcomer;
    carried_.add(name, settings, std::move(visit));
    if (fills) noting_failure([&, this] { carried_.fill(parameters_.value(), name); });
  }

 private:
  MemberId ready_newcomer() override { return sponsor_.ready(node()); }

  // Newcomers, as members see them.

  /// All members go through the same transactions here, since each decides by what the last has shown.
  void admit_and_wait(Trainee* trainee) {
    std::optional<RunningClock> waiting;
    for (bool warned = false;;) {
      read_letters(trainee);
      const bool too_few = std::ssize(shown().members) < shown().min_ranks;
      if (!greets_ && shown().ready == 0 && !too_few) return;
      if (!greets_ && shown().ready == 0) {
        if (!waiting) waiting.emplace(wait_policy().timeout);
        wait_for_more(waiting->now(), trainee == nullptr, warned);
      }
      join_background();
      const MemberId sponsor = shown().sponsor, ready = std::exchange(greets_, false) ? 0 : shown().ready;
      MemberId admitted = 0;
      transact([&, this] { return admitted = ready != 0 ? admit(sponsor, ready, trainee) : 0; });
      // The program is to see the newcomer from one transaction on, which the newcomer makes at once.
      greets_ = admitted != 0;
      if (greets_ && sponsor == self()) sponsor_.finish();
      if (greets_) waiting.reset();
    }
  }

  void read_letters(Trainee* trainee) {
    bool has_applicant = false;
    std::vector<Packet> bequests;
    node().use([&, this] {
      has_applicant = Sponsor::has_applicant(node());
      if (trainee != nullptr) bequests.swap(node().bequests);
    });
    if (!has_applicant && bequests.empty()) return;
    join_background();
    for (Packet& bequest : bequests) Estate::inherit(bequest, *trainee);
    if (has_applicant) sponsor_.take_application(node(), trainee);
  }

  GRADWIRE_COLD void wait_for_more(Seconds waited, bool founding, bool& warned) {
    const std::string state = text("the swarm has ", shown().members.size(), " of the ", shown().min_ranks,
                                   " members that min_ranks asks for");
    if (waited >= std::min(Seconds(founding ? 3 : 0), wait_policy().timeout / 2) &&
        !std::exchange(warned, true))
      channel().warn_once(text(state, ", and waits for more."));
    noting_failure([&, this] {
      if (waited > wait_policy().timeout)
        throw Timeout(text(state, ", and has waited for ", wait_policy().timeout.count(),
                           " s. Its weights are those of a whole step."));
    });
    heed_wish_to_leave();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  /// Returns the newcomer if it has the run's state now.
  GRADWIRE_COLD MemberId admit(MemberId sponsor, MemberId newcomer, Trainee* trainee) {
    const auto extras = [&, this] {
      Packet packet;
      roll_call().pack(packet);
      if (trainee != nullptr) carried_.pack(trainee->parameters(), packet);
      return packet;
    };
    const auto hand_over = [&, this](int rank) {
      return sponsor_.hand_over(node(), newcomer, trainee, extras, rank);
    };
    return await_entry(transactions(), sponsor, hand_over) ? newcomer : 0;
  }

  // This process as a newcomer.

  /// Each try to join has an id of its own.
  GRADWIRE_COLD void start_anew() {
    node().use([this] {
      for (const auto& [id, contact] : node().contacts()) {
        for (const Address& address : node().switchboard().addresses_in(contact.card)) {
          if (std::ranges::count(known_, address) == 0) known_.push_back(address);
        }
      }
    });
    sponsor_.finish();
    start_node(own_run_);
  }

  /// Returns false if it has no `trainee`, and the run has begun.
  GRADWIRE_COLD bool join(Trainee* trainee) {
    constexpr int most_tries = 1000;
    for (int tries = 0; tries < most_tries; ++tries, start_anew()) {
      Applicant applicant(node(), settings(), wait_policy(), known_);
      if (!applicant.find_run() && trainee == nullptr) return false;
      if (trainee != nullptr) trainee->forget_run();
      const Applicant::Outcome outcome = applicant.apply(trainee);
      if (outcome == Applicant::Outcome::late) return false;
      if (outcome == Applicant::Outcome::interrupted) continue;
      if (trainee != nullptr) start_probation();
      try {
        transact([] { return 0; });
      } catch (const LeftBehind&) {
        continue;
      }
      roll_call().unpack(applicant.extras);
      if (trainee == nullptr) return true;
      trainee->enter_run();
      carried_.receive(trainee->parameters(), applicant.extras);
      return true;
    }
    throw PeerFailure(text("a process has tried ", most_tries,
                           " times to join a swarm, and has lost its connection each time."));
  }

  GRADWIRE_COLD void enter(Trainee& trainee) {
    noting_failure([&, this] { join(&trainee); });
    become(Stage::newcomer);
    greets_ = false;
    has_joined_late_ = true;
  }

  GRADWIRE_COLD void depart() noexcept try { estate_.depart(node(), settings().silence); } catch (...) {
    wait_policy().warn(channel().rank(), cause_of(std::current_exception()));
  }

  Sponsor sponsor_;
  std::vector<Address> known_;  ///< Of the members that it has met under earlier ids.
  std::uint64_t own_run_ = 0;   ///< That which has left it behind. Another may have got its addresses.
  bool greets_ = false;         ///< The next transaction shows a newcomer.
  bool has_joined_late_ = false;

  std::array<std::weak_ptr<int>, channels_per_membership - 1> reserved_;
  std::weak_ptr<void> enrolment_;
  std::optional<AnyParameters> parameters_;
  CarriedState carried_;
  Estate estate_;
};

}  // namespace gradwire::detail
