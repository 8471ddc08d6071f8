#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "gradwire/comm/deadline.hpp"
#include "gradwire/comm/transport/tcp/acceptor.hpp"
#include "gradwire/comm/transport/tcp/meeting_point.hpp"

namespace gradwire::detail {

/// One rank's waits and messages while its job meets. It takes calls during every wait.
class Meeting {
 public:
  const MeetingPoint& point;
  Poller& poller;
  Hello own;
  std::optional<Acceptor> acceptor;
  /// Gets each caller that has proved itself. While it is empty, callers wait.
  std::function<void(Handshake&)> admit;

  GRADWIRE_COLD Meeting(const MeetingPoint& where, const WaitPolicy& wait_policy, Poller& sockets)
      : point(where),
        poller(sockets),
        own{.greeting = Greeting::of_job(point.token + point.label),
            .size = point.size,
            .card{point.machine}},
        wait_policy_(&wait_policy),
        operation_(text("the meeting at ", in_quotes(point.host), ", port ", point.port, ",")),
        deadline_(wait_policy, Hello::none, operation_),
        clock_(wait_policy.timeout) {
    take_rank(point.rank.value_or(Hello::none));
  }

  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;
  ~Meeting() = default;

  void take_rank(int rank) {
    own.from = rank;
    deadline_ = Deadline(*wait_policy_, rank, operation_);
  }

  Seconds now() { return clock_.now(); }
  void warn(std::string_view message) const { wait_policy_->warn(own.from, message); }

  /// What strangers do neither ends nor lengthens the wait.
  GRADWIRE_COLD void await(int peer, FunctionRef<bool()> done) {
    for (deadline_.renew();;) {
      poller.collect();
      const bool accepts = acceptor && admit;
      if (accepts) acceptor->advance(own, admit, [this](const Address& from) { note_stranger(from); });
      if (done()) return;
      if (deadline_.should_pause(peer) && !(accepts && acceptor->is_behind()))
        poller.sleep(std::chrono::milliseconds(5));
    }
  }

  GRADWIRE_COLD void answer(Handshake& caller, bool welcome) const {
    Hello hello = own;
    hello.to = welcome ? std::max(caller.heard().from, 0) : Hello::none;
    caller.say(hello);
  }

  GRADWIRE_COLD void send(int to, TcpStream& stream, std::span<const std::byte> head,
                          std::span<const std::byte> body) {
    for (;; head = {}) {
      await(to, [&] { return stream.flush() || stream.socket().readiness().broken; });
      if (stream.socket().readiness().broken) hung_up(to);
      if (head.empty() && body.empty()) return;
      const std::size_t length = std::min(body.size(), TcpStream::longest_body);
      stream.write(head, body.first(length));
      body = body.subspan(length);
    }
  }

  GRADWIRE_COLD void receive(int from, TcpStream& stream, std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      std::optional<std::size_t> got;
      await(from, [&] { return (got = stream.read(bytes)) != 0U; });
      if (!got) hung_up(from);
      bytes = bytes.subspan(*got);
    }
  }

  [[noreturn]] void hung_up(int peer) const {
    abandon(text("rank ", peer, " hung up. It has failed, or was ended."));
  }
  [[noreturn]] void abandon(std::string_view cause) const { deadline_.abandon(cause); }

 private:
  void note_stranger(const Address& from) {
    if (own.from != 0 || std::exchange(warned_of_stranger_, true)) return;
    warn(text("rank 0 turned away a caller from ", from.describe(),
              " that lacks this job's secret or token."));
  }

  const WaitPolicy* wait_policy_;
  std::string operation_;
  Deadline deadline_;
  RunningClock clock_;
  bool warned_of_stranger_ = false;
};

}  // namespace gradwire::detail
