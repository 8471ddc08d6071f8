#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradwire/comm/transport/shm/board.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/device/host.hpp"
#include "gradwire/device/stream_copy.hpp"

namespace gradwire::detail {

/// Messages among ranks that share a board. A short one is copied into a mailbox, so its sender can go on. A
/// long one is lent, piece by piece: the receiver reads it where it lies, and the sender waits until it has.
class BoardWire : public Wire {
 public:
  BoardWire(const BoardWire&) = delete;
  BoardWire& operator=(const BoardWire&) = delete;
  ~BoardWire() override {
    if (!maker_.in_forked_child()) board_.leave();
  }

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) final {
    const std::size_t length = longest_of(sends, receives);
    for (std::size_t piece = 0; piece * terms_.piece_bytes < length; ++piece) {
      exchange(lane, sends, receives, piece, deadline, [&, this] {
        for (const Receive& receive : receives) {
          const std::span<std::byte> to = cut(receive.bytes, piece);
          if (to.empty()) continue;
          const std::span<const std::byte> from = front(lane, receive.peer, to.size());
          bypass_cache_ ? stream_copy(from, to.data()) : Host::copy(from, to);
        }
      });
    }
  }

  void borrow(Lane lane, std::span<const Send> sends, std::span<Receive> receives, Deadline& deadline,
              FunctionRef<void()> use) final {
    if (longest_of(sends, receives) > terms_.piece_bytes)
      return Wire::borrow(lane, sends, receives, deadline, use);
    exchange(lane, sends, receives, 0, deadline, [&, this] {
      for (Receive& receive : receives) receive.bytes = front(lane, receive.peer, receive.bytes.size());
      use();
    });
  }

  [[nodiscard]] bool reaches(int peer) const { return seats_[static_cast<std::size_t>(peer)] != no_seat; }
  [[nodiscard]] bool has_mail(Lane lane, int peer) const { return inbox(lane, peer).has_mail(); }

  GRADWIRE_COLD void add_absent(std::vector<int>& ranks) final {
    for (const Receive& receive : awaited_.receives) {
      if (!cut(receive.bytes, awaited_.piece).empty() && !has_mail(awaited_.lane, receive.peer))
        ranks.push_back(receive.peer);
    }
  }

  void bypass_cache(bool on) final { bypass_cache_ = on; }

  void heed_failure(const Deadline& deadline) final {
    if (board_.failure().posted()) deadline.abandon(board_.failure().news());
  }

  void fail(const std::string& cause) final {
    if (!cause.empty() && !maker_.in_forked_child()) board_.fail(cause, terms_.wait_for_readers);
  }

 protected:
  /// Where a long message lies, in the lender's terms.
  using Loan = std::uint64_t;

  struct Terms {
    std::size_t piece_bytes;
    Seconds wait_for_readers;
  };

  /// `members` are the world's ranks that share `board`.
  GRADWIRE_COLD BoardWire(Board board, std::span<const int> members, int rank, int world_size, Terms terms)
      : board_(board), terms_(terms), rank_(rank), seats_(static_cast<std::size_t>(world_size), no_seat) {
    for (std::size_t seat = 0; seat < members.size(); ++seat)
      seats_[static_cast<std::size_t>(members[seat])] = seat;
  }

  [[nodiscard]] std::size_t piece_bytes() const { return terms_.piece_bytes; }

  /// Makes a piece readable for others. It is the `number`-th that is on loan at once.
  virtual Loan lend(std::span<const std::byte> piece, std::size_t number) = 0;
  [[nodiscard]] virtual std::byte* address_of(int lender, Loan loan) const = 0;
  /// Why `peer` will do nothing more, if that is known apart from the board.
  virtual std::optional<std::string> news_of(int peer, const Deadline& deadline) = 0;

 private:
  static constexpr std::size_t no_seat = SIZE_MAX;

  struct Awaited {
    Lane lane = Lane::collective;
    std::span<const Receive> receives{};
    std::size_t piece = 0;
  };

  static constexpr bool is_lent(std::size_t bytes) { return bytes > short_message_bytes; }
  static constexpr std::size_t in_mailbox(std::size_t bytes) { return is_lent(bytes) ? sizeof(Loan) : bytes; }

  template <class Byte>
  [[nodiscard]] std::span<Byte> cut(std::span<Byte> message, std::size_t piece) const {
    return Range{0, message.size()}.chunk(piece, terms_.piece_bytes).of(message);
  }

  [[nodiscard]] Mailbox mailbox(Lane lane, int from, int to) const {
    return board_.mailbox(lane, seats_[static_cast<std::size_t>(from)], seats_[static_cast<std::size_t>(to)]);
  }
  [[nodiscard]] Mailbox inbox(Lane lane, int peer) const { return mailbox(lane, peer, rank_); }
  [[nodiscard]] Mailbox outbox(Lane lane, int peer) const { return mailbox(lane, rank_, peer); }

  /// Every rank posts all its sends before it waits for anything, so no order of calls can deadlock.
  void exchange(Lane lane, std::span<const Send> sends, std::span<const Receive> receives, std::size_t piece,
                Deadline& deadline, FunctionRef<void()> read) try {
    awaited_ = {lane, receives, piece};
    post(lane, sends, piece, deadline);
    bool lent = false;
    for (const Receive& receive : receives) {
      const std::size_t bytes = cut(receive.bytes, piece).size();
      if (bytes > 0) await([&, this] { return has_mail(lane, receive.peer); }, receive.peer, deadline);
      lent = lent || is_lent(bytes);
    }
    awaited_ = {};
    if (!lent) {
      read();
    } else if (!board_.read_lent(read)) {
      deadline.abandon(board_.failure().news());
    }
    for (const Receive& receive : receives) {
      const std::size_t bytes = cut(receive.bytes, piece).size();
      if (bytes > 0) inbox(lane, receive.peer).pop(in_mailbox(bytes));
    }
    for (const Send& send : sends) {
      if (!is_lent(cut(send.bytes, piece).size())) continue;
      await([&, this] { return outbox(lane, send.peer).drained(); }, send.peer, deadline);
    }
  } catch (...) {
    awaited_ = {};
    // Here and not further out: unwinding may free what this rank has lent.
    fail(text("rank ", rank_, " failed: ", cause_of(std::current_exception())));
    throw;
  }

  void post(Lane lane, std::span<const Send> sends, std::size_t piece, Deadline& deadline) {
    std::span<const std::byte> on_loan;  // An all-gather lends the same bytes to everyone.
    Loan loan = 0;
    std::size_t loans = 0;
    for (const Send& send : sends) {
      std::span<const std::byte> message = cut(send.bytes, piece);
      if (message.empty()) continue;
      if (is_lent(message.size())) {
        if (message.data() != on_loan.data() || message.size() != on_loan.size())
          loan = lend(message, loans++);
        on_loan = message;
        message = object_bytes(loan);
      }
      const Mailbox out = outbox(lane, send.peer);
      await([&] { return out.has_room(message.size()); }, send.peer, deadline);
      out.post(message);
    }
  }

  void await(FunctionRef<bool()> ready, int peer, Deadline& deadline) {
    for (deadline.renew(); !ready(); deadline.wait_for(peer)) {
      const std::optional<std::string> news = news_of(peer, deadline);
      if (!news && !board_.failure().posted()) continue;
      if (ready()) return;  // What a peer did before it ended or failed still counts.
      heed_failure(deadline);
      deadline.abandon(news.value_or(""));
    }
  }

  [[nodiscard]] std::span<std::byte> front(Lane lane, int peer, std::size_t bytes) const {
    const std::span<std::byte> message = inbox(lane, peer).front(in_mailbox(bytes));
    if (!is_lent(bytes)) return message;
    Loan loan = 0;
    std::memcpy(&loan, message.data(), sizeof loan);
    return {address_of(peer, loan), bytes};
  }

  Board board_;
  Terms terms_;
  int rank_;
  bool bypass_cache_ = false;
  Awaited awaited_;
  ForkDetector maker_;
  std::vector<std::size_t> seats_;  ///< On the board, by rank in the world.
};

}  // namespace gradwire::detail
