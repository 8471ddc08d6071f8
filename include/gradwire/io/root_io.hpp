#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "gradwire/comm/packets.hpp"

namespace gradwire::detail {

/// Runs all work on files on rank 0, so ranks need not share a file system. An error there becomes the same
/// error on every rank, and leaves their world usable.
class RootIo {
 public:
  RootIo(AnyBackend& world, std::string_view operation) : world_(&world), operation_(operation) {}

  /// Runs `work` on rank 0, unless earlier work has failed.
  void attempt(FunctionRef<void()> work) {
    if (world_->rank() != 0 || fault_ != Fault::none) return;
    try {
      work();
    } catch (const DamagedFile&) {
      note(Fault::damaged);
    } catch (const InvalidArgument&) {
      note(Fault::invalid);
    } catch (const std::exception&) {
      note(Fault::other);
    }
  }

  /// All ranks call this together. They get rank 0's `result`, or throw the error that rank 0 has met.
  /// Success without a result sends no data, and so costs one flight.
  Packet share_result(Packet result = {}) const {  // NOLINT(modernize-use-nodiscard)
    Packet packet;
    if (fault_ != Fault::none || !result.bytes().empty()) {
      packet.put(fault_);
      packet.put_all(fault_ != Fault::none ? cause_ : result.bytes());
    }
    packet = broadcast_packet(*world_, operation_, std::move(packet));
    if (packet.exhausted()) return {};
    const auto fault = packet.take<Fault>();
    std::string words = packet.take_all();
    if (fault == Fault::damaged) throw DamagedFile(words);
    if (fault == Fault::invalid) throw InvalidArgument(words);
    if (fault == Fault::other) throw Error(words);
    return Packet(std::move(words));
  }

 private:
  enum class Fault : std::uint8_t { none, damaged, invalid, other };

  void note(Fault fault) {
    fault_ = fault;
    cause_ = cause_of(std::current_exception());
  }

  AnyBackend* world_;
  std::string_view operation_;
  Fault fault_ = Fault::none;
  std::string cause_;
};

/// Runs `work` on rank 0, and throws its error on every rank. All ranks call this together.
inline void on_rank_0(AnyBackend& world, std::string_view operation, FunctionRef<void()> work) {
  RootIo root(world, operation);
  root.attempt(work);
  root.share_result();
}

}  // namespace gradwire::detail
