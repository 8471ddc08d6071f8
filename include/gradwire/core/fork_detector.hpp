#pragma once

// A child of `fork`, such as a loader's worker, has copies of its parent's objects and none of its threads.
// If it exits or returns from main, their destructors must leave the job alone.

#include <fstream>
#include <memory>
#include <string>

#include "gradwire/core/inline.hpp"

namespace gradwire::detail {

/// Knows the process in which it was made. The standard library can learn that only from /proc, so it costs a
/// few microseconds to ask, and the answer is no where there is no /proc.
class ForkDetector {
 public:
  GRADWIRE_COLD [[nodiscard]] bool in_forked_child() const {
    const std::string now = process_id();
    return !now.empty() && !maker_.empty() && now != maker_;
  }

 private:
  GRADWIRE_COLD static std::string process_id() {
    std::string id;
    std::ifstream("/proc/self/stat") >> id;
    return id;
  }

  std::string maker_ = process_id();
};

/// Puts new objects in the place of a forked child's copies, without destroying those. It is for a thread,
/// which the child cannot join, and for a mutex or a condition variable that such a thread may be using.
template <class... T>
void reset_after_fork(T&... copies) {
  (std::construct_at(&copies), ...);
}

}  // namespace gradwire::detail
