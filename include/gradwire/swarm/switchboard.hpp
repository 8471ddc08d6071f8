// How the processes of a swarm get connections to each other.

#pragma once

#include <algorithm>
#include <cerrno>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "gradwire/comm/member_id.hpp"
#include "gradwire/comm/transport/tcp/acceptor.hpp"
#include "gradwire/comm/transport/tcp/dial.hpp"
#include "gradwire/comm/transport/tcp/meeting_point.hpp"

namespace gradwire::detail {

/// A `Swarm`'s options, checked and with their defaults filled in.
struct SwarmSettings {
  struct Name {
    std::string host;
    int port;
  };

  Address listen;
  std::vector<Name> join{};
  int min_ranks = 1;
  Seconds silence{5};
  StreamMaker make_stream = PlainStream::make;
  std::string token{};
  std::uint64_t machine = this_machine();
  bool takes_calls = true;  ///< If not, it only dials out, as if it were behind NAT.
};

/// Takes and makes calls for as long as a process is in a swarm. No call of it waits.
class Switchboard {
 public:
  /// Gets each connection that has come about.
  using Connect = FunctionRef<void(Handshake&, Side)>;

  /// Only a member answers a caller that does not know whom it is calling.
  bool is_member = false;

  GRADWIRE_COLD Switchboard(const SwarmSettings& settings, MemberId self, Poller& poller,
                            WaitPolicy wait_policy)
      : make_stream_(settings.make_stream),
        poller_(&poller),
        wait_policy_(std::move(wait_policy)),
        own_{.greeting = Greeting::of_job("swarm " + settings.token), .from = self, .card{settings.machine}} {
    if (!settings.takes_calls) return;
    Socket listener = Socket::listen(settings.listen, poller);
    if (!listener.is_open()) {
      throw Error(text("cannot listen at ", settings.listen.describe(), ", port ", settings.listen.port, ": ",
                       std::generic_category().message(errno),
                       ". Give the Swarm another address to listen at."));
    }
    acceptor_.emplace(std::move(listener), make_stream_);
    const bool everywhere = settings.listen.is_any();
    std::vector<Address> own = everywhere ? interface_addresses() : std::vector{settings.listen};
    if (everywhere) own.insert(own.begin(), Address::v4({127, 0, 0, 1}));
    own_.card.list(std::move(own), acceptor_->port());
  }

  /// Frees its port for another.
  void stop_listening() { acceptor_.reset(); }

  [[nodiscard]] const Card& card() const { return own_.card; }
  /// It is 0 until the process has founded a run, or a member has answered it.
  [[nodiscard]] std::uint64_t run() const { return own_.run; }
  void set_run(std::uint64_t run) { own_.run = run; }

  /// `to` may be `Hello::none`, for any member.
  GRADWIRE_COLD void dial(MemberId to, std::span<const Address> addresses, Seconds now) {
    Hello hello = own_;
    hello.to = to;
    dials_.emplace_back(addresses, hello, *poller_, now + Seconds(2.5));
  }

  /// Those of a card's addresses that are worth a call from here.
  GRADWIRE_COLD [[nodiscard]] std::vector<Address> addresses_in(const Card& card) const {
    std::vector<Address> found;
    for (const Address& address : card.addresses) {
      const bool serves = address.port != 0 && address.ip != Address().ip &&
                          (!address.is_loopback() || card.machine == own_.card.machine);
      if (serves && std::ranges::count(found, address) == 0) found.push_back(address);
    }
    return found;
  }

  [[nodiscard]] bool is_dialing(MemberId to) const {
    return std::ranges::any_of(dials_, [&](const Dial& dial) { return dial.said().to == to; });
  }

  [[nodiscard]] bool is_greeting_any() const {
    return std::ranges::any_of(
        dials_, [](const Dial& dial) { return dial.said().to == Hello::none && dial.is_greeting(); });
  }

  GRADWIRE_COLD void advance(Seconds now, FunctionRef<bool(const Hello&)> is_wanted, Connect connect) {
    try {
      if (acceptor_) {
        acceptor_->advance(
            own_, [&, this](Handshake& caller) { answer(caller, is_wanted, connect); },
            [this](const Address& from) {
              warn_once(text("a caller from ", from.describe(),
                             " was turned away, since it lacks this swarm's secret."));
            });
      }
    } catch (const Error&) {  // A caller has another version, or sockets have run out.
      warn_once(cause_of(std::current_exception()));
    }
    dials_.remove_if([&, this](Dial& dial) { return advance(dial, now, connect); });
  }

  /// Why the last call for any member has failed.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  /// Set if what has answered such a call will never let this process in.
  [[nodiscard]] std::exception_ptr refusal() const { return refusal_; }

 private:
  [[nodiscard]] bool is_of_this_run(const Hello& heard) const {
    return heard.from > 0 && heard.from != own_.from &&
           (heard.run == 0 || own_.run == 0 || heard.run == own_.run);
  }

  void answer(Handshake& caller, FunctionRef<bool(const Hello&)> is_wanted, Connect connect) {
    const Hello heard = caller.heard();
    const bool welcome = is_of_this_run(heard) &&
                         (heard.to == Hello::none ? is_member : heard.to == own_.from) && is_wanted(heard);
    Hello hello = own_;
    hello.to = welcome ? heard.from : Hello::none;
    caller.say(hello);
    if (welcome) connect(caller, Side::listener);
  }

  /// Returns whether it is over.
  bool advance(Dial& dial, Seconds now, Connect connect) try {
    const Dial::State state = dial.advance(make_stream_, now);
    if (state == Dial::State::pending) return false;
    const bool for_any = dial.said().to == Hello::none;
    if (state == Dial::State::failed) {
      if (for_any) obstacle_ = dial.obstacle();
      if (for_any && dial.was_turned_away())
        throw PeerFailure(
            "a process was turned away from a swarm. The port belongs to another job, or they differ in "
            "their secret, their token or whether they encrypt.");
      return true;
    }
    const Hello heard = dial.handshake().heard();
    if (heard.to != own_.from || !is_of_this_run(heard)) {
      if (for_any) obstacle_ = "What answers is no member of the run";
      return true;
    }
    if (own_.run == 0) own_.run = heard.run;
    connect(dial.handshake(), Side::dialer);
    return true;
  } catch (const Error&) {
    if (dial.said().to == Hello::none) refusal_ = std::current_exception();
    return true;
  }

  void warn_once(std::string_view message) {
    if (!std::exchange(warned_, true)) wait_policy_.warn(Hello::none, message);
  }

  StreamMaker make_stream_;
  Poller* poller_;
  WaitPolicy wait_policy_;
  Hello own_;
  std::optional<Acceptor> acceptor_;
  std::list<Dial> dials_;
  std::string obstacle_;
  std::exception_ptr refusal_;
  bool warned_ = false;
};

}  // namespace gradwire::detail
