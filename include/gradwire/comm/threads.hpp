#pragma once

#include <concepts>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/launcher.hpp"
#include "gradwire/comm/transport/shm/thread_link.hpp"

namespace gradwire {

/// Ranks that are threads of this process and read each other's memory. `run_threads` makes them.
class Threads : public AnyBackend {
 public:
  using AnyBackend::AnyBackend;
};

namespace detail {

/// The error that started a failure. A `PeerFailure` only echoes one, however early it comes.
class FirstError {
 public:
  GRADWIRE_COLD void offer(std::exception_ptr error, bool echo) {
    const std::scoped_lock lock(mutex_);
    if (error_ && (echo || !echo_)) return;
    error_ = std::move(error);
    echo_ = echo;
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::exception_ptr error_;
  bool echo_ = false;
};

GRADWIRE_COLD inline void run_rank(Threads& world, FunctionRef<void(Threads&)> body, Notice& ending,
                                   FirstError& first) {
  // The cause is read before the offer. ThreadSanitizer cannot see that the error still lives after it.
  const auto fail = [&](const std::string& cause, bool echo) {
    first.offer(std::current_exception(), echo);
    ending.post(cause);
  };
  try {
    body(world);
    ending.post(text("rank ", world.rank(), " has already returned. Make the same calls on every rank."));
  } catch (const PeerFailure&) {
    fail(cause_of(std::current_exception()), true);
  } catch (...) {
    fail(text("rank ", world.rank(), " threw: ", cause_of(std::current_exception())), false);
  }
}

/// Each process of a launcher may be meant to run a job of its own, as in a sweep, so this is no error.
GRADWIRE_COLD inline void warn_if_launched(const WaitPolicy& wait_policy) {
  const std::string_view alone =
      " The ranks of run_threads are in this process alone, and do not join other processes.";
  try {
    const std::optional<Launcher> launcher = find_launcher();
    if (launcher && launcher->size > 1) {
      wait_policy.warn(launcher->rank,
                       text(launcher->name, " started ", launcher->size, " processes.", alone));
    }
  } catch (const InvalidArgument&) {
    wait_policy.warn(0, text(cause_of(std::current_exception()), alone));
  }
}

GRADWIRE_COLD inline void run_ranks(int ranks, FunctionRef<void(Threads&)> body,
                                    const BackendOptions& options) {
  const WaitPolicy wait_policy(options);
  warn_if_launched(wait_policy);
  const auto hub = std::make_shared<Hub>(ranks);
  struct Rank {
    std::optional<Threads> world;
    std::thread thread;
  };
  std::vector<Rank> all(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    all[static_cast<std::size_t>(rank)].world.emplace(
        Channel::of_world(std::make_shared<ThreadLink>(hub, rank), std::make_unique<Route>(), wait_policy));
  }

  FirstError first;
  for (Rank& each : all) {
    Threads& world = *each.world;
    Notice& ending = hub->ending(world.rank());
    try {
      each.thread = std::thread([&world, body, &ending, &first] { run_rank(world, body, ending, first); });
    } catch (const std::exception& refusal) {
      const std::string cause =
          text("the thread of rank ", world.rank(), " could not start: ", refusal.what());
      first.offer(std::make_exception_ptr(Error(cause)), false);
      ending.post(cause);
    }
  }
  for (Rank& each : all) {
    if (each.thread.joinable()) each.thread.join();
  }
  first.rethrow();
}

}  // namespace detail

/// Calls `body` on `ranks` threads at once, waits for them all, and rethrows the first error. When a rank
/// throws or returns, ranks that wait for it get an error at once.
template <std::invocable<Threads&> Body>
void run_threads(Count ranks, Body&& body, const BackendOptions& options = {}) {
  constexpr std::int64_t most = 512;  // Each pair of ranks has mailboxes of its own.
  if (ranks < 1 || ranks > most) {
    throw InvalidArgument(
        detail::text("run_threads got ", std::int64_t{ranks}, " ranks. It takes 1 to ", most, "."));
  }
  detail::run_ranks(
      static_cast<int>(ranks), [&](Threads& world) { body(world); }, options);
}

}  // namespace gradwire
