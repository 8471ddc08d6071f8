#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "gradwire/core/device.hpp"
#include "gradwire/device/cuda/blocks.cuh"
#include "gradwire/device/cuda/low_rank.cuh"
#include "gradwire/device/cuda/map.cuh"
#include "gradwire/device/cuda/select.cuh"
#include "gradwire/device/cuda/side_stream.cuh"
#include "gradwire/device/cuda/tile_select.cuh"
#include "gradwire/device/loop_checks.hpp"

namespace gradwire {
namespace detail {

template <>
struct Canonical<__half> {
  using type = Half;
};
template <>
struct Canonical<__nv_bfloat16> {
  using type = BFloat16;
};

struct StoreWord {
  std::uint32_t word;
  std::uint32_t* to;

  GRADWIRE_INLINE void operator()() const { *to = word; }
};

/// The GPU whose memory this is, or nothing for the host's. Managed memory counts as `own`.
inline std::optional<int> gpu_of(const std::byte* memory, int own) {
  const GpuScope scope(own);
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, memory), "say where some memory is");
  if (attributes.type == cudaMemoryTypeManaged) return own;
  if (attributes.type == cudaMemoryTypeDevice) return attributes.device;
  return std::nullopt;
}

}  // namespace detail

/// 0 also where there is no driver.
inline int gpu_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

/// A GPU and a stream as a device. It has the calls of `Host`, with the same contracts, for spans of the
/// GPU's memory. They queue their work on the stream, and only those that return something to the host wait
/// for it.
///
/// One thread at a time uses an object. Copies share the stream and nothing else of note.
class Cuda {
 public:
  /// The current GPU, with its default stream.
  Cuda() : Cuda(nullptr) {}

  /// The current GPU, with one of its streams.
  explicit Cuda(cudaStream_t stream)
      : stream_(stream), stray_(std::make_shared<Stray>(stream_.allocate_pinned<std::uint64_t>(1))) {
    (*stray_)[0] = 0;
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.handle(); }
  [[nodiscard]] int ordinal() const { return stream_.gpu(); }

  /// Waits for all that is queued on the stream, and throws what went wrong there.
  void wait() const {
    stream_.wait();
    check();
  }

  template <Element T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count) const {
    return stream_.allocate<T>(count);
  }

  template <Element T>
  [[nodiscard]] detail::Lease<T> scratch(std::size_t count) const {
    return stream_.scratch<T>(count);
  }

  void copy(std::span<const std::byte> from, std::span<std::byte> to) const {
    if (from.data() == to.data()) return;
    detail::require_room(to.size(), from.size());
    if (!detail::overlap(from, to.first(from.size()))) return stream_.copy_within(from, to.data());
    const auto between = scratch<std::byte>(from.size());
    stream_.copy_within(from, between.span().data());
    stream_.copy_within(between.span(), to.data());
  }

  void fill(std::span<std::byte> bytes, std::byte value) const { stream_.fill(bytes, value); }
  void zero(std::span<std::byte> bytes) const { fill(bytes, std::byte{0}); }

  void upload(std::span<const std::byte> from, std::span<std::byte> to) const {
    detail::require_room(to.size(), from.size());
    if (from.data() != to.data()) stream_.copy(from, to.data());
    wait();
  }
  void download(std::span<const std::byte> from, std::span<std::byte> to) const { upload(from, to); }

  [[nodiscard]] std::uint32_t read(const std::uint32_t* from) const { return fetch(from); }
  void write(std::uint32_t word, std::uint32_t* to) const { once(detail::StoreWord{word, to}); }

  template <Real T = float, class F, detail::Floating... E>
  void for_each(const F& formula, std::span<E>... arrays) const {
    auto loop = detail::loop_of<T>(formula, arrays...);
    stream_.launch(stream_.blocks_for(loop.tiles()), detail::ForEachKernel<decltype(loop)>{loop});
  }

  template <Real T = float, class F, detail::Floating... E>
  [[nodiscard]] double sum(const F& formula, std::span<E>... arrays) const {
    const auto total = scratch<double>(1);
    zero(std::as_writable_bytes(total.span()));
    accumulate<T>(total.span().data(), formula, arrays...);
    return fetch(total.span().data());
  }

  template <Real T = float, class F, detail::Floating... E>
  void accumulate(double* total, const F& formula, std::span<E>... arrays) const {
    auto loop = detail::loop_of<T>(formula, arrays...);
    const unsigned blocks = stream_.blocks_for(loop.tiles(), 32);
    if (blocks == 0) return;
    const auto terms = scratch<double>(blocks);
    stream_.launch(blocks, detail::SumKernel<decltype(loop)>{loop, terms.span().data()});
    stream_.launch(1, detail::TotalKernel{terms.span().data(), blocks, total});
  }

  void select_largest(std::span<const float> values, std::span<std::uint32_t> indices,
                      std::span<float> kept) const {
    const std::size_t k = detail::common_length(indices.size(), kept.size());
    if (k == 0) return;
    detail::require_room(values.size(), k);
    detail::GpuSelector(stream_).largest(values, {indices.data(), kept.data(), k});
  }

  void select_largest_by_tile(std::span<const float> values, std::size_t length, std::size_t k,
                              std::span<std::uint32_t> indices, std::span<float> kept) const {
    const auto job = detail::TileSelection::checked(values, length, k, indices, kept);
    stream_.launch(stream_.blocks_for(job.tiles()), detail::TileSelectKernel{job});
  }

  [[nodiscard]] std::size_t select_at_least(std::span<const float> values, float least,
                                            std::span<std::uint32_t> indices, std::span<float> kept) const {
    detail::require_room(std::min(indices.size(), kept.size()), values.size());
    if (values.empty()) return 0;
    const auto count = scratch<std::uint32_t>(1);
    detail::GpuSelector(stream_).at_least(values, detail::least_key(least),
                                          {indices.data(), kept.data(), values.size(), count.span().data()});
    return read(count.span().data());
  }

  /// An index out of range is not used, and becomes an error at the next wait.
  void scatter_add(std::span<const std::uint32_t> indices, std::span<const float> values, float factor,
                   std::span<float> sums) const {
    const std::size_t count = detail::common_length(indices.size(), values.size());
    detail::require_room(sums.size(), count);
    stream_.launch(
        stream_.blocks_for(detail::ceil_div(count, detail::block_threads)),
        detail::ScatterAddKernel{
            {values.data(), indices.data(), count}, factor, sums.data(), sums.size(), stray_->data()});
  }

  template <std::invocable F>
  void once(const F& action) const {
    stream_.launch(1, detail::OnceKernel<F>{action});
  }

  template <std::invocable<std::size_t> F>
  void for_indices(std::size_t count, const F& action) const {
    stream_.launch(stream_.blocks_for(detail::ceil_div(count, detail::block_threads)),
                   detail::IndicesKernel<F>{action, count});
  }

  // For gradwire's own use.

  template <detail::BlockFormat F>
  void encode_blocks(std::span<const float> values, std::span<std::byte> message, std::uint64_t seed) const {
    stream_.launch(stream_.blocks_for(detail::Quad<F>::tiles(values.size())),
                   detail::EncodeBlocksKernel<F>{values.data(), values.size(),
                                                 detail::elements_in<std::uint32_t>(message).data(), seed});
  }

  template <detail::BlockFormat F>
  void add_blocks(std::span<const std::byte> message, float factor, std::span<float> sums) const {
    expand_blocks<F>(message, factor, sums, false);
  }

  template <detail::BlockFormat F>
  void decode_blocks(std::span<const std::byte> message, std::span<float> values) const {
    expand_blocks<F>(message, 1, values, true);
  }

  static constexpr std::string_view name = "the GPU";
  /// So many floats make a launch worth its cost.
  static constexpr std::size_t tile_length = 4 << 20;

  /// A GPU's threads are inside its launches, so it has only one share.
  static std::size_t threads() { return 1; }
  template <class Work>
  void in_parallel(std::size_t count, const Work& work) {
    work(*this, detail::Range{0, count});
  }

  void side_by_side(std::size_t count, detail::FunctionRef<void(std::size_t)> work) const {
    stream_.side_by_side(count, work);
  }

  void make_current() const { detail::check_cuda(cudaSetDevice(ordinal()), "choose the GPU"); }

  [[nodiscard]] const detail::Stream& queue() const { return stream_; }
  /// This object's cuBLAS handle, from its first product on.
  [[nodiscard]] std::shared_ptr<void>& blas() const { return stream_.library_handle(); }

  [[nodiscard]] int architecture() const {
    return 10 * stream_.attribute(cudaDevAttrComputeCapabilityMajor) +
           stream_.attribute(cudaDevAttrComputeCapabilityMinor);
  }

  [[nodiscard]] bool holds(std::span<const std::byte> bytes) const {
    return detail::gpu_of(bytes.data(), ordinal()) == ordinal();
  }

  /// Throws what a kernel has found wrong so far, once.
  void check() const {
    volatile std::uint64_t& stray = (*stray_)[0];
    const std::uint64_t found = stray;
    if (found == 0) return;
    stray = 0;
    detail::refuse_index(static_cast<std::uint32_t>(found), found >> 32U);
  }

  void find_left(const Factored& m) const {
    stream_.launch(stream_.blocks_for(m.rows), detail::FindLeftKernel{m});
  }
  void find_right(const Factored& m) const {
    const std::size_t slab_rows = std::max<std::size_t>(64, 8 * m.rank);
    const std::size_t slabs = detail::ceil_div(m.rows, slab_rows);
    const std::size_t length = m.rank * m.columns;
    const auto partial = scratch<float>(slabs * length);
    for_indices(slabs * m.columns, detail::SlabProducts{m, slab_rows, partial.span().data()});
    for_indices(length, detail::SumSlabs{partial.span().data(), slabs, length, m.right});
  }
  void expand(const Factored& m) const { for_indices(m.rows * m.columns, detail::ExpandElement{m}); }

  void orthonormalize(float* vectors, std::size_t count, std::size_t length) const {
    stream_.launch(1, detail::OrthonormalizeKernel{{vectors, count, length}});
  }

  template <Real T, class F, detail::Floating... E>
  void for_each_if(const F& formula, std::span<E>... arrays) const {
    auto loop = detail::loop_of<T>(formula, arrays...);
    stream_.launch(stream_.blocks_for(loop.tiles()), detail::ForEachIfKernel<decltype(loop)>{loop});
  }

  GRADWIRE_COLD [[nodiscard]] Cuda for_one_sync() const {
    Cuda copy = *this;
    copy.stream_ = stream_.for_one_sync();
    return copy;
  }

  struct SideStream : detail::SideStream {
    SideStream(const Cuda& gpu, std::size_t marks) : detail::SideStream(gpu.stream_, marks) {}
  };

  class Timer {
   public:
    explicit Timer(const Cuda& gpu)
        : start_(gpu.stream_, cudaEventDefault), stop_(gpu.stream_, cudaEventDefault) {}

    void start() { start_.record(); }
    void stop() { stop_.record(); }
    [[nodiscard]] double seconds() const { return stop_.pending() ? 0 : stop_.seconds_since(start_); }

   private:
    detail::Event start_, stop_;
  };

  template <class T>
  class Readback {
   public:
    explicit Readback(const Cuda& gpu)
        : stream_(gpu.stream_), pinned_(stream_.allocate_pinned<std::byte>(sizeof(T))), arrived_(stream_) {}

    void request(const T* from) {
      stream_.copy(std::as_bytes(std::span(from, 1)), pinned_.data());
      arrived_.record();
    }
    [[nodiscard]] bool pending() const { return arrived_.pending(); }
    [[nodiscard]] T value() const { return detail::elements_in<T>(pinned_.span())[0]; }

   private:
    detail::Stream stream_;
    Buffer<std::byte> pinned_;
    detail::Event arrived_;
  };

 private:
  using Stray = Buffer<std::uint64_t>;

  template <detail::BlockFormat F>
  void expand_blocks(std::span<const std::byte> message, float factor, std::span<float> sums,
                     bool overwrites) const {
    stream_.launch(stream_.blocks_for(detail::Quad<F>::tiles(sums.size())),
                   detail::AddBlocksKernel<F>{detail::elements_in<const std::uint32_t>(message).data(),
                                              factor, sums.data(), sums.size(), overwrites});
  }

  template <Element T>
  T fetch(const T* from) const {
    T value{};
    download(std::as_bytes(std::span(from, 1)), std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  detail::Stream stream_;
  std::shared_ptr<Stray> stray_;  ///< See `ScatterAddKernel`.
};

}  // namespace gradwire
