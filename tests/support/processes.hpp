#pragma once

// For tests of what belongs to a whole process: its environment, its stderr, its children and its signals. No
// other thread may run while these begin or end.

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <thread>

#include "support/checks.hpp"

namespace test {

// NOLINTBEGIN(concurrency-mt-unsafe)
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};
// NOLINTEND(concurrency-mt-unsafe)

/// Gives up after 20 s.
inline void wait_until(gw::detail::FunctionRef<bool()> done) {
  for (int round = 0; round < 4000 && !done(); ++round)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

inline std::string stderr_of(gw::detail::FunctionRef<void()> action) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  {
    const std::shared_ptr<void> restore(nullptr, [saved = dup(STDERR_FILENO)](void* /*nothing*/) {
      dup2(saved, STDERR_FILENO);
      close(saved);
    });
    dup2(fileno(file.get()), STDERR_FILENO);
    action();
  }
  std::rewind(file.get());
  std::string printed;
  for (int c = std::fgetc(file.get()); c != EOF; c = std::fgetc(file.get())) printed += static_cast<char>(c);
  return printed;
}

/// Runs `body` in a child, which exits with 1 if it throws. The child lives for a minute at most.
inline pid_t start_process(gw::detail::FunctionRef<void()> body) {
  std::cout << std::flush;
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(60);
  try {
    body();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    _exit(1);
  }
  _exit(0);
}

inline bool succeeds(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

/// Runs `body` in a child, and continues it `pause` after each time that it stops itself. Returns how often
/// that was, or -1 if the child failed.
inline int stops_survived(std::chrono::milliseconds pause, gw::detail::FunctionRef<void()> body) {
  const pid_t child = start_process(body);
  int status = -1, stops = 0;
  for (; waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status); ++stops) {
    std::this_thread::sleep_for(pause);
    kill(child, SIGCONT);
  }
  return status == 0 ? stops : -1;
}

/// Stops this whole process while its other threads wait, and stays away for a moment after it is continued.
inline void stop_process() {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  static_cast<void>(std::raise(SIGSTOP));
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

}  // namespace test
