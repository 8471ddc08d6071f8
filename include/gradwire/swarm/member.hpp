#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/swarm/member_view.hpp"
#include "gradwire/swarm/roll_call.hpp"
#include "gradwire/swarm/step_figures.hpp"

namespace gradwire::detail {

/// The half of `SwarmWorld` that makes the program's calls transactions, and shows the program their members.
class SwarmMember : public ChangingWorld {
 public:
  Channel& channel() override { return *shown_.channel; }
  [[nodiscard]] std::span<const int> members() const override { return shown_.members; }
  [[nodiscard]] std::uint32_t number() const override { return shown_.number; }
  [[nodiscard]] int self() const override { return node_->id(); }
  [[nodiscard]] bool is_newcomer() const override {
    return stage_ == Stage::applicant || stage_ == Stage::newcomer;
  }
  [[nodiscard]] std::uint64_t run_id() const override {
    std::uint64_t id = 0;
    node_->use([&, this] { id = node_->switchboard().run(); });
    return id;
  }
  AnyBackend& alone() override { return alone_; }

  void jointly(FunctionRef<void(Channel&)> body) override {
    join_background();
    if (is_within_transaction()) return body(channel());
    while (stage_ == Stage::member) {
      try {
        return transact([&, this] {
          if (!is_background()) shown_.show_members(*transactions_, *node_);
          body(*transactions_->channel());
          return 0;
        });
      } catch (const LeftBehind&) {
        if (stage_ != Stage::behind) throw;
      }
    }
    if (stage_ == Stage::behind && (leaves_ || is_background())) require_member();
    const auto restore = [this](MemberView* real) {
      shown_ = std::move(*real);
      is_alone_ = false;
    };
    MemberView real = std::exchange(shown_, MemberView{solo_});
    const std::unique_ptr<MemberView, decltype(restore)> restorer(&real, restore);
    is_alone_ = true;
    body(*solo_);
  }

  void collective(std::string_view name, std::span<std::byte> overwritten,
                  FunctionRef<void()> body) override {
    join_background();
    if (is_within_transaction()) return body();
    if (failure_) std::rethrow_exception(failure_);
    if (stage_ == Stage::applicant || stage_ == Stage::gone) return body();
    if (stage_ == Stage::newcomer && !has_rejoined_) {
      throw InvalidArgument(text(name,
                                 " was called by a process that joins a running swarm, and the members wait "
                                 "for it in a step. Make that step first."));
    }
    const std::vector<MemberId> meant = shown_.members;
    const std::vector<std::byte> before(overwritten.begin(), overwritten.end());
    bool has_tried = false;
    try {
      if (stage_ == Stage::member)
        transact([&, this] {
          shown_.show_members(*transactions_, *node_);
          if (std::exchange(has_tried, true)) copy_into(before, overwritten);
          if (shown_.members == meant) body();
          return 0;
        });
    } catch (const LeftBehind&) {
      copy_into(before, overwritten);
    }
    if (stage_ != Stage::member) return collective_while_behind(name, body);
    if (shown_.members == meant) return;
    throw PeerFailure(
        text(name, " was broken off on all ranks, because a member has gone. Nothing has changed, and ",
             shown_.members.size(), " are left. Call it again."));
  }

  void commit() override { conclude(0); }

  GRADWIRE_COLD void recover() override {
    is_step_ = false;
    try {
      if (!transactions_->is_open()) throw;
      transactions_->recover();
    } catch (const LeftBehind&) {
      if (stage_ == Stage::member) stage_ = Stage::behind;
      throw;
    } catch (...) {
      fail();
    }
  }

  void leave() override {
    join_background();
    resign();
    shown_ = {solo_};
  }

  void resign() override {
    stage_ = Stage::gone;
    node_->use([this] { node_->protocol().leave(); });
  }

  void set_background(std::weak_ptr<std::function<void()>> join) override {
    join_background_ = std::move(join);
  }
  void before_launch() override {
    roll_call_.before_launch();
    is_awaited_ = false;
  }
  void before_join() override { is_awaited_ = true; }
  void enter_background() override { background_ = std::this_thread::get_id(); }
  void as_in_background(FunctionRef<void()> work) override {
    before_launch();
    before_join();
    enter_background();
    const auto come_back = [](SwarmMember* self) { self->background_ = std::thread::id(); };
    const std::unique_ptr<SwarmMember, decltype(come_back)> at_end(this, come_back);
    work();
  }
  void after_landing() override {
    if (stage_ != Stage::member) return;
    shown_.show(*transactions_, *node_);
    roll_call_.show();
  }

  void set_loop(std::function<bool()> leaves) override { leaves_ = std::move(leaves); }
  void set_progress(std::int64_t progress, bool leaves, bool is_busy) override {
    roll_call_.set_own(
        {self(), static_cast<std::int16_t>(leaves), static_cast<std::int16_t>(is_busy), progress});
  }
  [[nodiscard]] bool has_announced_leave() const override { return roll_call_.own(true).leaves != 0; }
  [[nodiscard]] const Attendance& attendance() const override { return roll_call_.shown(); }

  StepSum sum_over_members(std::int64_t step, std::span<double> figures) override {
    return sum_step_figures(*node_, shown_.members, step, figures, 2 * settings_.silence);
  }

 protected:
  enum class Stage : std::uint8_t {
    applicant,  ///< The run has begun without it, and it has no strategy yet.
    newcomer,   ///< It has the run's state, and has not come to its first step yet.
    member,
    behind,  ///< The others have gone on without it.
    gone
  };

  GRADWIRE_COLD SwarmMember(SwarmSettings settings, const WaitPolicy& wait_policy)
      : settings_(std::move(settings)),
        wait_policy_(wait_policy),
        solo_(Channel::of_world(std::make_shared<SoloLink>(), std::make_unique<Route>(), wait_policy)),
        alone_(solo_) {
    start_node(0);
  }

  GRADWIRE_COLD ~SwarmMember() override {
    // A child of fork has no thread to join, so its copy of the node is never destroyed.
    if (node_->engine()->in_forked_child()) reset_after_fork(node_);
  }

  /// Within `Node::use`: a newcomer whom this member sponsors and who can enter now, or 0.
  virtual MemberId ready_newcomer() = 0;

  [[nodiscard]] const SwarmSettings& settings() const { return settings_; }
  [[nodiscard]] const WaitPolicy& wait_policy() const { return wait_policy_; }
  [[nodiscard]] Node& node() const { return *node_; }
  [[nodiscard]] Transactions& transactions() { return *transactions_; }
  [[nodiscard]] const MemberView& shown() const { return shown_; }
  [[nodiscard]] RollCall& roll_call() { return roll_call_; }
  [[nodiscard]] Stage stage() const { return stage_; }
  [[nodiscard]] bool has_failed() const { return failure_ != nullptr; }
  [[nodiscard]] bool has_loop() const { return leaves_ != nullptr; }

  /// Makes this process an applicant, under a new id, to that `run`, or with 0 to any. If it cannot listen,
  /// it keeps the old node.
  GRADWIRE_COLD void start_node(std::uint64_t run) {
    if (node_) node_->use([this] { node_->switchboard().stop_listening(); });
    auto next = std::make_unique<Node>(settings_, wait_policy_);
    next->use([&] { next->switchboard().set_run(run); });
    has_rejoined_ = has_rejoined_ || stage_ == Stage::behind;
    stage_ = Stage::applicant;
    shown_ = {solo_};
    transactions_.reset();
    node_ = std::move(next);
    transactions_.emplace(*this, *node_, wait_policy_, [this] { heed_wish_to_leave(); });
  }

  void start_probation() { probation_ = steps_of_probation; }
  void become(Stage stage) { stage_ = stage; }
  void show_last_transaction() { shown_.show(*transactions_, *node_); }

  void join_background() {
    if (const auto join = is_background() ? nullptr : join_background_.lock()) (*join)();
  }

  void require_member() const {
    if (failure_) std::rethrow_exception(failure_);
    if (stage_ == Stage::gone) throw InvalidArgument("a step was made by a process that has left its swarm.");
    if (stage_ == Stage::behind) throw LeftBehind("the swarm has gone on without this member.");
  }

  void open() {
    transactions_->open([this] {
      return MemberNote{self(), settings_.min_ranks, ready_newcomer(), probation_ > 0 ? 1 : 0,
                        roll_call_.own(is_background())};
    });
  }

  /// Makes the transaction that is open a step, and returns that channel of its membership.
  std::shared_ptr<Channel> make_step(int channel) {
    is_step_ = true;
    return transactions_->channel(channel);
  }

  /// `body` returns whom it admits, if anyone.
  void transact(FunctionRef<MemberId()> body) {
    for (;;) {
      try {
        open();
        return conclude(body());
      } catch (...) {
        recover();
      }
    }
  }

  void noting_failure(FunctionRef<void()> work) {
    try {
      work();
    } catch (...) {
      fail();
    }
  }

  void heed_wish_to_leave() {
    if ((is_background() && !is_awaited_) || !leaves_ || !leaves_()) return;
    resign();
    stage_ = Stage::behind;  // Until the loop has heard of it.
    throw LeftBehind("this member has left the swarm.");
  }

 private:
  /// A difference in a newcomer's weights shows within so many steps.
  static constexpr int steps_of_probation = 200;

  [[nodiscard]] bool is_background() const { return background_ == std::this_thread::get_id(); }

  [[nodiscard]] bool is_within_transaction() const {
    if (is_step_)
      throw InvalidArgument(
          "in a Swarm, no other collective call can come between begin and the end of its step.");
    return is_alone_ || transactions_->is_open();
  }

  /// Until its next step, a member that was left behind is a world of one.
  GRADWIRE_COLD void collective_while_behind(std::string_view name, FunctionRef<void()> body) {
    if (leaves_) require_member();
    if (std::exchange(shown_, MemberView{solo_}).channel == solo_) return body();
    throw PeerFailure(text(name,
                           " was broken off, because the swarm has gone on without this member. Nothing has "
                           "changed, and it is alone until its next step. Call it again."));
  }

  void conclude(MemberId joiner) {
    transactions_->commit(joiner);
    const bool was_step = std::exchange(is_step_, false);
    if (was_step) {
      probation_ = std::max(0, probation_ - 1);
      roll_call_.take(*transactions_);
    }
    if (is_background()) return;
    shown_.show(*transactions_, *node_);
    if (was_step) roll_call_.show();
  }

  /// In a handler: the error is this member's own, and the others go on without it.
  GRADWIRE_COLD [[noreturn]] void fail() {
    if (!failure_) failure_ = std::current_exception();
    resign();
    if (!is_background()) shown_ = {solo_};
    throw;
  }

  SwarmSettings settings_;
  WaitPolicy wait_policy_;
  std::shared_ptr<Channel> solo_;
  AnyBackend alone_;
  std::unique_ptr<Node> node_;
  std::optional<Transactions> transactions_;
  std::atomic<Stage> stage_ = Stage::applicant;
  MemberView shown_;
  std::exception_ptr failure_;
  bool is_step_ = false;   ///< The transaction that is open is one.
  bool is_alone_ = false;  ///< Within a `jointly` that runs without the others.
  bool has_rejoined_ = false;
  int probation_ = 0;

  std::weak_ptr<std::function<void()>> join_background_;
  std::atomic<std::thread::id> background_{};
  std::atomic<bool> is_awaited_ = false;
  std::function<bool()> leaves_;
  RollCall roll_call_;
};

}  // namespace gradwire::detail
