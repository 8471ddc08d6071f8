#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <new>
#include <string_view>
#include <thread>

#include "gradwire/comm/transport/shm/mailbox.hpp"

namespace gradwire::detail {

/// Waits for what takes another rank a moment, unless that rank is a process that has been killed.
GRADWIRE_COLD inline void yield_until(FunctionRef<bool()> done, Seconds longest) {
  for (RunningClock clock(longest); !done() && clock.now() < longest;) std::this_thread::yield();
}

/// A piece of news that is set once and can be polled cheaply, also by another process.
class Notice {
 public:
  GRADWIRE_COLD void post(std::string_view news) {
    if (posted_.exchange(true)) return;
    news.copy(news_.data(), news_.size() - 1);
    written_ = true;
  }

  [[nodiscard]] bool posted() const { return posted_; }

  /// Only once `posted`.
  GRADWIRE_COLD [[nodiscard]] std::string_view news() const {
    yield_until([&] { return written_.load(); }, Seconds(5));
    return written_ ? news_.data() : "another rank failed.";
  }

 private:
  std::atomic<bool> posted_ = false;
  std::atomic<bool> written_ = false;
  std::array<char, 1022> news_{};
};

/// What the ranks of one channel on one host share, as a view of memory that holds no address.
class Board {
 public:
  static std::size_t bytes_for(std::size_t ranks) {
    return sizeof(Head) + mailboxes(ranks) * (sizeof(Mailbox::Counters) + Mailbox::storage_bytes);
  }

  /// One rank does this before any looks. The storage comes last and stays untouched until it is used.
  GRADWIRE_COLD static void set_up(std::byte* memory, std::size_t ranks) {
    new (memory) Head{};
    std::uninitialized_value_construct_n(Board(memory, ranks).counters_, mailboxes(ranks));
  }

  Board(std::byte* memory, std::size_t ranks)
      : ranks_(ranks),
        head_(reinterpret_cast<Head*>(memory)),
        counters_(reinterpret_cast<Mailbox::Counters*>(memory + sizeof(Head))),
        storage_(reinterpret_cast<std::byte*>(counters_ + mailboxes(ranks))) {}

  [[nodiscard]] Mailbox mailbox(Lane lane, std::size_t from, std::size_t to) const {
    const std::size_t index = (static_cast<std::size_t>(lane) * ranks_ + from) * ranks_ + to;
    return {counters_[index], storage_ + index * Mailbox::storage_bytes};
  }

  /// Runs `use`, which reads lent memory, and returns false if the channel has failed. Readers count
  /// themselves in before they look and `fail` looks after it posts, so one of the two always sees the other.
  [[nodiscard]] bool read_lent(FunctionRef<void()> use) const {
    ++head_->readers;
    if (!failure().posted()) use();
    --head_->readers;
    return !failure().posted();
  }

  /// Waits up to `longest` until nobody reads lent memory any more, so that its owner may free it.
  GRADWIRE_COLD void fail(std::string_view cause, Seconds longest) const {
    head_->failure.post(cause);
    yield_until([&] { return head_->readers == 0; }, longest);
  }

  [[nodiscard]] const Notice& failure() const { return head_->failure; }

  void leave() const { ++head_->gone; }
  [[nodiscard]] bool deserted() const { return head_->gone == ranks_; }

 private:
  struct Head {
    alignas(cache_line) Notice failure;
    alignas(cache_line) std::atomic<int> readers = 0;
    std::atomic<std::size_t> gone = 0;
  };

  static std::size_t mailboxes(std::size_t ranks) { return lane_count * ranks * ranks; }

  std::size_t ranks_;
  Head* head_;
  Mailbox::Counters* counters_;
  std::byte* storage_;
};

}  // namespace gradwire::detail
