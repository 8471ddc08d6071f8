#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/random.hpp"

namespace gradwire::detail {

/// The cores that a thread may run on.
struct Cores {
  std::size_t count = 1;
  std::uint32_t id = 0;  ///< Ranks that may run on the same cores of one machine have the same.

  /// For a list such as "0-3,8", and a container's limit such as "200000 100000", which is two cores. Either
  /// may be empty.
  GRADWIRE_COLD static Cores of(const std::string& machine, const std::string& list,
                                const std::string& quota) {
    std::size_t count = 0;
    std::istringstream ranges(list);
    for (std::size_t first = 0; ranges >> first; ranges.ignore()) {
      std::size_t last = first;
      if (ranges.peek() == '-') ranges.ignore() >> last;
      count += last - first + 1;
    }
    if (count == 0) count = std::thread::hardware_concurrency();
    std::int64_t time = 0, period = 0;
    std::istringstream(quota) >> time >> period;
    if (time > 0 && period > 0) count = std::min(count, static_cast<std::size_t>(time / period));
    const std::string name = machine + list;
    return {std::max<std::size_t>(count, 1), static_cast<std::uint32_t>(hash_bytes(array_bytes(name)))};
  }

  /// The standard library can learn this only from the files of Linux. Elsewhere it counts all cores.
  GRADWIRE_COLD static Cores of_this_thread() {
    const auto line = [](const char* path, std::string_view label = "") {
      std::ifstream file(path);
      for (std::string found; std::getline(file, found);) {
        if (found.starts_with(label)) return found.substr(label.size());
      }
      return std::string();
    };
    // A system has only one of the two versions of control groups.
    const std::string quota = line("/sys/fs/cgroup/cpu.max") + line("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") +
                              " " + line("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
    return of(line("/proc/sys/kernel/random/boot_id"), line("/proc/thread-self/status", "Cpus_allowed_list:"),
              quota);
  }
};

}  // namespace gradwire::detail
