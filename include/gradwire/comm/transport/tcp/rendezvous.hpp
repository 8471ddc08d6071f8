// How processes that know only rank 0's address get connections to each other.
//
// 1. Every rank dials rank 0, which sends all of them the roster once the last has come.
// 2. Each rank dials those below it, and tells rank 0 whom it has reached.
// 3. If some pairs have failed, as behind NAT, the lower rank of each dials the higher.
//
// Rank 0 relays for the pairs that are left. No rank listens after the meeting.

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/arrival.hpp"

namespace gradwire::detail {

/// What a meeting ends with.
struct Connections {
  std::unique_ptr<Poller> poller = std::make_unique<Poller>();
  int rank = 0;
  std::vector<int> hosts{0};  ///< As `Link::host_of`.
  /// By rank. There are none to a rank that is reached through rank 0.
  std::vector<std::vector<std::unique_ptr<TcpStream>>> streams{};
  std::vector<std::pair<int, int>> relayed{};  ///< Such pairs, on rank 0.
  Seconds longest_round_trip{};                ///< Of the whole job.
};

/// The rate in bytes a second that a host should be able to keep up over a long link.
inline constexpr double long_link_rate = 160e6;

class Rendezvous {
 public:
  GRADWIRE_COLD static Connections meet(const MeetingPoint& point, const WaitPolicy& wait_policy) {
    Connections made;
    made.streams.resize(static_cast<std::size_t>(point.size));
    if (point.size > 1) Rendezvous(point, wait_policy, made).connect_all();
    return made;
  }

 private:
  static constexpr std::size_t most_streams = 8;

  /// What a rank tells rank 0 after a round of calls, and rank 0 tells it back.
  struct Report {
    struct Head {
      std::uint32_t round_trip_us = 0;  ///< The longest.
      std::uint32_t complete = 0;       ///< From rank 0: whether all pairs are connected.
    } head;
    /// By rank, a bit for each stream: first those that this rank has dialed, then those dialed to it.
    std::vector<std::uint8_t> streams;
  };

  Rendezvous(const MeetingPoint& point, const WaitPolicy& wait_policy, Connections& made)
      : made_(&made),
        meeting_(point, wait_policy, *made.poller),
        roster_(Arrival(meeting_).run()),
        streams_(size()),
        agreed_(size()),
        linked_(rank() == 0 ? size() * size() : 0) {
    for (std::size_t other = 0; other < size(); ++other) {
      streams_[other][0] = std::move(roster_.streams[other]);
      agreed_[other] = streams_[other][0] ? 1 : 0;
    }
    meeting_.admit = [this](Handshake& caller) { admit(caller); };
  }

  [[nodiscard]] std::size_t size() const { return roster_.cards.size(); }
  [[nodiscard]] std::size_t rank() const { return static_cast<std::size_t>(meeting_.own.from); }
  TcpStream& first_stream(std::size_t other) { return *streams_[other][0]; }

  void connect_all() {
    if (rank() > 0) dial_further_streams(0);
    for (std::size_t lower = 1; lower < rank(); ++lower) dial(lower, 0, addresses_of(lower));
    if (!end_round(false)) {
      for (std::size_t higher = rank() + 1; higher < size(); ++higher) {
        if (agreed_[higher] == 0) dial(higher, 0, addresses_of(higher));
      }
      end_round(true);
    }
    made_->rank = static_cast<int>(rank());
    made_->hosts.clear();
    for (std::size_t other = 0; other < size(); ++other) {
      const auto first = std::ranges::find(roster_.cards, roster_.cards[other].machine, &Card::machine);
      made_->hosts.push_back(static_cast<int>(first - roster_.cards.begin()));
      for (std::size_t number = 0; number < most_streams; ++number) {
        if ((agreed_[other] >> number & 1U) == 0) continue;
        if (!streams_[other][number]) meeting_.hung_up(static_cast<int>(other));
        made_->streams[other].push_back(std::move(streams_[other][number]));
      }
    }
  }

  std::vector<Address> addresses_of(std::size_t other) {
    const Card& card = roster_.cards[other];
    const Address seen = card.addresses[0];
    if (seen.port == 0) return {};
    if (card.machine == meeting_.own.card.machine && !meeting_.point.loopback_only)
      return {Address::v4({127, 0, 0, 1}).with_port(seen.port)};
    // Where rank 0 saw a loopback address, that rank is on rank 0's host.
    std::vector found{seen.is_loopback() ? first_stream(0).socket().peer_address().with_port(seen.port)
                                         : seen};
    for (const Address& address : std::span(card.addresses).subspan(1)) {
      if (address.port != 0 && address != found[0]) found.push_back(address);
    }
    return found;
  }

  /// A firewall drops calls in silence. The wait leaves time for TCP to repeat a lost one.
  void dial(std::size_t other, std::size_t number, std::span<const Address> addresses) {
    Hello hello = meeting_.own;
    hello.to = static_cast<int>(other);
    hello.stream = static_cast<std::uint32_t>(number);
    const Seconds patience = Seconds(1.5) + 4 * first_stream(0).socket().round_trip();
    dials_.emplace_back(addresses, hello, *made_->poller, meeting_.now() + patience);
  }

  /// With Linux's default buffers, one connection has about 2 MB in flight. A host's rate is shared by all
  /// its connections to other hosts.
  void dial_further_streams(std::size_t other) {
    const Socket& socket = first_stream(other).socket();
    const auto is_far = [&](const Card& card) { return card.machine != meeting_.own.card.machine; };
    const auto far =
        static_cast<double>(std::max<std::ptrdiff_t>(std::ranges::count_if(roster_.cards, is_far), 1));
    if (!is_far(roster_.cards[other])) return;
    longest_round_trip_ = std::max(longest_round_trip_, socket.round_trip());
    const double needed = std::ceil(socket.round_trip().count() * long_link_rate / far / 2e6);
    for (std::size_t number = 1; number < most_streams && static_cast<double>(number) < needed; ++number)
      dial(other, number, std::array{socket.peer_address()});
  }

  /// A later call replaces an earlier one, which its dialer has given up.
  void admit(Handshake& caller) {
    const Hello& heard = caller.heard();
    const auto from = static_cast<std::size_t>(heard.from);
    const bool expected = heard.run == meeting_.own.run && heard.to == meeting_.own.from && from < size() &&
                          from != rank() && heard.stream < most_streams &&
                          (agreed_[from] >> heard.stream & 1U) == 0;
    meeting_.answer(caller, expected);
    if (expected) streams_[from][heard.stream] = caller.take();
  }

  /// Returns whether it is over.
  bool advance(Dial& dial, Report& report) {
    const Dial::State state = dial.advance(meeting_.point.make_stream, meeting_.now());
    if (state != Dial::State::answered) return state == Dial::State::failed;
    const Hello &said = dial.said(), &heard = dial.handshake().heard();
    if (heard.run != said.run || heard.from != said.to || heard.to == Hello::none) return true;
    const auto other = static_cast<std::size_t>(said.to);
    streams_[other][said.stream] = dial.handshake().take();
    report.streams[other] |= static_cast<std::uint8_t>(1U << said.stream);
    if (said.stream == 0) dial_further_streams(other);
    return true;
  }

  /// Waits for this rank's calls, and then for everyone's. Returns whether all pairs are connected.
  bool end_round(bool last) {
    Report report{{}, std::vector<std::uint8_t>(size())};
    while (!dials_.empty()) {
      meeting_.await(dials_.front().said().to, [&, this] {
        bool any_over = false;
        for (auto dial = dials_.begin(); dial != dials_.end();) {
          const bool over = advance(*dial, report);
          dial = over ? dials_.erase(dial) : std::next(dial);
          any_over = any_over || over;
        }
        return any_over;
      });
    }
    report.head.round_trip_us = static_cast<std::uint32_t>(1e6 * longest_round_trip_.count());
    const auto agree = [&, this] {
      for (std::size_t i = 0; i < agreed_.size(); ++i) agreed_[i] |= report.streams[i];
    };
    agree();
    if (rank() == 0) {
      report = share_reports(last);
    } else {
      send(0, report);
      receive(0, report);
    }
    agree();
    made_->longest_round_trip = Seconds(1e-6 * report.head.round_trip_us);
    return report.head.complete != 0;
  }

  /// On rank 0. Returns its own.
  Report share_reports(bool last) {
    const Report empty{{}, std::vector<std::uint8_t>(size())};
    std::vector<Report> answers(size(), empty);
    Report::Head head;
    for (std::size_t from = 1; from < size(); ++from) {
      Report report = empty;
      receive(from, report);
      head.round_trip_us = std::max(head.round_trip_us, report.head.round_trip_us);
      for (std::size_t to = 0; to < size(); ++to) {
        answers[to].streams[from] = report.streams[to];
        if (report.streams[to] != 0) linked_[std::min(from, to) * size() + std::max(from, to)] = true;
      }
    }
    made_->relayed.clear();
    for (std::size_t low = 1; low < size(); ++low) {
      for (std::size_t high = low + 1; high < size(); ++high) {
        if (!linked_[low * size() + high]) made_->relayed.emplace_back(low, high);
      }
    }
    head.complete = made_->relayed.empty() ? 1 : 0;
    // A rank that has its answer may come to the same port again, for another world.
    if (last || head.complete != 0) meeting_.acceptor.reset();
    for (std::size_t to = 0; to < size(); ++to) {
      answers[to].head = head;
      if (to > 0) send(to, answers[to]);
    }
    return answers[0];
  }

  void send(std::size_t to, const Report& report) {
    meeting_.send(static_cast<int>(to), first_stream(to), std::as_bytes(std::span(&report.head, 1)),
                  std::as_bytes(std::span(report.streams)));
  }

  void receive(std::size_t from, Report& report) {
    meeting_.receive(static_cast<int>(from), first_stream(from),
                     std::as_writable_bytes(std::span(&report.head, 1)));
    meeting_.receive(static_cast<int>(from), first_stream(from),
                     std::as_writable_bytes(std::span(report.streams)));
  }

  Connections* made_;
  Meeting meeting_;
  Roster roster_;
  std::vector<std::array<std::unique_ptr<TcpStream>, most_streams>> streams_;  ///< By rank.
  std::vector<std::uint8_t> agreed_;  ///< By rank, a bit for each stream that both ends have.
  std::vector<bool> linked_;          ///< On rank 0, by lower and higher rank.
  std::list<Dial> dials_;
  Seconds longest_round_trip_{};
};

}  // namespace gradwire::detail
