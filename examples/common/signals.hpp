#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <string_view>

namespace train {

/// SIGINT or SIGTERM, once either has come.
inline std::atomic<int> stop_signal = 0;

/// The first signal only sets `stop_signal`, and a later one ends the process. One that comes within moments
/// is taken for a copy of the first: a launcher may pass on a Ctrl-C that the terminal has sent too, and
/// `timeout` signals both its child and its group.
inline void on_stop_signal(int signal, siginfo_t* info, void* /*context*/) {
  using namespace std::chrono_literals;
  static constinit std::atomic<std::chrono::steady_clock::duration> first_time{};
  static constinit std::atomic<pid_t> first_sender = -1;
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  std::chrono::steady_clock::duration before{};
  if (first_time.compare_exchange_strong(before, now)) {
    first_sender = info->si_pid;
    stop_signal = signal;
  } else if (now - before > (info->si_pid == first_sender ? 50ms : 1000ms)) {
    constexpr std::string_view message = "gradwire: a second signal, so it exits without waiting to save.\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message.data(), message.size());
    _exit(128 + signal);
  }
}

inline void catch_stop_signals() {
  struct sigaction action {};
  action.sa_sigaction = on_stop_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

}  // namespace train
