#pragma once

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/hello.hpp"

namespace gradwire::detail {

/// Takes calls until they have proved to belong to the job. No caller holds up another, and those that have
/// not proved themselves share a fixed number of places.
class Acceptor {
 public:
  static constexpr std::size_t most_callers = 256;

  Acceptor(Socket listener, StreamMaker make_stream)
      : listener_(std::move(listener)), make_stream_(std::move(make_stream)) {}

  [[nodiscard]] std::uint32_t port() const { return listener_.own_address().port; }

  /// Shows `admit` each caller whose `Hello` has come, which answers and takes it, or else it is dropped.
  /// `note_stranger` gets the address of each that is turned away.
  GRADWIRE_COLD void advance(const Hello& own, FunctionRef<void(Handshake&)> admit,
                             FunctionRef<void(const Address&)> note_stranger) {
    // Few at a time, so that a flood cannot push a rank out before it has been heard.
    for (std::size_t count = 0; count < most_callers / 8 && accept();) ++count;
    std::optional<std::pair<Greeting, Address>> misfit;
    std::erase_if(callers_, [&](Caller& caller) {
      Handshake& handshake = caller.handshake;
      const Handshake::State state = handshake.listen(own.greeting);
      if (state == Handshake::State::heard) admit(handshake);
      if (state == Handshake::State::stranger) {
        handshake.turn_away();
        note_stranger(caller.address);
      }
      if (state == Handshake::State::misfit) {
        handshake.say(own);
        misfit = {handshake.heard().greeting, caller.address};
      }
      return state != Handshake::State::pending;
    });
    if (misfit) own.greeting.refuse(misfit->first, misfit->second);
  }

  /// Whether calls are waiting that `advance` has left for the next time.
  [[nodiscard]] bool is_behind() const { return listener_.readiness().readable; }

 private:
  struct Caller {
    Address address;
    Handshake handshake;
    std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();

    /// One subscriber has an IPv4 address, or all IPv6 addresses that share their first half.
    [[nodiscard]] bool shares_source(const Caller& other) const {
      return std::equal(address.ip.begin(), address.ip.begin() + (address.is_v4() ? 16 : 8),
                        other.address.ip.begin());
    }
  };

  /// A caller that has had its time goes first. Otherwise a flood pushes out only its own calls.
  void make_room() {
    auto worst = callers_.begin();
    if (std::chrono::steady_clock::now() - worst->since < std::chrono::seconds(2)) {
      std::vector<std::ptrdiff_t> places;
      places.reserve(callers_.size());
      for (const Caller& caller : callers_)
        places.push_back(std::ranges::count_if(
            callers_, [&](const Caller& other) { return caller.shares_source(other); }));
      worst += std::ranges::max_element(places) - places.begin();
    }
    callers_.erase(worst);
  }

  bool accept() {
    Socket socket = listener_.accept();
    if (!socket.is_open()) {
      if (errno != EMFILE && errno != ENFILE) return false;
      if (callers_.empty()) Socket::refuse_more(errno);
      make_room();
      return true;
    }
    const Address address = socket.peer_address().with_port(0);
    if (callers_.size() == most_callers) make_room();
    callers_.push_back({address, Handshake(make_stream_(std::move(socket), Side::listener))});
    return true;
  }

  Socket listener_;
  StreamMaker make_stream_;
  std::vector<Caller> callers_;  ///< The oldest first.
};

}  // namespace gradwire::detail
