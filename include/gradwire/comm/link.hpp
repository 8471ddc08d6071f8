#pragma once

// What a built-in backend implements. It moves bytes; algorithms, agreement and errors lie above it.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "gradwire/comm/transport.hpp"
#include "gradwire/core/buffer.hpp"
#include "gradwire/core/fork_detector.hpp"
#include "gradwire/core/function_ref.hpp"

namespace gradwire::detail {

/// The ranks from 0 to `size` - 1.
inline std::vector<int> all_ranks(std::size_t size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// A channel's separate streams of messages, so that one sent before a collective can be received after it.
enum class Lane : std::uint8_t { collective, direct, go_ahead };
inline constexpr int lane_count = 3;

/// Messages up to this length are copied as they are sent. Longer ones may be read from the sender's memory.
inline constexpr std::size_t short_message_bytes = 1024;

/// What all ranks of a channel share. Only over a network is it worth having several rounds under way.
enum class Reach : std::uint8_t { process, memory, network };

/// Names a transfer that has been started, and those before it.
using Ticket = std::uint64_t;

inline std::size_t longest_of(std::span<const Send> sends, std::span<const Receive> receives) {
  std::size_t bytes = 0;
  for (const Send& send : sends) bytes = std::max(bytes, send.bytes.size());
  for (const Receive& receive : receives) bytes = std::max(bytes, receive.bytes.size());
  return bytes;
}

/// One rank's end of one channel. Peers are ranks of the whole world.
class Wire : public Roll {
 public:
  /// As `Transport::transfer`.
  virtual void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                        Deadline& deadline) = 0;

  /// A transfer whose messages are needed only while `use` runs. A wire that can read a peer's memory points
  /// `receives` there, and copies nothing. `use` must not wait or throw.
  virtual void borrow(Lane lane, std::span<const Send> sends, std::span<Receive> receives, Deadline& deadline,
                      FunctionRef<void()> use) {
    transfer(lane, sends, receives, deadline);
    use();
  }

  /// Begins a transfer on the lane of the collectives. Its memory stays in use until `finish`. A wire that
  /// would gain nothing from work in between does all of it here.
  virtual Ticket start(std::span<const Send> sends, std::span<const Receive> receives, Deadline& deadline) {
    if (!sends.empty() || !receives.empty()) transfer(Lane::collective, sends, receives, deadline);
    return 0;
  }
  virtual void finish(Ticket /*ticket*/, Deadline& /*deadline*/) {}

  /// Whether a transfer travels from its `start` on, so that each rank may finish it when it likes.
  [[nodiscard]] virtual bool sends_early() const { return false; }
  /// Moves such transfers along without waiting, and returns whether any is still under way.
  virtual bool progress() { return false; }

  /// Waits until one of `peers` has sent something, and returns the first such.
  virtual int probe(Lane /*lane*/, std::span<const int> /*peers*/, Deadline& /*deadline*/) {
    throw Error(
        "recv_any needs Threads, Tcp or Mpi: this backend receives only from a rank that it is told.");
  }

  /// A hint that what arrives from now on will not be read while it could still be in the cache.
  virtual void bypass_cache(bool /*on*/) {}

  [[nodiscard]] virtual Reach reach() const { return Reach::network; }

  /// How much should be in flight at once, the same on all ranks. The default fills 1 Gbit/s at a round trip
  /// of 60 ms.
  [[nodiscard]] virtual std::size_t window_bytes() const { return 8 << 20; }

  /// A limit on what one round of a collective sends to one peer. Chunks decide the order of some sums, so it
  /// must not depend on anything that is measured.
  [[nodiscard]] virtual std::size_t longest_chunk() const { return SIZE_MAX; }

  /// Throws if another rank has reported that the channel failed. For waits that are not on this wire.
  virtual void heed_failure(const Deadline& /*deadline*/) {}

  /// The channel has failed. A `cause` that is not empty is news to the other ranks, and ends their waits.
  virtual void fail(const std::string& cause) = 0;
};

/// The thread that is using something, if any.
using ThreadInUse = std::atomic<std::thread::id>;

/// Marks something as used by this thread, which may do so again further in.
class ExclusiveUse {
 public:
  /// If another thread is using it, this throws an error that names `operation` and gives the `rule`.
  ExclusiveUse(ThreadInUse& user, std::string_view operation, std::string_view rule) {
    const std::thread::id own = std::this_thread::get_id();
    std::thread::id found;
    if (user.compare_exchange_strong(found, own, std::memory_order_acquire)) {
      taken_ = &user;
    } else if (found != own) {
      throw InvalidArgument(text(operation, " was called while another thread was in a call. ", rule));
    }
  }
  ExclusiveUse(const ExclusiveUse&) = delete;
  ExclusiveUse& operator=(const ExclusiveUse&) = delete;
  ~ExclusiveUse() {
    if (taken_ != nullptr) taken_->store({}, std::memory_order_release);
  }

 private:
  ThreadInUse* taken_ = nullptr;
};

class ChangingWorld;

/// One rank's connection to its world.
class Link : public WaitExchange {
 public:
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// A number that ranks share just if they are on one host.
  [[nodiscard]] virtual int host_of(int rank) const = 0;

  /// Opens channel `id` among `members`, who all call this.
  virtual std::unique_ptr<Wire> open(int id, std::span<const int> members, Deadline& deadline) = 0;

  /// Host memory that this link sends from at the least cost.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) {
    return allocate_lines(bytes);
  }

  /// Whether different threads may drive different channels. The second call throws if not.
  [[nodiscard]] virtual bool takes_threads() const { return true; }
  virtual void require_threads(std::string_view /*for_what*/) const {}
  /// Throws unless a thread may drive one channel between a `begin` and its step.
  virtual void require_overlap() const { require_threads("begin"); }

  /// Not null if its ranks are one membership of a swarm.
  [[nodiscard]] virtual ChangingWorld* changing_world() const { return nullptr; }

  /// Not null if the library below takes one thread at a time, whatever its channel.
  [[nodiscard]] virtual ThreadInUse* sole_user() { return nullptr; }

  /// For destructors, which must leave the job alone in a child of `fork`. It is too slow for a step.
  [[nodiscard]] bool in_forked_child() const { return maker_.in_forked_child(); }

  /// The lowest channel id that this rank has not used. Channel 0 is the world's own.
  std::atomic<int> next_channel = 1;
  /// Two threads that opened channels at once would give them the same id.
  ThreadInUse opener{};

 private:
  ForkDetector maker_;
};

}  // namespace gradwire::detail
