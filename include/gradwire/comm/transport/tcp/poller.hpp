#pragma once

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <span>
#include <system_error>
#include <vector>

#include "gradwire/comm/options.hpp"

namespace gradwire::detail {

/// Knows which sockets are worth a system call. `collect` raises a socket's flags, and the socket lowers one
/// when a call would have blocked. One thread at a time does that.
class Poller {
 public:
  struct Readiness {
    bool readable = false, writable = false;
    bool broken = false;  ///< A write has failed for good.
  };

  GRADWIRE_COLD Poller() : Poller(epoll_create1(EPOLL_CLOEXEC), eventfd(0, EFD_CLOEXEC)) {
    require(descriptor_ >= 0 && alarm_ >= 0);
  }
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller() {
    ::close(descriptor_);
    ::close(alarm_);
  }

  /// Until the socket is closed.
  GRADWIRE_COLD void watch(int socket) {
    flags_.resize(std::max(flags_.size(), static_cast<std::size_t>(socket) + 1));
    (*this)[socket] = {};
    epoll_event wish{EPOLLIN | EPOLLOUT | EPOLLET, {.fd = socket}};
    require(epoll_ctl(descriptor_, EPOLL_CTL_ADD, socket, &wish) == 0);
  }

  Readiness& operator[](int socket) { return flags_[static_cast<std::size_t>(socket)]; }

  /// Returns whether there was news, without waiting. An error raises both flags, so that the next call meets
  /// it.
  bool collect() {
    bool any = false;
    for (int count = most_events; count == most_events;) {
      count = epoll_wait(descriptor_, events_.data(), most_events, 0);
      for (const epoll_event& event :
           std::span(events_).first(static_cast<std::size_t>(std::max(count, 0)))) {
        any = true;
        Readiness& socket = (*this)[event.data.fd];
        socket.readable |= (event.events & (EPOLLIN | EPOLLERR | EPOLLHUP)) != 0;
        socket.writable |= (event.events & (EPOLLOUT | EPOLLERR | EPOLLHUP)) != 0;
      }
    }
    return any;
  }

  // Any thread may call these at any time.

  /// Ends early if there is something to collect.
  void sleep(std::chrono::milliseconds longest) const { poll_first(2, longest); }
  void sleep_ignoring_sockets(std::chrono::milliseconds longest) const { poll_first(1, longest); }
  /// Ends every sleep, now and later.
  void wake() const { eventfd_write(alarm_, 1); }

 private:
  static constexpr int most_events = 64;

  Poller(int descriptor, int alarm) : descriptor_(descriptor), alarm_(alarm) {}

  void poll_first(nfds_t count, std::chrono::milliseconds longest) const {
    std::array<pollfd, 2> wishes{{{alarm_, POLLIN, 0}, {descriptor_, POLLIN, 0}}};
    ::poll(wishes.data(), count, static_cast<int>(longest.count()));
  }

  static void require(bool succeeded) {
    if (!succeeded) throw Error(text("cannot watch sockets: ", std::generic_category().message(errno), "."));
  }

  int descriptor_, alarm_;
  std::vector<Readiness> flags_;  ///< By descriptor.
  std::array<epoll_event, most_events> events_{};
};

}  // namespace gradwire::detail
