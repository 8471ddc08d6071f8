// The two ends of one lane between two ranks. Its messages lie end to end, and each byte has an offset.
//
// A sender may run ahead of the receives by a fixed `allowance`, which the receiver keeps room for. So a rank
// can always read its sockets, and one channel never holds up another.

#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gradwire/comm/link.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/range.hpp"

namespace gradwire::detail {

/// The messages of a lane that are not done yet.
template <class Byte>
class PendingMessages {
 public:
  /// Whether a message of that transfer, or of an earlier one, is among them.
  [[nodiscard]] bool owes(Ticket ticket) const {
    return !messages_.empty() && messages_.front().ticket <= ticket;
  }

 protected:
  struct Message {
    std::span<Byte> bytes;
    std::uint64_t begin;
    Ticket ticket;

    [[nodiscard]] std::uint64_t end() const { return begin + bytes.size(); }
  };

  void add(std::span<Byte> bytes, Ticket ticket) {
    messages_.reserve(64);  // How many wait at once depends on timing, which should not make a step allocate.
    messages_.push_back({bytes, end_, ticket});
    end_ += bytes.size();
  }

  /// The rest of the message in which `offset` lies.
  [[nodiscard]] std::span<Byte> from(std::uint64_t offset) const {
    const Message& message = *std::ranges::upper_bound(messages_, offset, {}, &Message::end);
    return message.bytes.subspan(offset - message.begin);
  }

  void drop_before(std::uint64_t offset) {
    messages_.erase(messages_.begin(), std::ranges::upper_bound(messages_, offset, {}, &Message::end));
  }

  /// The offset behind the last message.
  [[nodiscard]] std::uint64_t end() const { return end_; }

 private:
  std::vector<Message> messages_;
  std::uint64_t end_ = 0;
};

class Outbox : public PendingMessages<const std::byte> {
 public:
  explicit Outbox(std::size_t allowance) : allowance_(allowance) {}

  using PendingMessages::add;

  /// What may be sent now. It begins at `sent`.
  [[nodiscard]] std::span<const std::byte> next(std::size_t most) const {
    if (is_empty()) return {};
    const std::span<const std::byte> rest = from(sent_);
    return rest.first(std::min({rest.size(), most, credit_ + allowance_ - sent_}));
  }

  void advance(std::size_t bytes) { drop_before(sent_ += bytes); }
  void take_credit(std::uint64_t offset) { credit_ = std::max(credit_, offset); }
  [[nodiscard]] std::uint64_t sent() const { return sent_; }
  [[nodiscard]] bool is_empty() const { return sent_ == end(); }

 private:
  std::size_t allowance_;
  std::uint64_t sent_ = 0, credit_ = 0;
};

/// Bytes go straight to the memory of their receive. Those that come before it wait in a ring.
class Inbox : public PendingMessages<std::byte> {
 public:
  explicit Inbox(std::size_t allowance) : allowance_(allowance), ring_(nullptr, Unmap{allowance}) {}

  /// Returns the credit that the sender should now hear of, if any.
  std::optional<std::uint64_t> expect(std::span<std::byte> bytes, Ticket ticket) {
    const std::uint64_t begin = end();
    add(bytes, ticket);
    // What has not come yet is copied too, and overwritten when it comes.
    for (std::uint64_t at = begin, last = std::min(end(), highest_); at < last;) {
      const std::span<const std::byte> early = in_ring(at, last - at);
      copy_into(early, bytes.subspan(at - begin));
      at += early.size();
    }
    if (highest_ <= end())
      ring_start_ = end();  // So the ring's pages are touched only as far as it ever fills.
    drop_before(complete_);
    if (end() - credit_ < allowance_ / 4) return std::nullopt;
    return credit_ = end();
  }

  /// Where the first of these bytes belong. It is empty if the sender had no right to send them.
  std::span<std::byte> place_for(std::uint64_t offset, std::size_t length) {
    if (offset < complete_ || offset + length > credit_ + allowance_ || ahead_.size() > most_runs) return {};
    if (offset >= end()) return in_ring(offset, length);
    const std::span<std::byte> rest = from(offset);
    return rest.first(std::min(rest.size(), length));
  }

  /// After bytes have been written to their place.
  void note_arrival(std::uint64_t offset, std::size_t length) {
    Range run{offset, offset + length};
    highest_ = std::max(highest_, run.end);
    const auto first = std::ranges::lower_bound(ahead_, run.begin, {}, &Range::end);
    const auto last = std::ranges::upper_bound(ahead_, run.end, {}, &Range::begin);
    if (first != last) run = {std::min(run.begin, first->begin), std::max(run.end, std::prev(last)->end)};
    const auto place = ahead_.erase(first, last);
    if (run.begin <= complete_) return drop_before(complete_ = std::max(complete_, run.end));
    ahead_.insert(place, run);
  }

  /// Whether frames overtake each other depends on timing, which should not make a step allocate.
  void prepare_for_overtaking() { ahead_.reserve(256); }

  /// Whether bytes have come for which there is no receive yet.
  [[nodiscard]] bool has_mail() const { return complete_ > end(); }

 private:
  static constexpr std::size_t most_runs = 1 << 16;

  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* memory) const { munmap(memory, bytes); }
  };

  std::span<std::byte> in_ring(std::uint64_t offset, std::size_t length) {
    if (!ring_) {
      void* const memory = mmap(nullptr, allowance_, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (memory == MAP_FAILED) throw Error("there is no memory left for messages.");
      madvise(memory, allowance_, MADV_NOHUGEPAGE);  // Most rings only ever hold a few bytes.
      ring_.reset(static_cast<std::byte*>(memory));
    }
    const std::size_t at = (offset - ring_start_) % allowance_;
    return {ring_.get() + at, std::min(length, allowance_ - at)};
  }

  std::size_t allowance_;
  std::unique_ptr<std::byte, Unmap> ring_;
  std::uint64_t ring_start_ = 0;  ///< The offset that lies at the start of the ring.
  std::uint64_t complete_ = 0;    ///< All before it has come.
  std::uint64_t highest_ = 0;     ///< Nothing from it on has come.
  std::uint64_t credit_ = 0;
  std::vector<Range> ahead_;  ///< The runs that have come beyond `complete_`, in order.
};

}  // namespace gradwire::detail
