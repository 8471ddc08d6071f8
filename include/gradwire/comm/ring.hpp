#pragma once

#include <memory>
#include <span>
#include <string>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/batching_wire.hpp"

namespace gradwire {
namespace detail {

/// A user's transport as a link. It knows nothing of hosts, so each rank counts as one.
template <Transport T>
class TransportLink final : public Link {
 public:
  explicit TransportLink(T& transport) : transport_(transport) {
    if (rank() < 0 || rank() >= size()) {
      throw InvalidArgument(text("a transport says that it is rank ", rank(), " of ", size(), "."));
    }
  }

  [[nodiscard]] int rank() const override { return static_cast<int>(transport_.rank()); }
  [[nodiscard]] int size() const override { return static_cast<int>(transport_.size()); }
  [[nodiscard]] int host_of(int rank) const override { return rank; }

  std::unique_ptr<Wire> open(int id, std::span<const int> /*members*/, Deadline& /*deadline*/) override {
    return std::make_unique<BatchingWire>(std::make_unique<TransportWire>(transport_, id), memory_);
  }

 private:
  class TransportWire final : public Wire {
   public:
    TransportWire(T& transport, int id) : transport_(transport), id_(id) {}

    void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                  Deadline& deadline) override {
      transport_.transfer(id_ * lane_count + static_cast<int>(lane), sends, receives, deadline);
    }

    /// A transport has no way to pass the news on. The other ranks run into their deadlines.
    void fail(const std::string& /*cause*/) override {}

   private:
    T& transport_;
    int id_;
  };

  T& transport_;
  HostMemory memory_;
};

}  // namespace detail

/// Collectives in which each rank sends data to the next rank alone: reduce-scatter, then all-gather. It
/// suits networks where many flows at once do worse than one.
class Ring : public AnyBackend {
 public:
  /// Runs over the messages of `world`, with its options. All ranks call this together.
  explicit Ring(AnyBackend& world)
      : AnyBackend(world.channel().open("Ring", 0, 0, std::make_unique<detail::RingRoute>())) {}

  /// Runs over a user's transport, which must outlive it and serve no other `Ring`.
  template <Transport T>
  explicit Ring(T& transport, const BackendOptions& options = {})
      : AnyBackend(detail::Channel::of_world(std::make_shared<detail::TransportLink<T>>(transport),
                                             std::make_unique<detail::RingRoute>(),
                                             detail::WaitPolicy(options))) {}
};

}  // namespace gradwire
