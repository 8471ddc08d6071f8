#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/memory.hpp"
#include "gradwire/core/algorithms.hpp"

namespace gradwire::detail {

/// Lets many rounds share one flight on a wire whose transfers block, such as a user's `Transport`. It only
/// notes the rounds that are started. When one is to be finished, it sends all of them as one message to each
/// peer. So all ranks of the channel must start and finish their rounds in the same order.
class BatchingWire final : public Wire {
 public:
  /// `memory` is where the messages lie, and must outlive this.
  BatchingWire(std::unique_ptr<Wire> inner, const Memory& memory)
      : inner_(std::move(inner)), memory_(&memory) {}

  /// It overtakes the rounds that are only noted, which it does on both of its ends.
  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    inner_->transfer(lane, sends, receives, deadline);
  }

  Ticket start(std::span<const Send> sends, std::span<const Receive> receives,
               Deadline& /*deadline*/) override {
    sends_.note(sends);
    receives_.note(receives);
    return ++started_;
  }

  void finish(Ticket ticket, Deadline& deadline) override {
    if (ticket <= finished_) return;
    finished_ = started_;
    sends_.join(*memory_);
    receives_.join(*memory_);
    sends_.for_each_copy(
        [&](const Send& send, std::span<std::byte> place) { memory_->copy(send.bytes, place); });
    deadline.renew();
    if (!sends_.joined.empty() || !receives_.joined.empty())
      inner_->transfer(Lane::collective, sends_.joined, receives_.joined, deadline);
    receives_.for_each_copy(
        [&](const Receive& in, std::span<std::byte> place) { memory_->copy(place, in.bytes); });
    sends_.noted.clear();
    receives_.noted.clear();
  }

  void fail(const std::string& cause) override { inner_->fail(cause); }

 private:
  /// The messages in one direction.
  template <class Message>
  struct Batch {
    struct Noted {
      Message message;
      std::size_t number;
      std::span<std::byte> place{};  ///< In `room`, unless it is the only message of its peer.
    };

    std::vector<Noted> noted;
    std::vector<Message> joined;  ///< One for each peer.
    Buffer<std::byte> room;

    void note(std::span<const Message> messages) {
      for (const Message& message : messages) noted.push_back({message, noted.size()});
    }

    void join(const Memory& memory) {
      heap_sort(noted, [](const Noted& a, const Noted& b) {
        return a.message.peer != b.message.peer ? a.message.peer < b.message.peer : a.number < b.number;
      });
      const auto shares_peer = [&](std::size_t i, std::size_t other) {
        return other < noted.size() && noted[other].message.peer == noted[i].message.peer;
      };
      const auto is_copied = [&](std::size_t i) { return shares_peer(i, i - 1) || shares_peer(i, i + 1); };
      std::size_t bytes = 0;
      for (std::size_t i = 0; i < noted.size(); ++i)
        bytes += is_copied(i) ? noted[i].message.bytes.size() : 0;
      if (room.size() < bytes) room = memory.allocate(2 * bytes);  // Sparse messages vary from step to step.
      joined.clear();
      for (std::size_t i = 0, at = 0; i < noted.size(); at += noted[i++].place.size()) {
        const Message& message = noted[i].message;
        if (is_copied(i)) noted[i].place = room.span().subspan(at, message.bytes.size());
        if (shares_peer(i, i - 1)) {
          joined.back().bytes = {joined.back().bytes.data(),
                                 joined.back().bytes.size() + message.bytes.size()};
        } else {
          joined.push_back(is_copied(i) ? Message{message.peer, noted[i].place} : message);
        }
      }
    }

    void for_each_copy(FunctionRef<void(const Message&, std::span<std::byte>)> use) const {
      for (const Noted& each : noted) {
        if (!each.place.empty()) use(each.message, each.place);
      }
    }
  };

  std::unique_ptr<Wire> inner_;
  const Memory* memory_;
  Batch<Send> sends_;
  Batch<Receive> receives_;
  Ticket started_ = 0, finished_ = 0;
};

}  // namespace gradwire::detail
