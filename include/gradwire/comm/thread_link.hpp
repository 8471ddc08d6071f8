#pragma once

// Ranks as threads of one process, joined by mailboxes.

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/mailbox.hpp"

namespace gradwire::detail {

/// A piece of news that is set once and can be polled cheaply.
class Notice {
 public:
  GRADWIRE_COLD void post(const std::string& news) {
    const std::scoped_lock lock(mutex_);
    if (posted_) return;
    news_ = news;
    posted_ = true;
  }
  [[nodiscard]] bool posted() const { return posted_; }
  /// Only once `posted`.
  [[nodiscard]] const std::string& news() const { return news_; }

 private:
  std::mutex mutex_;
  std::atomic<bool> posted_ = false;
  std::string news_;
};

/// What the ranks of one channel share.
class Board {
 public:
  GRADWIRE_COLD explicit Board(int ranks)
      : ranks_(static_cast<std::size_t>(ranks)),
        mailboxes_(lane_count * ranks_ * ranks_),
        storage_(allocate_on_host<std::byte>(mailboxes_.size() * Mailbox::storage_bytes)) {
    for (std::size_t i = 0; i < mailboxes_.size(); ++i) {
      mailboxes_[i].use_storage(storage_.span().subspan(i * Mailbox::storage_bytes, Mailbox::storage_bytes));
    }
  }

  Mailbox& mailbox(Lane lane, int from, int to) {
    const std::size_t row = static_cast<std::size_t>(lane) * ranks_ + static_cast<std::size_t>(from);
    return mailboxes_[row * ranks_ + static_cast<std::size_t>(to)];
  }

  /// Runs `use`, which reads lent memory, unless the channel has failed. Readers count themselves in before
  /// they look and `fail` looks after it posts, so one of the two always sees the other.
  bool read_lent(FunctionRef<void()> use) {
    ++readers_;
    const bool allowed = !failure_.posted();
    if (allowed) use();
    --readers_;
    return allowed;
  }

  /// Once this returns, nobody reads lent memory any more, so its owner may free it.
  GRADWIRE_COLD void fail(const std::string& cause) {
    failure_.post(cause);
    while (readers_ > 0) std::this_thread::yield();
  }

  [[nodiscard]] const Notice& failure() const { return failure_; }

 private:
  std::size_t ranks_;
  std::vector<Mailbox> mailboxes_;
  Buffer<std::byte> storage_;
  Notice failure_;
  std::atomic<int> readers_ = 0;
};

/// What all ranks of one `run_threads` share.
class Hub {
 public:
  GRADWIRE_COLD explicit Hub(int ranks) : endings_(static_cast<std::size_t>(ranks)) {}

  [[nodiscard]] int size() const { return static_cast<int>(endings_.size()); }

  /// Says why a rank will send nothing more.
  Notice& ending(int rank) { return endings_[static_cast<std::size_t>(rank)]; }

  /// The groups of a `split` have one id, and are told apart by a member.
  GRADWIRE_COLD std::shared_ptr<Board> board(int id, int first_member) {
    const std::scoped_lock lock(mutex_);
    Entry* vacant = nullptr;
    for (Entry& entry : boards_) {
      std::shared_ptr<Board> board = entry.board.lock();
      if (board && entry.id == id && entry.first_member == first_member) return board;
      if (!board) vacant = &entry;
    }
    auto board = std::make_shared<Board>(size());
    (vacant != nullptr ? *vacant : boards_.emplace_back()) = {id, first_member, board};
    return board;
  }

 private:
  struct Entry {
    int id = 0;
    int first_member = 0;
    std::weak_ptr<Board> board;
  };

  std::vector<Notice> endings_;
  std::mutex mutex_;
  std::vector<Entry> boards_;
};

class ThreadWire final : public Wire {
 public:
  ThreadWire(std::shared_ptr<Hub> hub, std::shared_ptr<Board> board, int rank)
      : hub_(std::move(hub)), board_(std::move(board)), rank_(rank) {}

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    exchange(lane, sends, receives, deadline, [&] {
      for (const Receive& receive : receives) {
        std::memcpy(receive.bytes.data(), front(lane, receive).data(), receive.bytes.size());
      }
    });
  }

  void borrow(Lane lane, std::span<const Send> sends, std::span<Receive> receives, Deadline& deadline,
              FunctionRef<void()> use) override {
    exchange(lane, sends, receives, deadline, [&] {
      for (Receive& receive : receives) receive.bytes = front(lane, receive);
      use();
    });
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (;;) {
      const bool all_ended =
          std::ranges::all_of(peers, [&](int peer) { return hub_->ending(peer).posted(); });
      for (const int peer : peers) {
        if (board_->mailbox(lane, peer, rank_).has_mail()) return peer;
      }
      heed_failure(deadline);
      if (all_ended) deadline.abandon(hub_->ending(peers.front()).news());
      deadline.wait_for(Deadline::any_rank);
    }
  }

  [[nodiscard]] bool within_a_process() const override { return true; }

  void heed_failure(const Deadline& deadline) override {
    if (board_->failure().posted()) deadline.abandon(board_->failure().news());
  }

  void fail(const std::string& cause) override {
    if (!cause.empty()) board_->fail(cause);
  }

 private:
  /// Every rank posts all its sends before it waits for anything, so no order of calls can deadlock.
  void exchange(Lane lane, std::span<const Send> sends, std::span<const Receive> receives, Deadline& deadline,
                FunctionRef<void()> read) try {
    for (const Send& send : sends) {
      Mailbox& out = board_->mailbox(lane, rank_, send.peer);
      await(out, &Mailbox::has_room, send.peer, deadline);
      out.post(send.bytes);
    }
    bool lent = false;
    for (const Receive& receive : receives) {
      await(board_->mailbox(lane, receive.peer, rank_), &Mailbox::has_mail, receive.peer, deadline);
      lent = lent || Mailbox::is_lent(receive.bytes.size());
    }
    if (!lent) {
      read();
    } else if (!board_->read_lent(read)) {
      deadline.abandon(board_->failure().news());
    }
    for (const Receive& receive : receives) board_->mailbox(lane, receive.peer, rank_).pop();
    for (const Send& send : sends) {
      if (!Mailbox::is_lent(send.bytes.size())) continue;
      await(board_->mailbox(lane, rank_, send.peer), &Mailbox::drained, send.peer, deadline);
    }
  } catch (...) {
    // Here and not further out: unwinding may free what this rank has lent.
    board_->fail(text("rank ", rank_, " failed: ", cause_of(std::current_exception())));
    throw;
  }

  void await(const Mailbox& mailbox, bool (Mailbox::*ready)() const, int peer, Deadline& deadline) {
    for (deadline.renew();; deadline.wait_for(peer)) {
      // The news is read first: what a peer did before it ended or failed still counts.
      const bool failed = board_->failure().posted();
      const bool ended = hub_->ending(peer).posted();
      if ((mailbox.*ready)()) return;
      if (failed) deadline.abandon(board_->failure().news());
      if (ended) deadline.abandon(hub_->ending(peer).news());
    }
  }

  std::span<std::byte> front(Lane lane, const Receive& receive) {
    return board_->mailbox(lane, receive.peer, rank_).front(receive.bytes.size());
  }

  std::shared_ptr<Hub> hub_;
  std::shared_ptr<Board> board_;
  int rank_;
};

class ThreadLink final : public Link {
 public:
  ThreadLink(std::shared_ptr<Hub> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return hub_->size(); }
  [[nodiscard]] int host_of(int /*rank*/) const override { return 0; }

  GRADWIRE_COLD std::unique_ptr<Wire> open(int id, std::span<const int> members) override {
    return std::make_unique<ThreadWire>(hub_, hub_->board(id, members.front()), rank_);
  }

 private:
  std::shared_ptr<Hub> hub_;
  int rank_;
};

}  // namespace gradwire::detail
