#pragma once

#include <atomic>
#include <csignal>

namespace train {

/// SIGINT or SIGTERM, once either has come.
inline std::atomic<int> stop_signal = 0;

/// From now on those only set `stop_signal`. A second one does no more, since a launcher may pass on a Ctrl-C
/// that the terminal has sent too.
inline void catch_stop_signals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { stop_signal = signal; };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

}  // namespace train
