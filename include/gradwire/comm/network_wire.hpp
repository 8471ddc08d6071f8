#pragma once

#include <optional>
#include <span>
#include <string>

#include "gradwire/comm/link.hpp"

namespace gradwire::detail {

/// A wire whose messages travel from their start on, with the calls that let it work beside shared memory.
class NetworkWire : public Wire {
 public:
  /// As `start`, on any lane.
  virtual Ticket enqueue(Lane lane, std::span<const Send> sends, std::span<const Receive> receives) = 0;
  [[nodiscard]] virtual bool has_mail(Lane lane, int peer) = 0;
  /// Lets a moment pass in a wait for `peer`, unless there is news that makes the wait hopeless.
  virtual void idle(int peer, Deadline& deadline) = 0;
  /// Why the channel has failed, or `peer` will send nothing more. It also moves messages along.
  virtual std::optional<std::string> news_of(int peer) = 0;
  /// Gives up all messages, for good. From then on no thread touches their memory.
  virtual void withdraw() = 0;
  /// Throws if the world has ended, or this is a child of `fork`.
  virtual void require_open() const = 0;

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) final {
    finish(enqueue(lane, sends, receives), deadline);
  }

  Ticket start(std::span<const Send> sends, std::span<const Receive> receives, Deadline& /*deadline*/) final {
    return enqueue(Lane::collective, sends, receives);
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) final {
    for (;; idle(Deadline::any_rank, deadline)) {
      for (const int peer : peers) {
        if (has_mail(lane, peer)) return peer;
      }
    }
  }

  [[nodiscard]] bool sends_early() const final { return true; }
};

}  // namespace gradwire::detail
