// The first part of a meeting: all ranks come to rank 0, in any order, and get the roster.

#pragma once

#include <algorithm>
#include <cerrno>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/dial.hpp"
#include "gradwire/comm/transport/tcp/meeting.hpp"

namespace gradwire::detail {

/// By rank.
struct Roster {
  /// It comes before the cards.
  struct Head {
    std::uint64_t run, rank;
  };

  std::vector<Card> cards;
  std::vector<std::unique_ptr<TcpStream>> streams;  ///< Between rank 0 and each other rank.

  explicit Roster(int size) : cards(static_cast<std::size_t>(size)), streams(cards.size()) {}
};

/// Rank 0's side. A process that does not fit is turned away with a warning, and one that hangs up loses its
/// place, so either can be started again while the others wait.
class Reception {
 public:
  explicit Reception(Meeting& meeting) : meeting_(&meeting) {}

  GRADWIRE_COLD Roster gather() {
    meeting_->admit = [this](Handshake& caller) { admit(caller); };
    while (!is_full()) {
      const std::size_t before = guests_.size();
      const auto all_ranked =
          std::ranges::none_of(guests_, [](const Guest& guest) { return guest.rank == Hello::none; });
      meeting_->await(all_ranked ? lowest_free_rank() : Deadline::any_rank, [&, this] {
        forget_departed();
        return guests_.size() != before;
      });
    }
    meeting_->admit = nullptr;
    Roster roster(meeting_->own.size);
    roster.cards[0] = meeting_->own.card;
    for (Guest& guest : guests_) {
      if (guest.rank == Hello::none) guest.rank = lowest_free_rank();
      roster.cards[static_cast<std::size_t>(guest.rank)] = guest.card;
      roster.streams[static_cast<std::size_t>(guest.rank)] = std::move(guest.stream);
    }
    meeting_->own.run = draw_run_id();
    for (std::size_t rank = 1; rank < roster.cards.size(); ++rank) {
      const Roster::Head head{meeting_->own.run, rank};
      meeting_->send(static_cast<int>(rank), *roster.streams[rank], std::as_bytes(std::span(&head, 1)),
                     std::as_bytes(std::span(roster.cards)));
    }
    return roster;
  }

 private:
  struct Guest {
    int rank;
    Card card;
    std::unique_ptr<TcpStream> stream;
  };

  [[nodiscard]] bool is_full() const { return std::ssize(guests_) == meeting_->own.size - 1; }
  [[nodiscard]] bool is_taken(int rank) const { return std::ranges::count(guests_, rank, &Guest::rank) > 0; }

  [[nodiscard]] int lowest_free_rank() const {
    int rank = 1;
    while (is_taken(rank)) ++rank;
    return rank;
  }

  /// A guest has nothing to say until it has the roster.
  void forget_departed() {
    std::erase_if(guests_, [](const Guest& guest) {
      std::byte stray{};
      guest.stream->flush();
      return guest.stream->read({&stray, 1}) != 0U;
    });
  }

  void admit(Handshake& caller) {
    forget_departed();
    const Hello heard = caller.heard();
    const int size = meeting_->own.size;
    const bool has_place =
        heard.from == Hello::none || (heard.from > 0 && heard.from < size && !is_taken(heard.from));
    const bool welcome = heard.size == size && heard.run == 0 && has_place && !is_full();
    const Address seen = caller.socket().peer_address();
    meeting_->answer(caller, welcome);
    if (!welcome) {
      return meeting_->warn(text("rank 0 of ", size, " turned away ", name_of_rank(heard.from), " of ",
                                 heard.size, " at ", seen.describe(),
                                 ". Give each process its own rank, and all the same number of ranks."));
    }
    guests_.push_back({heard.from, heard.card, caller.take()});
    guests_.back().card.addresses[0] = seen.with_port(heard.card.addresses[0].port);
  }

  Meeting* meeting_;
  std::vector<Guest> guests_;  ///< In the order of arrival.
};

/// Any process's side, until it has the roster.
class Arrival {
 public:
  explicit Arrival(Meeting& meeting) : meeting_(&meeting), point_(&meeting.point) {}

  GRADWIRE_COLD Roster run() {
    if (point_->rank == 0) {
      if (!lead()) {
        throw Error(text("cannot listen for the other ranks: ", obstacle_, ". Choose another port than ",
                         point_->port, " on every rank, in the address or with GRADWIRE_PORT."));
      }
    } else {
      wait_for_rank_0();
    }
    return meeting_->own.from == 0 ? Reception(*meeting_).gather() : take_roster();
  }

 private:
  bool listen(const Address& loopback, std::uint32_t port) {
    Socket listener =
        Socket::listen((point_->loopback_only ? loopback : Address()).with_port(port), meeting_->poller);
    if (listener.is_open()) {
      meeting_->acceptor.emplace(std::move(listener), point_->make_stream);
    } else {
      obstacle_ = std::generic_category().message(errno);
    }
    return meeting_->acceptor.has_value();
  }

  /// Returns whether this process has got the job's port, and with it rank 0.
  bool lead() {
    const Resolution found =
        point_->loopback_only ? resolve(point_->host, point_->port) : Resolution{{Address()}, ""};
    obstacle_ = found.obstacle;
    meeting_->acceptor.reset();
    if (found.addresses.empty() || !listen(found.addresses[0], static_cast<std::uint32_t>(point_->port)))
      return false;
    meeting_->take_rank(0);
    return true;
  }

  static bool is_own(const Address& address) {
    const auto same_ip = [&](const Address& own) { return own.ip == address.ip; };
    return address.is_any() || address.is_loopback() || std::ranges::any_of(interface_addresses(), same_ip);
  }

  void open_own_port(const Address& of_rank_0) {
    if (meeting_->acceptor || !point_->listens) return;
    if (!listen(of_rank_0, 0)) throw Error(text("cannot listen for the other ranks: ", obstacle_, "."));
    meeting_->own.card.list(point_->loopback_only ? std::vector<Address>() : interface_addresses(),
                            meeting_->acceptor->port());
  }

  /// Rank 0 may not be up yet, and its name may not resolve yet. Ranks that are left to the order of arrival
  /// each try to become rank 0, if the address is their host's.
  void wait_for_rank_0() try {
    Seconds next_try{};
    bool warned = false;
    meeting_->await(0, [&, this] {
      const Seconds now = meeting_->now();
      if (!dial_ && now >= next_try) {
        next_try = now + std::clamp(now / 8, Seconds(0.005), Seconds(1));
        if (begin_call(now)) return true;
      }
      if (now > Seconds(10) && !obstacle_.empty() && !std::exchange(warned, true))
        meeting_->warn(text("cannot reach rank 0 at ", in_quotes(point_->host), ", port ", point_->port,
                            ", and keeps trying: ", obstacle_, ".", advice()));
      return dial_ && is_answered(now);
    });
  } catch (const Timeout&) {
    throw Timeout(text(cause_of(std::current_exception()),
                       obstacle_.empty() ? "" : text(" The last call failed: ", obstacle_, ".", advice())));
  }

  [[nodiscard]] std::string_view advice() const {
    return point_->rank || may_lead_
               ? ""
               : " If that address only forwards to a host, as a router's or a cloud's does, give the "
                 "process on that host rank 0.";
  }

  /// Returns whether this process has become rank 0 instead.
  bool begin_call(Seconds now) {
    const Resolution found = resolve(point_->host, point_->port);
    if (found.addresses.empty()) {
      obstacle_ = found.obstacle;
      return false;
    }
    may_lead_ = !point_->rank && std::ranges::any_of(found.addresses, is_own);
    if (may_lead_ && lead()) return true;
    open_own_port(found.addresses[0]);
    Hello hello = meeting_->own;
    hello.to = 0;
    dial_.emplace(found.addresses, hello, meeting_->poller, now + Seconds(4));
    return false;
  }

  bool is_answered(Seconds now) {
    const Dial::State state = dial_->advance(point_->make_stream, now);
    if (state != Dial::State::failed) return state == Dial::State::answered;
    if (dial_->was_turned_away()) {
      meeting_->abandon(
          "it was turned away. The port belongs to another job, or the ranks differ in their secret, "
          "their token or whether they encrypt.");
    }
    obstacle_ = dial_->obstacle();
    dial_.reset();
    return false;
  }

  Roster take_roster() {
    const Hello& heard = dial_->handshake().heard();
    const std::string name = name_of_rank(meeting_->own.from);
    if (heard.size != point_->size)
      throw Mismatch(text(name, " was told of ", point_->size, " ranks, and rank 0 of ", heard.size,
                          ". Give all the same number."));
    if (heard.from != 0 || heard.to == Hello::none)
      throw Mismatch(
          text("rank 0 has no place for ", name, ": another process has taken it. Give each its own rank."));
    Roster roster(point_->size);
    roster.streams[0] = dial_->handshake().take();
    Roster::Head head{};
    meeting_->receive(0, *roster.streams[0], std::as_writable_bytes(std::span(&head, 1)));
    meeting_->receive(0, *roster.streams[0], std::as_writable_bytes(std::span(roster.cards)));
    if (head.rank == 0 || head.rank >= roster.cards.size())
      meeting_->abandon("rank 0 sent something that is no roster.");
    meeting_->own.run = head.run;
    meeting_->take_rank(static_cast<int>(head.rank));
    return roster;
  }

  Meeting* meeting_;
  const MeetingPoint* point_;
  std::optional<Dial> dial_;
  std::string obstacle_;  ///< Why the last attempt failed.
  bool may_lead_ = false;
};

}  // namespace gradwire::detail
