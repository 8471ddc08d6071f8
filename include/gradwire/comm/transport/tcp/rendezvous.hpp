#pragma once

// How processes that know only rank 0's address get a socket to every other.

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/deadline.hpp"
#include "gradwire/comm/transport/tcp/socket.hpp"
#include "gradwire/core/random.hpp"

namespace gradwire::detail {

struct MeetingPoint {
  std::string host;
  int port = 0;
  std::string job;  ///< Keeps out ranks of other jobs that were given the same port.
  int rank = 0;
  int size = 1;
  bool other_hosts = false;  ///< The launcher has said that some ranks are elsewhere.
};

struct Mesh {
  std::vector<Socket> sockets;  ///< By rank.
  std::vector<int> hosts;       ///< As `Link::host_of`.
};

/// Every rank tells rank 0 where it listens, and gets the list of all. It then calls the ranks below it.
class Rendezvous {
 public:
  GRADWIRE_COLD static Mesh meet(const MeetingPoint& point, const WaitPolicy& wait_policy) {
    Rendezvous self(point, wait_policy);
    if (point.size > 1) point.rank == 0 ? self.lead() : self.follow();
    Mesh mesh{std::move(self.sockets_), {}};
    for (const Card& card : self.cards_) {
      const auto first = std::ranges::find(self.cards_, card.host, &Card::host);
      mesh.hosts.push_back(static_cast<int>(first - self.cards_.begin()));
    }
    return mesh;
  }

 private:
  /// What a rank says first on each connection.
  struct Card {
    std::uint64_t job = 0;
    std::uint64_t host = 0;
    std::int32_t rank = 0;
    std::int32_t size = 0;
    Address address;
  };

  struct Caller {
    Socket socket;
    Card card{};
    std::size_t heard = 0;
  };

  Rendezvous(const MeetingPoint& point, const WaitPolicy& wait_policy)
      : point_(point),
        operation_(text("the meeting at ", in_quotes(point.host), ", port ", point.port, ",")),
        deadline_(wait_policy, point.rank, operation_),
        sockets_(static_cast<std::size_t>(point.size)),
        cards_(sockets_.size()) {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    own_ = {hash_bytes(std::as_bytes(std::span(point.job)), 1),
            hash_bytes(std::as_bytes(std::span(name))),
            point.rank,
            point.size,
            {}};
    cards_[0] = own_;
  }

  void lead() {
    const Socket listener = listen(Address::resolve(point_.host, point_.port).front());
    welcome_higher_ranks(listener);
    for (int rank = 1; rank < point_.size; ++rank)
      move_all(&Socket::write, rank, std::as_bytes(std::span(cards_)));
  }

  void follow() {
    call(0, Address::resolve(point_.host, point_.port));
    const Address leader = sockets_[0].peer_address();
    const Socket listener = listen(leader.with_port(0));
    own_.address = listener.own_address();
    introduce(0);
    move_all(&Socket::read, 0, std::as_writable_bytes(std::span(cards_)));
    for (int rank = 1; rank < point_.rank; ++rank) {
      // Where rank 0 saw a loopback address, that rank is on rank 0's host.
      const Address seen = cards_[static_cast<std::size_t>(rank)].address;
      call(rank, {seen.is_loopback() ? leader.with_port(seen.port()) : seen});
      introduce(rank);
    }
    welcome_higher_ranks(listener);
  }

  /// A host's own name often stands for a loopback address, so only an explicit one keeps other hosts out.
  [[nodiscard]] Socket listen(const Address& address) const {
    const bool local = point_.host == "localhost" || point_.host == "::1" || point_.host.starts_with("127.");
    return Socket::listen(local && !point_.other_hosts ? address : address.on_any_interface(),
                          address.port() == 0 ? ""
                                              : text(" Set GRADWIRE_PORT to another port than ", point_.port,
                                                     " on every rank."));
  }

  void call(int rank, const std::vector<Address>& addresses) {
    for (deadline_.renew();; deadline_.wait_for(rank)) {
      for (const Address& address : addresses) {
        socket_of(rank) = Socket::connect(address);
        if (socket_of(rank).is_open()) return;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  void introduce(int rank) { move_all(&Socket::write, rank, std::as_bytes(std::span(&own_, 1))); }

  /// A caller that says nothing, or something else, holds nobody up.
  void welcome_higher_ranks(const Socket& listener) {
    std::vector<Caller> callers;
    for (int missing = point_.rank + 1; missing < point_.size; ++missing) {
      for (deadline_.renew(); !socket_of(missing).is_open(); deadline_.wait_for(missing)) {
        if (Socket socket = listener.accept(); socket.is_open()) callers.push_back({std::move(socket)});
        for (Caller& caller : callers) hear(caller);
        std::erase_if(callers, [](const Caller& caller) { return !caller.socket.is_open(); });
      }
    }
  }

  void hear(Caller& caller) {
    Card& card = caller.card;
    const auto got = caller.socket.read(std::as_writable_bytes(std::span(&card, 1)).subspan(caller.heard));
    caller.heard += got.value_or(0);
    if (got && caller.heard < sizeof card) return;
    Socket socket = std::move(caller.socket);
    if (!got || card.job != own_.job) return;
    if (card.size != point_.size || card.rank <= point_.rank || card.rank >= point_.size ||
        socket_of(card.rank).is_open()) {
      throw Mismatch(text("rank ", point_.rank, " of ", point_.size,
                          " was called by a process that says it is rank ", card.rank, " of ", card.size,
                          ". Give each process its own rank, and all the same size."));
    }
    card.address = socket.peer_address().with_port(card.address.port());
    cards_[static_cast<std::size_t>(card.rank)] = card;
    socket_of(card.rank) = std::move(socket);
  }

  template <class Move, class Byte>
  void move_all(Move move, int rank, std::span<Byte> bytes) {
    for (deadline_.renew(); !bytes.empty(); deadline_.wait_for(rank)) {
      const std::optional<std::size_t> moved = (socket_of(rank).*move)(bytes);
      if (!moved)
        deadline_.abandon(text("rank ", rank, " hung up. It has failed, or belongs to another job."));
      bytes = bytes.subspan(*moved);
    }
  }

  Socket& socket_of(int rank) { return sockets_[static_cast<std::size_t>(rank)]; }

  const MeetingPoint& point_;
  std::string operation_;
  Deadline deadline_;
  std::vector<Socket> sockets_;
  std::vector<Card> cards_;
  Card own_;
};

}  // namespace gradwire::detail
