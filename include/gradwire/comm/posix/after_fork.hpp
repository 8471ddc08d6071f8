#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "gradwire/core/error.hpp"

namespace gradwire::detail {

/// While it lives, its action runs in every child of `fork`, before `fork` returns there. The action must not
/// throw, or make or destroy another `AfterFork`.
class AfterFork {
 public:
  GRADWIRE_COLD explicit AfterFork(std::function<void()> action) {
    const std::scoped_lock lock(registry_->mutex);
    entry_ = registry_->actions.insert(registry_->actions.end(), std::move(action));
  }

  AfterFork(const AfterFork&) = delete;
  AfterFork& operator=(const AfterFork&) = delete;

  GRADWIRE_COLD ~AfterFork() {
    const std::scoped_lock lock(registry_->mutex);
    registry_->actions.erase(entry_);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::list<std::function<void()>> actions;
  };

  /// There is one for the whole process, because `pthread_atfork` passes no argument and cannot be undone. It
  /// is never destroyed, since a backend may be a global of the user's.
  static Registry& registry() {
    static Registry* const only = [] {
      auto made = std::make_unique<Registry>();
      if (pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, run_actions) !=
          0)
        throw Error("cannot prepare for fork: there is no memory left.");
      return made.release();
    }();
    return *only;
  }

  static void run_actions() {
    for (const std::function<void()>& action : registry().actions) action();
    registry().mutex.unlock();
  }

  Registry* registry_ = &registry();
  std::list<std::function<void()>>::iterator entry_;
};

/// A connection ends only when its last descriptor is closed, so a child that kept one would hide its
/// parent's death. The child gets an unconnected socket under the same number, which its owner can still
/// close.
GRADWIRE_COLD inline std::unique_ptr<AfterFork> disconnect_after_fork(int descriptor) {
  return std::make_unique<AfterFork>([descriptor] {
    ::close(descriptor);
    const int unconnected = ::socket(AF_UNIX, SOCK_STREAM, 0);
    if (unconnected != descriptor) {
      ::dup2(unconnected, descriptor);
      ::close(unconnected);
    }
    ::fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  });
}

}  // namespace gradwire::detail
