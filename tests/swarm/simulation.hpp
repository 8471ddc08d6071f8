#pragma once

// Runs the membership protocol among simulated processes. A seed decides every message's fate, every death
// and every wrong suspicion.

#include <gradwire/core/random.hpp>
#include <gradwire/swarm/membership.hpp>
#include <list>
#include <stdexcept>
#include <string>

namespace simulation {

using gradwire::detail::is_in;
using gradwire::detail::MemberId;
using gradwire::detail::Membership;
using gradwire::detail::MembershipMessage;
using gradwire::detail::MembershipProtocol;
using Phase = MembershipProtocol::Phase;

/// What happened in some schedules, which shows that they try what they are meant to.
struct Coverage {
  std::int64_t commits = 0, commits_by_change = 0, undone = 0, joins = 0, leaves = 0, expulsions = 0;
  std::int64_t ends_with_quorum = 0, ends_without = 0;
};

/// `run` throws if agreement is broken, or if a quorum makes no progress once the faults have ended.
class Schedule {
 public:
  Schedule(std::uint64_t seed, Coverage& coverage) : state_(seed), coverage_(&coverage) {}

  void run() {
    start_process().protocol.found();
    const std::size_t members = 2 + draw(7);
    while (latest_.members.size() < members) {
      start_process();
      require(calmly_until([this] { return latest_.members.size() == processes_.size(); }), "a join hangs");
    }
    const std::size_t calm = 4U << draw(5);
    for (std::size_t events = 100 + draw(900); events > 0 && !processes_.empty(); --events)
      draw(calm) == 0 ? inject_fault() : act();

    const std::uint64_t goal = results_.size() + 3;
    const bool goes_on = calmly_until([&, this] { return results_.size() >= goal || !has_quorum(); });
    require(goes_on, "a quorum hangs");
    ++(results_.size() >= goal ? coverage_->ends_with_quorum : coverage_->ends_without);
  }

 private:
  struct Process {
    MemberId id;
    MembershipProtocol protocol;
    int side = 0;
    bool leaving = false;
    std::uint64_t applied = 0;
    std::optional<std::uint32_t> voted_in{};  ///< The membership of a transaction that is undecided.
  };

  struct Letter {
    MemberId from, to;
    MembershipMessage message;
  };

  static void require(bool holds, const char* fault) {
    if (!holds) throw std::runtime_error(fault);
  }

  std::size_t draw(std::size_t bound) {
    return gradwire::detail::mix64(state_ += 0x9e3779b97f4a7c15U) % bound;
  }
  Process& any_process() { return *std::next(processes_.begin(), static_cast<int>(draw(processes_.size()))); }

  Process* find(MemberId id) {
    const auto found = std::ranges::find(processes_, id, &Process::id);
    return found == processes_.end() ? nullptr : &*found;
  }

  /// Ids do not rise with age.
  Process& start_process() {
    const MemberId id = static_cast<int>(draw(1000)) * 1000 + ++started_;
    const auto send = [this, id](MemberId to, const MembershipMessage& message) {
      mail_.push_back({id, to, message});
    };
    return processes_.emplace_back(Process{id, {id, 2, send}});
  }

  void detect_failures(Process& process, bool rightly) {
    std::vector<MemberId> reachable;
    for (const Process& other : processes_) {
      if (other.side == process.side && (rightly || draw(2) == 0)) reachable.push_back(other.id);
    }
    process.protocol.set_reachable(reachable);
    observe(process);
  }

  void deliver(std::size_t index) {
    std::swap(mail_[index], mail_.back());
    const Letter letter = std::move(mail_.back());
    mail_.pop_back();
    Process *to = find(letter.to), *from = find(letter.from);
    if (to == nullptr || (from != nullptr && from->side != to->side)) return;
    to->protocol.receive(letter.from, letter.message);
    observe(*to);
  }

  /// All members name the same joiner in one membership's transaction, which gives it their state.
  void vote(Process& process) {
    MembershipProtocol& protocol = process.protocol;
    if (!protocol.may_vote() || process.voted_in || process.leaving) return;
    const auto [entry, is_new] = joiners_.try_emplace({protocol.membership().number, process.applied + 1}, 0);
    for (Process& other : processes_) {
      if (!is_new || other.protocol.phase() != Phase::outside || ever_members_.contains(other.id)) continue;
      entry->second = other.id;
      boundaries_[other.id].insert(process.applied + 1);
      break;
    }
    process.voted_in = protocol.membership().number;
    protocol.set_present(true);
    protocol.vote(entry->second);
    observe(process);
  }

  void observe(Process& process) {
    MembershipProtocol& protocol = process.protocol;
    const Membership& membership = protocol.membership();
    if (protocol.phase() == Phase::outside) return;
    const auto [known, is_new] = memberships_.try_emplace(membership.number, membership);
    require(known->second == membership, "two memberships have one number");
    if (is_new && membership.number > latest_.number) latest_ = membership;
    if (is_new) ever_members_.insert(membership.members.begin(), membership.members.end());
    if (protocol.phase() != Phase::member) return;

    if (const auto entry = boundaries_.extract(process.id)) {
      require(entry.mapped().contains(protocol.committed()), "a newcomer enters without the run's state");
      process.applied = protocol.committed();
      ++coverage_->joins;
    }
    const bool changed = process.voted_in && *process.voted_in != membership.number;
    if (process.voted_in && protocol.committed() > process.applied) {
      const auto [result, is_first] = results_.try_emplace(++process.applied, *process.voted_in);
      require(result->second == *process.voted_in, "a transaction has two results");
      ++(changed ? coverage_->commits_by_change : coverage_->commits);
      process.voted_in.reset();
      protocol.set_present(false);
    } else if (changed) {
      ++coverage_->undone;
      process.voted_in.reset();
    }
    require(process.applied == protocol.committed(), "a member counts a transaction that it has not applied");
  }

  void end_processes() {
    std::erase_if(processes_, [this](const Process& process) {
      const Phase phase = process.protocol.phase();
      const bool has_left = phase == Phase::left && process.protocol.is_free();
      coverage_->leaves += has_left ? 1 : 0;
      coverage_->expulsions += phase == Phase::expelled ? 1 : 0;
      return has_left || phase == Phase::expelled;
    });
  }

  void act() {
    Process& process = any_process();
    const std::size_t action = draw(20);
    if (action < 15 && !mail_.empty()) return deliver(draw(mail_.size()));
    if (action < 18) return vote(process);
    if (action == 18) return detect_failures(process, true);
    process.protocol.tick();
    observe(process);
    end_processes();
  }

  void inject_fault() {
    Process& process = any_process();
    switch (draw(12)) {
      case 0:
        return void(processes_.remove_if([id = process.id](const Process& each) { return each.id == id; }));
      case 1: return void(start_process());
      case 2:
        for (Process& each : processes_) each.side = static_cast<int>(draw(2));
        return;
      case 3:
        for (Process& each : processes_) each.side = 0;
        return;
      case 4:
      case 5: return detect_failures(process, false);
      case 6: process.protocol.disturb(draw(2) == 0); break;
      case 7:
        process.leaving = process.protocol.phase() == Phase::member;
        if (process.leaving) process.protocol.leave();
        break;
      case 8:
        if (!mail_.empty()) mail_.push_back(mail_[draw(mail_.size())]);
        break;
      default: std::erase_if(mail_, [this](const Letter& /*letter*/) { return draw(4) == 0; });
    }
    observe(process);
  }

  /// Whether a quorum of the latest membership that a living member knows is alive, and some of it stay.
  bool has_quorum() {
    const Membership* latest = nullptr;
    for (const Process& process : processes_) {
      const Membership& own = process.protocol.membership();
      if (process.protocol.phase() == Phase::member && (latest == nullptr || own.number > latest->number))
        latest = &own;
    }
    const auto is_alive = [this](MemberId id) { return find(id) != nullptr; };
    const auto stays = [this](MemberId id) { return find(id) != nullptr && !find(id)->leaving; };
    return latest != nullptr && latest->is_quorum(is_alive) && std::ranges::any_of(latest->members, stays);
  }

  /// Without faults, and with all messages delivered between two ticks.
  bool calmly_until(gradwire::detail::FunctionRef<bool()> done) {
    for (Process& process : processes_) process.side = 0;
    for (int round = 0; round < 100 && !done(); ++round) {
      for (Process& process : processes_) detect_failures(process, true);
      for (Process& process : processes_) vote(process);
      for (int count = 0; !mail_.empty(); ++count) {
        require(count < 100'000, "messages never end");
        deliver(draw(mail_.size()));
      }
      for (Process& process : processes_) {
        if (process.protocol.may_vote() && !process.voted_in) continue;
        process.protocol.tick();
        observe(process);
      }
      end_processes();
    }
    return done();
  }

  std::uint64_t state_;
  Coverage* coverage_;
  int started_ = 0;
  std::list<Process> processes_;
  std::vector<Letter> mail_;
  Membership latest_;
  std::map<std::uint32_t, Membership> memberships_;
  std::map<std::uint64_t, std::uint32_t> results_;  ///< The membership in which each transaction was made.
  std::map<std::pair<std::uint32_t, std::uint64_t>, MemberId> joiners_;
  std::map<MemberId, std::set<std::uint64_t>> boundaries_;  ///< At which a newcomer was given the state.
  std::set<MemberId> ever_members_;
};

}  // namespace simulation
