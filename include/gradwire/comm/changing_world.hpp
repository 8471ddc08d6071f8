// What the rest of gradwire knows of a `Swarm`.

#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gradwire/comm/member_id.hpp"
#include "gradwire/core/packet.hpp"
#include "gradwire/core/state.hpp"

namespace gradwire {

class AnyBackend;
class Swarm;

namespace detail {

class Agreement;
class Channel;
class Trainee;

/// Other backends are spared the compiling of all that only a swarm needs.
template <class B>
concept MayBeSwarm = std::same_as<B, Swarm> || std::same_as<B, AnyBackend>;

/// The run has gone on without this member, which can join it again.
class LeftBehind : public PeerFailure {
 public:
  using PeerFailure::PeerFailure;
};

/// Who took part in a step, or in an average.
struct Attendance {
  struct Entry {
    int member;
    std::int16_t leaves, is_busy;  ///< 1 or 0. For these and the next, see `ChangingWorld::set_progress`.
    std::int64_t progress;
  };

  std::uint64_t serial = 0;  ///< It differs from that of any earlier one.
  std::vector<Entry> entries;
};

/// What `ChangingWorld::sum_over_members` has found.
struct StepSum {
  int members = 1;  ///< Those whose figures it has.
  /// Whether this is the oldest member, apart from those that a majority has given up since the last
  /// transaction. One that reaches no majority is not, since the others may have gone on.
  bool is_oldest = true;
};

/// A world whose members come and go. All that they do together is one series of transactions, each of which
/// counts on all members or on none. One that a change of members has broken off is made again by the rest.
///
/// One thread at a time makes these calls. A thread that is in the background makes only transactions, and
/// leaves `channel` as it is.
class ChangingWorld {
 public:
  using Visit = std::function<void(StateVisitor)>;

  virtual ~ChangingWorld() = default;

  // The members as the program sees them. They change at the same point of the program on all.

  virtual Channel& channel() = 0;
  /// Their ids, by rank.
  [[nodiscard]] virtual std::span<const int> members() const = 0;
  /// The number of their membership, or 0 if this process is in none.
  [[nodiscard]] virtual std::uint32_t number() const = 0;
  [[nodiscard]] virtual int self() const = 0;
  /// Whether the run had begun without this process, which has not come to its first step yet.
  [[nodiscard]] virtual bool is_newcomer() const = 0;
  /// Whether it has ever been one.
  [[nodiscard]] virtual bool has_joined_late() const = 0;
  /// It is drawn when the run is founded.
  [[nodiscard]] virtual std::uint64_t run_id() const = 0;
  /// A world of this process alone.
  virtual AnyBackend& alone() = 0;

  /// Runs `body` as a transaction, so it must change nothing that a second run would not put right. Within
  /// another it just runs, and so it does on a process that is alone or a newcomer.
  virtual void jointly(FunctionRef<void(Channel&)> body) = 0;
  /// Runs a collective of the user's. If the members turn out to have changed, it throws on all, and
  /// `overwritten` is as it was.
  virtual void collective(std::string_view name, std::span<std::byte> overwritten,
                          FunctionRef<void()> body) = 0;

  // A step, for syncs and strategies.

  /// Reserves a channel in every membership, for as long as the result lives.
  virtual std::shared_ptr<int> reserve_channel() = 0;
  /// Makes `trainee` that of the run, for as long as the result lives. A newcomer gets its state here.
  virtual std::shared_ptr<void> enrol(Trainee& trainee) = 0;
  /// Opens a transaction, and returns the reserved `channel` in its membership. With a `trainee`, members
  /// first admit newcomers, and wait until they are enough.
  virtual std::shared_ptr<Channel> open_step(int channel, Trainee* trainee) = 0;
  /// Returns once the transaction counts on all members, and else throws.
  virtual void commit() = 0;
  /// In the handler of any error since `open_step`. It returns if the step is to be made again.
  virtual void recover() = 0;
  /// What `open_step` does first, for members that step alone.
  virtual void between_rounds(Trainee& trainee) = 0;
  /// In the handler of a `LeftBehind`. It throws that on if a loop is in charge, unless that is `the_loop`.
  virtual void rejoin(Trainee& trainee, bool the_loop = false) = 0;

  /// Whether a newcomer needs a `record` of each step that is applied.
  [[nodiscard]] virtual bool wants_records() const = 0;
  virtual void record(Packet step) = 0;
  /// Keeps something for the member that is to inherit it when this process leaves.
  virtual void bequeath(const std::string& name, FunctionRef<Packet()> estate) = 0;
  /// Leaves the run, once a step in the background has ended.
  virtual void leave() = 0;
  /// The same at once. Any thread may call it.
  virtual void resign() = 0;

  // A step in the background.

  /// While it lives, `join` is called before each transaction of another thread.
  virtual void set_background(std::weak_ptr<std::function<void()>> join) = 0;
  virtual void before_launch() = 0;
  /// The background thread calls this.
  virtual void enter_background() = 0;
  /// The program's thread does nothing but wait for that step from now on, so the step may ask the loop.
  virtual void before_join() = 0;
  /// Makes transactions on the program's thread that other members make in the background. The program sees
  /// what they find when those members do.
  virtual void as_in_background(FunctionRef<void()> work) = 0;
  /// The program now sees what that step has found.
  virtual void after_landing() = 0;

  // A loop.

  /// Members send this state to newcomers, whose own call fills it. They must agree on the `settings`. An
  /// empty `visit` ends that.
  virtual void carry(const std::string& name, const Agreement& settings, Visit visit) = 0;
  /// Puts a loop in charge, or with nothing ends that. If `leaves` says so while members wait for others,
  /// this one resigns, and throws `LeftBehind`.
  virtual void set_loop(std::function<bool()> leaves) = 0;
  /// What the attendance of the next step is to say of this member: how far it has come with that step,
  /// whether it then leaves, and whether a callback is busy. A step with a progress of -1 has none.
  virtual void set_progress(std::int64_t progress, bool leaves, bool is_busy) = 0;
  /// Whether the last step that was launched in the background says that this member leaves.
  [[nodiscard]] virtual bool has_announced_leave() const = 0;
  [[nodiscard]] virtual const Attendance& attendance() const = 0;
  /// Adds to `figures` those that the others give for the same `step`. It is no transaction, so it leaves out
  /// a member that is gone or seconds late.
  virtual StepSum sum_over_members(std::int64_t step, std::span<double> figures) = 0;
};

}  // namespace detail
}  // namespace gradwire
