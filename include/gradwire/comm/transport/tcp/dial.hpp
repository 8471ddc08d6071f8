#pragma once

#include <algorithm>
#include <cerrno>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/hello.hpp"

namespace gradwire::detail {

/// One call to a rank. It connects to all of that rank's addresses at once, and greets them one by one, as
/// they answer, until it finds the job.
class Dial {
 public:
  enum class State : std::uint8_t { pending, answered, failed };

  /// Connections that have not come about at the time `give_up_at` are dropped.
  GRADWIRE_COLD Dial(std::span<const Address> addresses, const Hello& hello, Poller& poller,
                     Seconds give_up_at)
      : hello_(hello), give_up_at_(give_up_at) {
    for (const Address& address : addresses) {
      Socket socket = Socket::connect(address, poller);
      socket.is_open() ? sockets_.push_back(std::move(socket)) : note(errno);
    }
  }

  GRADWIRE_COLD State advance(const StreamMaker& make_stream, Seconds now) {
    while (handshake_ || begin_handshake(make_stream, now)) {
      handshake_->say(hello_);
      const Handshake::State state = handshake_->listen(hello_.greeting);
      handshake_->say(hello_);
      if (state == Handshake::State::heard) return State::answered;
      if (state == Handshake::State::misfit)
        hello_.greeting.refuse(handshake_->heard().greeting, handshake_->socket().peer_address());
      if (state == Handshake::State::pending && now < answer_by_) return State::pending;
      turned_away_ = turned_away_ || state == Handshake::State::stranger;
      obstacle_ = state == Handshake::State::pending ? "It does not answer" : "It hangs up";
      handshake_.reset();
    }
    if (!sockets_.empty() && now < give_up_at_) return State::pending;
    if (!sockets_.empty()) note(ETIMEDOUT);
    return State::failed;
  }

  [[nodiscard]] const Hello& said() const { return hello_; }
  [[nodiscard]] bool is_greeting() const { return handshake_.has_value(); }
  /// Once it is answered.
  [[nodiscard]] Handshake& handshake() { return *handshake_; }
  /// Once it has failed: why, and whether something that is not this job has answered.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  [[nodiscard]] bool was_turned_away() const { return turned_away_; }

 private:
  /// Long, since a host may be starting hundreds of ranks.
  static constexpr Seconds longest_handshake{15};

  void note(int error) { obstacle_ = std::generic_category().message(error); }

  bool begin_handshake(const StreamMaker& make_stream, Seconds now) {
    for (auto socket = sockets_.begin(); socket != sockets_.end() && !handshake_;) {
      const int error = socket->connect_error();
      if (error == 0) handshake_.emplace(make_stream(std::move(*socket), Side::dialer));
      if (error != 0 && error != EINPROGRESS) note(error);
      socket = error == EINPROGRESS ? socket + 1 : sockets_.erase(socket);
    }
    answer_by_ = now + longest_handshake;
    return handshake_.has_value();
  }

  Hello hello_;
  Seconds give_up_at_, answer_by_{};
  std::vector<Socket> sockets_;
  std::optional<Handshake> handshake_;
  std::string obstacle_;
  bool turned_away_ = false;
};

}  // namespace gradwire::detail
