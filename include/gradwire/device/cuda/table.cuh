#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

#include "gradwire/core/range.hpp"
#include "gradwire/device/cuda/stream.cuh"

namespace gradwire::detail {

struct PageKernel {
  uint4 words[32];  // NOLINT(*-c-arrays)
  uint4* to;
  std::size_t count;

  __device__ void operator()(Grid /*grid*/) const {
    for (unsigned i = threadIdx.x; i < count; i += block_threads) to[i] = words[i];
  }
};

/// Fills a table in the GPU's memory with entries that travel as kernel arguments. The launch takes a copy,
/// so the host neither waits nor keeps a pinned buffer alive, as it would for cudaMemcpyAsync.
template <class Entry>
  requires std::is_trivially_copyable_v<Entry>
class TableWriter {
 public:
  static constexpr std::size_t bytes_for(std::size_t entries) {
    return round_up(entries * sizeof(Entry), sizeof(uint4));
  }

  /// `room` has `bytes_for` all entries.
  TableWriter(const Stream& stream, std::span<std::byte> room) : stream_(stream), table_(room.data()) {
    page_.to = reinterpret_cast<uint4*>(room.data());
  }

  void add(const Entry& entry) {
    for (std::span<const std::byte> rest = std::as_bytes(std::span(&entry, 1)); !rest.empty();) {
      const std::size_t taken = std::min(rest.size(), sizeof page_.words - filled_);
      std::memcpy(reinterpret_cast<std::byte*>(page_.words) + filled_, rest.data(), taken);
      rest = rest.subspan(taken);
      filled_ += taken;
      if (filled_ == sizeof page_.words) send();
    }
  }

  const Entry* finish() {
    if (filled_ > 0) send();
    return reinterpret_cast<const Entry*>(table_);
  }

 private:
  void send() {
    page_.count = ceil_div(filled_, sizeof(uint4));
    stream_.launch(1, page_);
    page_.to += page_.count;
    filled_ = 0;
  }

  const Stream& stream_;
  std::byte* table_;
  PageKernel page_{};
  std::size_t filled_ = 0;
};

}  // namespace gradwire::detail
