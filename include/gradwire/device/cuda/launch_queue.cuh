#pragma once

// One launch for many tensors. Work that is independent is queued in lanes, and the kernels of one type that
// the lanes have at the same point are then launched together, with their arguments as a table.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/range.hpp"
#include "gradwire/device/cuda/runtime.cuh"

namespace gradwire::detail {

/// All GPUs and drivers that CUDA 13 supports take the longer arguments.
inline constexpr std::size_t most_argument_bytes = CUDART_VERSION >= 13000 ? 32764 : 4096;

/// A kernel of one block that adds to its `total`, which others of its launch may share.
template <class K>
concept AddsToTotal = requires(const K kernel) { *kernel.total += 1.0; };

/// Several kernels of one type. Their blocks are numbered one after another, and each looks up whose it is.
/// The table travels as the launch's arguments, so the host neither waits nor keeps a pinned buffer alive.
template <Kernel K>
struct MergedKernel {
  static constexpr std::size_t capacity =
      std::clamp<std::size_t>((most_argument_bytes - 64) / (sizeof(K) + sizeof(unsigned)), 1, 256);

  alignas(K) std::byte kernels[capacity * sizeof(K)];  // NOLINT(*-c-arrays)
  unsigned first_blocks[capacity + 1];                 // NOLINT(*-c-arrays)
  unsigned count;

  [[nodiscard]] GRADWIRE_INLINE const K& at(unsigned i) const {
    return reinterpret_cast<const K*>(kernels)[i];
  }

  __device__ void operator()(Grid grid) const {
    if constexpr (AddsToTotal<K>) {
      add_in_order(grid.block);
    } else {
      unsigned low = 0;
      for (unsigned high = count; high - low > 1;) {
        const unsigned middle = (low + high) / 2;
        (first_blocks[middle] <= grid.block ? low : high) = middle;
      }
      at(low)(Grid{grid.block - first_blocks[low], first_blocks[low + 1] - first_blocks[low]});
    }
  }

  /// The block of the first kernel with some total runs all that have it, so sums are the same every time.
  __device__ void add_in_order(unsigned own) const {
    for (unsigned i = 0; i < count; ++i) {
      if (at(i).total != at(own).total) continue;
      if (i < own) return;
      at(i)(Grid{0, 1});
    }
  }
};

/// Kernels that have been held back, as a list of launches. Each lane's kernels keep their order.
class LaunchQueue {
 public:
  [[nodiscard]] bool in_lane() const { return !forks_.empty(); }
  [[nodiscard]] bool empty() const { return order_.empty(); }

  /// Lanes begin here. They follow all that is held already, unless they are `independent` of that.
  void fork(bool independent) {
    if (!in_lane()) next_ = independent ? 0 : order_.size();
    forks_.push_back({next_, next_});
  }

  void next_lane() {
    forks_.back().end = std::max(forks_.back().end, next_);
    next_ = forks_.back().begin;
  }

  /// What comes next follows all lanes of the last fork.
  void join() {
    next_ = std::max(forks_.back().end, next_);
    forks_.pop_back();
  }

  /// The kernel joins the first launch of its type that comes after the lane's last kernel.
  template <Kernel K>
  void add(unsigned blocks, const K& kernel) {
    Launch& launch = next_launch_of(&launch_all<K>);
    launch.blocks.push_back(blocks);
    launch.kernels.resize(launch.blocks.size() * sizeof kernel);
    std::memcpy(&launch.kernels[launch.kernels.size() - sizeof kernel], &kernel, sizeof kernel);
  }

  /// On a stream of the current GPU. Lanes that are open go on after it.
  void flush(cudaStream_t stream) try {
    for (const std::size_t index : order_) launches_[index].run(launches_[index], stream);
    clear();
  } catch (...) {
    clear();
    throw;
  }

  void clear() {
    order_.clear();
    std::ranges::fill(forks_, Range{});
    next_ = 0;
  }

 private:
  struct Launch {
    using Run = void (*)(const Launch&, cudaStream_t);

    Run run = nullptr;  ///< It also tells the kernels' type.
    std::vector<unsigned> blocks;
    std::vector<std::byte> kernels;
  };

  template <Kernel K>
  static void launch_all(const Launch& launch, cudaStream_t stream) {
    using Merged = MergedKernel<K>;
    for (std::size_t i = 0; i * Merged::capacity < launch.blocks.size(); ++i) {
      const Range part = Range{0, launch.blocks.size()}.chunk(i, Merged::capacity);
      Merged merged{};
      std::memcpy(merged.kernels, &launch.kernels[part.begin * sizeof(K)], part.size() * sizeof(K));
      for (const unsigned blocks : part.of(std::span(launch.blocks))) {
        merged.first_blocks[merged.count + 1] = merged.first_blocks[merged.count] + blocks;
        ++merged.count;
      }
      if (merged.count == 1) {
        launch_on(stream, merged.first_blocks[1], merged.at(0));
      } else if constexpr (Merged::capacity > 1) {
        launch_on(stream, merged.first_blocks[merged.count], merged);
      }
    }
  }

  Launch& next_launch_of(Launch::Run run) {
    std::size_t place = next_;
    while (place < order_.size() && launches_[order_[place]].run != run) ++place;
    if (place == order_.size()) insert(place = next_, run);
    next_ = place + 1;
    return launches_[order_[place]];
  }

  /// Launches are reused with their memory, so a step that repeats the last allocates nothing.
  void insert(std::size_t place, Launch::Run run) {
    if (launches_.size() == order_.size()) launches_.emplace_back();
    Launch& launch = launches_[order_.size()];
    launch.run = run;
    launch.blocks.clear();
    order_.insert(order_.begin() + static_cast<std::ptrdiff_t>(place), order_.size());
    for (Range& fork : forks_) fork.end += fork.end > place ? 1 : 0;
  }

  std::vector<Launch> launches_;
  std::vector<std::size_t> order_;  ///< Indices of `launches_`. What follows are places in this.
  std::vector<Range> forks_;        ///< Where the lanes of each begin, and where those so far have ended.
  std::size_t next_ = 0;            ///< The first that the present lane may use.
};

}  // namespace gradwire::detail
