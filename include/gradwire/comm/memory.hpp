#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/reduction.hpp"

namespace gradwire::detail {

/// What a collective's algorithm needs of the memory in which its data lies.
class Memory {
 public:
  virtual ~Memory() = default;

  [[nodiscard]] virtual Buffer<std::byte> allocate(std::size_t bytes) const = 0;
  virtual void copy(std::span<const std::byte> from, std::span<std::byte> to) const = 0;
  /// As `Reduction::Fold`.
  virtual void fold(const Reduction& reduction, std::span<const Term> terms, int ranks,
                    std::span<std::byte> out) const = 0;
  /// The length of a message that is worth a round of its own.
  [[nodiscard]] virtual std::size_t chunk_bytes(Reach reach) const = 0;

  /// Runs `work`, which touches nothing that other lanes write. A GPU holds its kernels back until `flush`,
  /// and then launches them together with those of the other lanes.
  virtual void in_lane(FunctionRef<void()> work) const { work(); }
  virtual void flush() const {}
};

/// Long enough to hide latency, and short enough that `at_once` chunks take little memory.
inline std::size_t chunk_bytes(const Memory& memory, Reach reach, std::size_t at_once) {
  const std::size_t chunk = memory.chunk_bytes(reach);
  const std::size_t together = reach == Reach::network ? 2 * chunk : 8 * chunk;
  return round_up(std::clamp(together / std::max<std::size_t>(at_once, 1), chunk / 16, chunk), cache_line);
}

class HostMemory final : public Memory {
 public:
  [[nodiscard]] Buffer<std::byte> allocate(std::size_t bytes) const override {
    return allocate_on_host<std::byte>(bytes);
  }
  void copy(std::span<const std::byte> from, std::span<std::byte> to) const override { Host::copy(from, to); }
  void fold(const Reduction& reduction, std::span<const Term> terms, int ranks,
            std::span<std::byte> out) const override {
    reduction.fold(terms, ranks, out);
  }
  /// Through shared memory, a chunk should stay in the cache.
  [[nodiscard]] std::size_t chunk_bytes(Reach reach) const override {
    return reach == Reach::network ? 1 << 20 : 256 << 10;
  }
};

}  // namespace gradwire::detail
