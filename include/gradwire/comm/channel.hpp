#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire/comm/accelerator.hpp"
#include "gradwire/comm/call.hpp"
#include "gradwire/comm/collectives.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"

namespace gradwire::detail {

/// A few bytes that a rank tells all others as they meet.
inline constexpr std::size_t note_bytes = 32;
template <class T>
concept Note = std::is_trivially_copyable_v<T> && sizeof(T) <= note_bytes;

/// An ordered series of operations among some ranks, apart from all other channels. One thread at a time
/// drives it, and it keeps its first error.
class Channel {
 public:
  GRADWIRE_COLD Channel(std::shared_ptr<Link> link, int id, const std::vector<int>& members,
                        std::unique_ptr<Route> route, WaitPolicy wait_policy)
      : link_(std::move(link)),
        wait_policy_(std::move(wait_policy)),
        deadline_(wait_policy_, link_->rank(), "the opening of a channel"),
        early_envelopes_(members.size()),
        host_({members, link_->rank(), link_->open(id, members, deadline_), host_memory_, deadline_},
              std::move(route)),
        monitor_(*link_, link_->rank(), id, host_.group().members()),
        envelopes_(members.size()) {}

  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  GRADWIRE_COLD ~Channel() = default;

  /// Channel 0, of all ranks.
  GRADWIRE_COLD static std::unique_ptr<Channel> of_world(const std::shared_ptr<Link>& link,
                                                         std::unique_ptr<Route> route,
                                                         WaitPolicy wait_policy) {
    return std::make_unique<Channel>(link, 0, all_ranks(static_cast<std::size_t>(link->size())),
                                     std::move(route), std::move(wait_policy));
  }

  /// From now on it also moves data in that accelerator's memory. Null leaves it to the host's.
  GRADWIRE_COLD void attach(std::unique_ptr<Accelerator> accelerator) {
    device_.reset();
    accelerator_ = std::move(accelerator);
    if (!accelerator_) return;
    Group ranks(group().members(), link_->rank(), accelerator_->wire_beside(host_), *accelerator_, deadline_);
    device_ = std::make_unique<Collectives>(std::move(ranks), accelerator_->route_beside(host_));
  }

  [[nodiscard]] int rank() const { return group().rank(); }
  [[nodiscard]] int size() const { return group().size(); }
  [[nodiscard]] const Group& group() const { return host_.group(); }
  [[nodiscard]] Link& link() const { return *link_; }
  [[nodiscard]] const WaitPolicy& wait_policy() const { return wait_policy_; }
  [[nodiscard]] Accelerator* accelerator() const { return accelerator_.get(); }
  [[nodiscard]] std::uint64_t bytes_sent() const {
    return group().bytes_sent() + (device_ ? device_->group().bytes_sent() : 0);
  }
  [[nodiscard]] std::uint64_t messages_sent() const {
    return group().messages_sent() + (device_ ? device_->group().messages_sent() : 0);
  }

  /// For data in host memory.
  Collectives& host() { return host_; }
  /// For data in the accelerator's memory, or in the host's where there is no accelerator.
  Collectives& device() { return device_ ? *device_ : host_; }

  [[nodiscard]] bool on_gpu(std::span<const std::byte> data) const {
    return accelerator_ && !data.empty() && accelerator_->holds(data);
  }

  /// Runs one operation. All that follows is called from inside this. If `body` throws, the other ranks are
  /// told, and every later operation throws the same error.
  void run(std::string_view operation, FunctionRef<void()> body) {
    const ExclusiveUse use = claim(operation);
    if (error_) std::rethrow_exception(error_);
    deadline_ =
        Deadline(wait_policy_, link_->rank(), operation, &cancelled_, &host_.group().wire(), &monitor_);
    try {
      heed_accelerator();
      body();
      heed_accelerator();
      monitor_.end();
    } catch (...) {
      fail(std::current_exception());
    }
  }

  /// Waits for this rank's GPU, and ends early if another rank reports a failure. That rank's abort may also
  /// be what ends the wait, with garbage, so it listens once more afterwards.
  void wait_while(FunctionRef<bool()> busy) {
    deadline_.renew();
    for (bool waits = busy(); waits;) {
      deadline_.wait_for(Deadline::gpu);
      waits = busy();
      heed_accelerator();
      host_.group().wire().heed_failure(deadline_);
    }
  }

  /// One other thread may call this. The operation under way fails at its next wait.
  void cancel(std::string_view reason = "") {
    if (cancelled_.set) return;
    cancelled_.reason = reason;
    cancelled_.set = true;
  }
  /// For a thread whose waits another one watches, and cancels.
  void lift_deadline() { wait_policy_.endless = true; }
  void heed_cancellation() const { deadline_.heed_cancellation(); }

  [[nodiscard]] bool spans_hosts() const {
    const auto far = [&](int member) { return link_->host_of(member) != link_->host_of(link_->rank()); };
    return any_of(group().members(), far);
  }

  void require_fixed_ranks(std::string_view operation) const {
    if (link_->changing_world() == nullptr) return;
    throw InvalidArgument(
        text(operation, " needs ranks that stay, and those of a Swarm come and go. Use Tcp."));
  }

  /// For what this rank alone knows.
  void warn(std::string_view message) const { wait_policy_.warn(link_->rank(), message); }
  /// For what all ranks of the channel say alike. Only its rank 0 prints it, but every rank's `log` gets it.
  void warn_once(std::string_view message) const { wait_policy_.warn(link_->rank(), message, rank() == 0); }

  /// Throws an error that every rank is throwing too.
  GRADWIRE_COLD [[noreturn]] void disagree(std::string_view message) {
    known_to_all_ = true;
    throw Mismatch(message);
  }

  /// Waits for all ranks and checks that they make the same call. Each hears from each directly, so a rank
  /// that is late is known by name.
  template <Note N = std::byte>
  void meet(const Call& call, const N& note = {}) {
    host_.group().finish(send_envelope(envelopes_, call, object_bytes(note)));
    require_same_call();
  }

  /// The two halves of a `meet`. Between them the notes travel over a network, while ranks compute or run
  /// other operations. One that is not finished is forgotten at the next start.
  template <Note N>
  void start_meeting(const Call& call, const N& note) {
    host_.group().finish(early_ticket_);
    early_ticket_ = send_envelope(early_envelopes_, call, object_bytes(note));
  }
  void finish_meeting() {
    host_.group().finish(early_ticket_);
    envelopes_ = early_envelopes_;
    require_same_call();
  }

  /// What `rank` brought to the last meeting.
  template <Note N>
  [[nodiscard]] N note_of(int rank) {
    N note;
    std::memcpy(static_cast<void*>(&note), envelope(rank).note.data(), sizeof note);
    return note;
  }

  /// A new channel of the ranks that give the same `color`, ordered by `key` and then by rank. It takes
  /// this channel's kind of accelerator, and of route unless it is given one. It is an operation of its own.
  GRADWIRE_COLD std::unique_ptr<Channel> open(std::string_view purpose, int color, int key,
                                              std::unique_ptr<Route> route = nullptr) {
    struct Wish {
      int id, color, key;
    };
    require_fixed_ranks(purpose);
    const ExclusiveUse use(link_->opener, purpose, "Make syncs, rings and splits on one thread at a time.");
    std::unique_ptr<Channel> opened;
    run(purpose, [&, this] {
      meet(Call(purpose), Wish{link_->next_channel, color, key});
      int id = 0;
      std::vector<int> members;
      for (int rank = 0; rank < size(); ++rank) {
        id = std::max(id, note_of<Wish>(rank).id);
        if (note_of<Wish>(rank).color != color) continue;
        const auto later = [&, this](int member) {
          return note_of<Wish>(member).key > note_of<Wish>(rank).key;
        };
        members.insert(std::find_if(members.begin(), members.end(), later), rank);
      }
      for (int& member : members) member = group().world_rank(member);
      opened = open_among(members, id, std::move(route));
      meet(Call(purpose));  // Nobody sends on the new channel, or closes it, before all have opened it.
    });
    return opened;
  }

  /// An `open` for channels that carry whole models. Under NCCL each gets a communicator of its own.
  GRADWIRE_COLD std::unique_ptr<Channel> open_for_data(std::string_view purpose, int color, int key) {
    std::unique_ptr<Channel> opened = open(purpose, color, key);
    if (accelerator_) run(purpose, [&, this] { opened->attach(accelerator_->another_among(*opened)); });
    return opened;
  }

  /// An `open` among `members` alone, which are ranks of the whole world. They have agreed on an `id` that
  /// none has used, and meet in some other way before they use the channel.
  GRADWIRE_COLD std::unique_ptr<Channel> open_among(const std::vector<int>& members, int id,
                                                    std::unique_ptr<Route> route = nullptr) {
    link_->next_channel = id + 1;
    auto opened = std::make_unique<Channel>(link_, id, members,
                                            route ? std::move(route) : host_.route().another(), wait_policy_);
    if (accelerator_) opened->attach(accelerator_->another());
    return opened;
  }

 private:
  struct Envelope {
    Call call;
    std::array<std::byte, note_bytes> note{};
  };

  Envelope& envelope(int rank) { return envelopes_[static_cast<std::size_t>(rank)]; }

  ExclusiveUse claim(std::string_view operation) {
    if (sole_user_ == nullptr)
      return {user_, operation, "Use each world and each sync from one thread at a time."};
    return {*sole_user_, operation,
            "For that, start MPI with MPI_THREAD_MULTIPLE, or let gradwire::Mpi start it with its defaults."};
  }

  [[nodiscard]] std::exception_ptr accelerator_failure() const {
    return accelerator_ ? accelerator_->failure() : nullptr;
  }

  void heed_accelerator() const {
    if (const std::exception_ptr failure = accelerator_failure()) std::rethrow_exception(failure);
  }

  /// An exchange that was aborted leaves garbage, so the accelerator's failure is the cause of any other.
  GRADWIRE_COLD [[noreturn]] void fail(const std::exception_ptr& thrown) {
    error_ = accelerator_failure();
    if (!error_) error_ = thrown;
    if (accelerator_) accelerator_->discard();
    const std::string cause =
        known_to_all_ ? "" : text("rank ", link_->rank(), " failed: ", cause_of(error_));
    host_.group().wire().fail(cause);
    if (device_) device_->group().wire().fail(cause);
    monitor_.end();
    std::rethrow_exception(error_);
  }

  /// Once the ticket is finished, `all` has every rank's envelope.
  Ticket send_envelope(std::span<Envelope> all, const Call& call, std::span<const std::byte> note) {
    Envelope& own = all[static_cast<std::size_t>(rank())] = {call, {}};
    std::memcpy(own.note.data(), note.data(), note.size());
    const auto bytes_of = [&](int rank) {
      return std::as_writable_bytes(all.subspan(static_cast<std::size_t>(rank), 1));
    };
    return host_.start_all_to_all([&](int /*to*/) { return bytes_of(rank()); }, bytes_of);
  }

  void require_same_call() {
    for (int other = 1; other < size(); ++other) {
      if (envelope(other).call == envelope(0).call) continue;
      disagree(text("ranks disagree on the operation: rank ", group().world_rank(0), " called ",
                    envelope(0).call.describe(), ", rank ", group().world_rank(other), " called ",
                    envelope(other).call.describe(),
                    ".\nMake the same calls in the same order on every rank."));
    }
  }

  std::shared_ptr<Link> link_;
  WaitPolicy wait_policy_;
  Deadline deadline_;
  std::vector<Envelope> early_envelopes_;  ///< Of `start_meeting`. They outlive the wire that writes them.
  Ticket early_ticket_ = 0;
  HostMemory host_memory_;
  Collectives host_;
  WaitMonitor monitor_;
  std::unique_ptr<Accelerator> accelerator_;
  std::unique_ptr<Collectives> device_;
  std::vector<Envelope> envelopes_;
  std::exception_ptr error_;
  bool known_to_all_ = false;
  Cancellation cancelled_;
  ThreadInUse user_{};
  ThreadInUse* sole_user_ = link_->sole_user();
};

}  // namespace gradwire::detail
