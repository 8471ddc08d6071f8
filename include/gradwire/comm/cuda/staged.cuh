#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/batching_wire.hpp"
#include "gradwire/comm/cuda/accelerator.cuh"

namespace gradwire {
namespace detail {

/// Carries a GPU's data over a host's wire, through pinned memory. Messages go in pieces, and two sets of
/// buffers take turns, so that the next piece leaves the GPU while this one is on the wire.
class StagedWire final : public Wire {
 public:
  StagedWire(const Stream& stream, Group& host)
      : stream_(stream),
        host_(host.wire()),
        peers_(static_cast<std::size_t>(std::max(1, host.size() - 1))),
        piece_bytes_(round_up(std::clamp<std::size_t>((8 << 20) / peers_, 64 << 10, 4 << 20), cache_line)),
        copied_{Event(stream), Event(stream)} {
    sends_.reserve(peers_);
    receives_.reserve(peers_);
  }

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    if (pinned_.empty()) pinned_ = stream_.allocate_pinned<std::byte>(4 * peers_ * piece_bytes_);
    const std::size_t longest = longest_of(sends, receives);

    copy_out(sends, 0);
    for (std::size_t round = 0; round * piece_bytes_ < longest; ++round) {
      if ((round + 1) * piece_bytes_ < longest) copy_out(sends, round + 1);
      // This also waits for the copies in that last read this round's buffers.
      for (deadline.renew(); copied_[round % 2].pending(); deadline.wait_for(Deadline::gpu))
        host_.heed_failure(deadline);
      move_pieces(lane, sends, receives, round, deadline);
      for (std::size_t i = 0; i < receives.size(); ++i) {
        const std::span<std::byte> to = piece(receives[i].bytes, round);
        stream_.copy(buffer(round, peers_ + i).first(to.size()), to.data());
      }
    }
  }

  [[nodiscard]] Reach reach() const override { return host_.reach(); }
  /// The channel tells the host's wire itself.
  void fail(const std::string& /*cause*/) override {}

 private:
  template <class Byte>
  [[nodiscard]] std::span<Byte> piece(std::span<Byte> message, std::size_t round) const {
    return Range{0, message.size()}.chunk(round, piece_bytes_).of(message);
  }

  /// Sends have the first places, and receives the rest.
  [[nodiscard]] std::span<std::byte> buffer(std::size_t round, std::size_t place) const {
    return pinned_.span().subspan((round % 2 * 2 * peers_ + place) * piece_bytes_, piece_bytes_);
  }

  /// An all-gather sends the same bytes to all, and they leave the GPU once.
  static std::size_t place_of(std::span<const Send> sends, std::size_t i) {
    const bool repeats =
        sends[i].bytes.data() == sends[0].bytes.data() && sends[i].bytes.size() == sends[0].bytes.size();
    return repeats ? 0 : i;
  }

  void copy_out(std::span<const Send> sends, std::size_t round) {
    for (std::size_t i = 0; i < sends.size(); ++i) {
      if (place_of(sends, i) == i) stream_.copy(piece(sends[i].bytes, round), buffer(round, i).data());
    }
    copied_[round % 2].record();
  }

  void move_pieces(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                   std::size_t round, Deadline& deadline) {
    sends_.clear();
    receives_.clear();
    for (std::size_t i = 0; i < sends.size(); ++i) {
      if (const std::size_t bytes = piece(sends[i].bytes, round).size(); bytes > 0)
        sends_.push_back({sends[i].peer, buffer(round, place_of(sends, i)).first(bytes)});
    }
    for (std::size_t i = 0; i < receives.size(); ++i) {
      if (const std::size_t bytes = piece(receives[i].bytes, round).size(); bytes > 0)
        receives_.push_back({receives[i].peer, buffer(round, peers_ + i).first(bytes)});
    }
    deadline.renew();
    host_.transfer(lane, sends_, receives_, deadline);
  }

  Stream stream_;
  Wire& host_;
  std::size_t peers_;
  std::size_t piece_bytes_;
  std::array<Event, 2> copied_;
  Buffer<std::byte> pinned_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
};

class StagedAccelerator final : public CudaAccelerator {
 public:
  using CudaAccelerator::CudaAccelerator;

  [[nodiscard]] std::unique_ptr<Wire> wire_beside(Collectives& host) const override {
    auto wire = std::make_unique<StagedWire>(gpu().queue(), host.group());
    if (wire->reach() != Reach::network) return wire;
    return std::make_unique<BatchingWire>(std::move(wire), *this);
  }
  [[nodiscard]] std::unique_ptr<Route> route_beside(Collectives& host) const override {
    return host.route().another();
  }
  [[nodiscard]] std::unique_ptr<Accelerator> another_on(const Cuda& gpu) const override {
    return std::make_unique<StagedAccelerator>(gpu);
  }
};

template <>
struct AcceleratorFor<Cuda> {
  GRADWIRE_COLD static std::unique_ptr<Accelerator> make(const Cuda& gpu, const Accelerator* present) {
    if (present == nullptr) return std::make_unique<StagedAccelerator>(gpu);
    const auto& backend = static_cast<const CudaAccelerator&>(*present);
    if (backend.gpu().queue() != gpu.queue()) {
      throw InvalidArgument(
          "the Parameters and the backend have different GPUs or streams. Make both from one "
          "gradwire::Cuda.");
    }
    return backend.another_on(gpu);
  }
};

}  // namespace detail

/// A host backend whose collectives also take a GPU's memory, which they stage through pinned memory. A sync
/// needs none: it does the same by itself for `Parameters` on a GPU.
class Staged : public AnyBackend {
 public:
  /// Runs over the messages of `world`, with its options. All ranks call this together.
  Staged(AnyBackend& world, const Cuda& gpu) : AnyBackend(world.channel().open("Staged", 0, 0)) {
    channel().attach(std::make_unique<detail::StagedAccelerator>(gpu));
  }
};

}  // namespace gradwire
