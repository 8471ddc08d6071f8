#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>

#include "gradwire/comm/transport/tcp/mesh.hpp"
#include "gradwire/core/packet.hpp"

namespace gradwire::detail {

/// What two processes of a swarm send each other outside any membership.
struct Letter {
  enum class Kind : std::uint64_t {
    application,  ///< To a sponsor: the applicant's settings, or nothing from one that wants to be a founder.
    refusal,      ///< The run's settings, which differ.
    snapshot,     ///< The state at some step.
    record,       ///< A step since then.
    digest,       ///< The members wait. It has their small state, and hashes of the rest.
    wants,        ///< The answer: the keys whose hashes differ.
    patch,        ///< That state.
    receipt,      ///< A snapshot, a record, a patch or a bequest has been taken.
    bequest,      ///< From a member that has left.
  };

  Kind kind;
  Packet body{};
};

/// Carries letters of any length to and from one peer, in order, on channel 0. No call waits.
class Courier {
 public:
  Courier(Mesh& mesh, int peer) : mesh_(&mesh), with_(mesh.conversation(peer, 0)) {}

  void send(Letter letter) {
    const std::uint64_t length = letter.body.bytes().size();
    Parcel& parcel =
        outgoing_.emplace_back(Parcel{{letter.kind, length}, std::move(letter.body), ++tickets_});
    mesh_->send(*with_, Lane::direct, std::as_bytes(std::span(&parcel.head, 1)), parcel.ticket);
    if (length > 0)
      mesh_->send(*with_, Lane::direct, std::as_bytes(std::span(parcel.body.bytes())), parcel.ticket);
  }

  /// Returns the next letter once it has come whole.
  std::optional<Letter> poll() {
    Conversation::Flow& flow = (*with_)[Lane::direct];
    while (!outgoing_.empty() && !flow.out.owes(outgoing_.front().ticket)) outgoing_.pop_front();
    if (!incoming_) {
      if (!flow.in.has_mail()) return std::nullopt;
      expect(std::as_writable_bytes(std::span(&incoming_.emplace().head, 1)));
      has_head_ = false;
    }
    if (!flow.in.owes(tickets_) && !std::exchange(has_head_, true)) {
      incoming_->body.bytes().resize(incoming_->head.length);
      expect(std::as_writable_bytes(std::span(incoming_->body.bytes())));
    }
    if (flow.in.owes(tickets_)) return std::nullopt;
    Letter letter{incoming_->head.kind, std::move(incoming_->body)};
    incoming_.reset();
    return letter;
  }

  /// The bytes that have gone either way.
  [[nodiscard]] std::uint64_t moved() const { return with_->moved; }

 private:
  struct Parcel {
    struct Head {
      Letter::Kind kind;
      std::uint64_t length;
    } head;
    Packet body;
    Ticket ticket;
  };

  void expect(std::span<std::byte> bytes) {
    if (!bytes.empty()) mesh_->receive(*with_, Lane::direct, bytes, ++tickets_);
  }

  Mesh* mesh_;
  Conversation* with_;
  std::deque<Parcel> outgoing_;
  std::optional<Parcel> incoming_;
  bool has_head_ = false;
  Ticket tickets_ = 0;
};

}  // namespace gradwire::detail
