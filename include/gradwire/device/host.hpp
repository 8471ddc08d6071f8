#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/device/host_blocks.hpp"
#include "gradwire/device/host_low_rank.hpp"
#include "gradwire/device/host_map.hpp"
#include "gradwire/device/host_select.hpp"
#include "gradwire/device/loop_checks.hpp"
#include "gradwire/device/scratch.hpp"
#include "gradwire/device/thread_pool.hpp"
#include "gradwire/device/tiles.hpp"

namespace gradwire {

/// The CPU as a device. Its loops run on the calling thread, in SIMD, and need no -march flag. A sync deals
/// the tiles of its passes out to several threads, each with a `Host` of its own.
class Host {
 public:
  Host() = default;

  explicit Host(Isa isa) : isa_(isa) {
    if (isa != Isa::portable && isa != best_isa()) {
      throw InvalidArgument(detail::text("this processor does not run ", to_string(isa), ". Its best is ",
                                         to_string(best_isa()), "."));
    }
  }

  [[nodiscard]] Isa isa() const { return isa_; }

  /// Memory that is not initialized.
  template <Element T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count) const {
    return detail::allocate_on_host<T>(count);
  }

  /// Temporary memory, until the end of the result's scope. It is reused, so steady use allocates nothing.
  template <Element T>
  [[nodiscard]] detail::Lease<T> scratch(std::size_t count) {
    return pool_.lease<T>(*this, count);
  }

  /// `to` has room for `from`, and the two may overlap.
  static void copy(std::span<const std::byte> from, std::span<std::byte> to) {
    if (!from.empty() && from.data() != to.data()) std::memmove(to.data(), from.data(), from.size());
  }

  static void fill(std::span<std::byte> bytes, std::byte value) {
    if (!bytes.empty()) std::memset(bytes.data(), static_cast<int>(value), bytes.size());
  }
  static void zero(std::span<std::byte> bytes) { fill(bytes, std::byte{0}); }

  /// Copies between host memory and the device's. The host memory is free for other use afterwards.
  static void upload(std::span<const std::byte> from, std::span<std::byte> to) { copy(from, to); }
  static void download(std::span<const std::byte> from, std::span<std::byte> to) { copy(from, to); }

  /// Moves one word between the device's memory and the caller.
  static std::uint32_t read(const std::uint32_t* from) { return *from; }
  static void write(std::uint32_t word, std::uint32_t* to) { *to = word; }

  /// Calls `formula(V&...)` on all elements, converted to `T`, of some arrays of one length. What it leaves
  /// in its arguments is stored in the arrays that are not const.
  template <Real T = float, class F, detail::Floating... E>
  void for_each(const F& formula, std::span<E>... arrays) const {
    detail::map<T>(isa_, formula, detail::common_length(arrays.size()...), detail::for_loop(arrays)...);
  }

  /// Like `for_each`, and returns the sum of what the formula returns.
  template <Real T = float, class F, detail::Floating... E>
  [[nodiscard]] double sum(const F& formula, std::span<E>... arrays) const {
    return detail::map<T>(isa_, formula, detail::common_length(arrays.size()...),
                          detail::for_loop(arrays)...);
  }

  /// Like `sum`, but adds to a total in the device's memory, so that nobody waits for it.
  template <Real T = float, class F, detail::Floating... E>
  void accumulate(double* total, const F& formula, std::span<E>... arrays) const {
    *total += sum<T>(formula, arrays...);
  }

  /// Writes the k largest magnitudes, ties to the lower index, in rising order of index. k is the length of
  /// `indices` and of `kept`, and at most that of `values`.
  void select_largest(std::span<const float> values, std::span<std::uint32_t> indices,
                      std::span<float> kept) {
    const std::size_t k = detail::common_length(indices.size(), kept.size());
    if (k == 0) return;
    detail::require_room(values.size(), k);
    const detail::TopSelector selector(values.size(), k);
    const auto spare_indices = scratch<std::uint32_t>(selector.room());
    const auto spare_values = scratch<float>(selector.room());
    detail::Selection candidates{spare_indices.span(), spare_values.span()};
    selector.select(isa_, values, candidates);
    detail::copy_into(candidates.indices.first(k), indices);
    detail::copy_into(candidates.values.first(k), kept);
  }

  /// `select_largest` of `k` values from each run of `length`. A last run that is shorter gets what is left
  /// of `indices` and `kept`.
  void select_largest_by_tile(std::span<const float> values, std::size_t length, std::size_t k,
                              std::span<std::uint32_t> indices, std::span<float> kept) {
    const auto job = detail::TileSelection::checked(values, length, k, indices, kept);
    in_parallel(values.size(), [&](Host& worker, detail::Range share) {
      for (std::size_t tile = detail::ceil_div(share.begin, length); tile * length < share.end; ++tile) {
        const detail::Range places{tile * k, tile * k + job.kept_in(tile)};
        worker.select_largest(values.subspan(tile * length, job.length_of(tile)), places.of(indices),
                              places.of(kept));
        for (std::uint32_t& index : places.of(indices)) index += static_cast<std::uint32_t>(tile * length);
      }
    });
  }

  /// Writes the values other than zero whose magnitude is at least `least`, in rising order of index, and
  /// returns their number. `indices` and `kept` have room for all of `values`.
  [[nodiscard]] std::size_t select_at_least(std::span<const float> values, float least,
                                            std::span<std::uint32_t> indices, std::span<float> kept) const {
    detail::require_room(std::min(indices.size(), kept.size()), values.size());
    detail::Selection selection{indices, kept};
    detail::collect(isa_, values, {0, values.size()}, detail::least_key(least), selection);
    return selection.count;
  }

  /// `sums[indices[i]] += factor * values[i]`, for indices that are all different.
  static void scatter_add(std::span<const std::uint32_t> indices, std::span<const float> values, float factor,
                          std::span<float> sums) {
    constexpr std::size_t ahead = 48;  // Nearly every index misses the cache.
    const std::size_t count = detail::common_length(indices.size(), values.size());
    for (std::size_t i = 0; i < count; ++i) {
      if (indices[i] >= sums.size()) detail::refuse_index(indices[i], sums.size());
      if (i + ahead < count && indices[i + ahead] < sums.size())
        __builtin_prefetch(&sums[indices[i + ahead]]);
      sums[indices[i]] += factor * values[i];
    }
  }

  /// Calls `action()` on the device.
  template <std::invocable F>
  static void once(const F& action) {
    action();
  }

  /// Calls `action(i)` for each i below `count`, in any order.
  template <std::invocable<std::size_t> F>
  static void for_indices(std::size_t count, const F& action) {
    for (std::size_t i = 0; i < count; ++i) action(i);
  }

  // For gradwire's own use.

  /// Writes `factor` times `values` in the layout of `detail::BlockLayout<F>`. Returns false if one is not
  /// finite.
  template <detail::BlockFormat F>
  [[nodiscard]] bool encode_blocks(std::span<const float> values, std::span<std::byte> message,
                                   std::uint64_t seed, float factor) const {
    return detail::encode_blocks<F>(isa_, values, factor, detail::elements_in<std::uint32_t>(message), seed);
  }

  template <detail::BlockFormat F>
  void add_blocks(std::span<const std::byte> message, float factor, std::span<float> sums) {
    detail::decode_blocks<F, true>(isa_, detail::elements_in<const std::uint32_t>(message), factor, sums,
                                   ahead_);
  }

  /// Like `add_blocks` with a factor of 1, but it overwrites `values`.
  template <detail::BlockFormat F>
  void decode_blocks(std::span<const std::byte> message, std::span<float> values) {
    detail::decode_blocks<F, false>(isa_, detail::elements_in<const std::uint32_t>(message), 1, values,
                                    ahead_);
  }

  /// A tile of zeros, which its user must leave as zeros. A few values are cleared faster than the whole
  /// tile.
  [[nodiscard]] std::span<float> zero_tile() {
    if (zero_tile_.empty()) zero_tile_ = std::vector<float>(tile_length);
    return zero_tile_;
  }

  [[nodiscard]] detail::ReadAhead& read_ahead() { return ahead_; }

  static constexpr std::string_view name = "the host";
  /// So many floats of a few arrays stay in a core's own cache through several passes.
  static constexpr std::size_t tile_length = 16 << 10;

  void set_threads(std::size_t count);
  [[nodiscard]] std::size_t threads() const { return threads_; }

  /// How `in_parallel` cuts `count` elements. A thread is worth waking for two tiles or more.
  [[nodiscard]] detail::Partition thread_shares(std::size_t count) const {
    return {count, static_cast<int>(std::clamp<std::size_t>(count / (2 * tile_length), 1, threads_)),
            tile_length};
  }

  /// Calls `work(worker, share)` on ranges that cover `count` elements. No two calls that run at once get the
  /// same worker, so each may use its scratch memory.
  template <class Work>
  void in_parallel(std::size_t count, const Work& work) {
    const detail::Partition shares = thread_shares(count);
    on_threads(shares.parts, [&](Host& worker, int number) { work(worker, shares[number]); });
  }

  /// Calls `work(worker, number)` for each number below `count`, which is at most `threads()`.
  void on_threads(int count, detail::FunctionRef<void(Host&, int)> work);

  /// Ranks with the same number round alike.
  [[nodiscard]] int architecture() const { return static_cast<int>(isa_); }

  static bool holds(std::span<const std::byte> /*bytes*/) { return true; }

  // Products with thin factors. They are templates so that only programs with `PowerSgd` compile them.

  /// left = matrix right.
  void find_left(std::same_as<Factored> auto m) {
    const int count = thread_shares(m.rows * m.columns).parts;
    on_threads(count, [&, this](Host& /*worker*/, int number) {
      multiply<detail::FindLeft>(m.only_rows(detail::Partition{m.rows, count}[number]));
    });
  }
  /// right = transposed matrix times left.
  void find_right(std::same_as<Factored> auto m) {
    zero(std::as_writable_bytes(std::span(m.right, m.rank * m.columns)));
    const int count = thread_shares(m.rows * m.columns).parts;
    on_threads(count, [&, this](Host& /*worker*/, int number) {
      multiply<detail::AddToRight>(m.only_columns(detail::Partition{m.columns, count, 16}[number]));
    });
  }
  /// matrix = left times transposed right.
  void expand(std::same_as<Factored> auto m) const { multiply<detail::Expand>(m); }

  static void orthonormalize(std::same_as<float> auto* vectors, std::size_t count, std::size_t length) {
    detail::Orthonormalize<detail::OneThread>{vectors, count, length}();
  }

  /// `for_each`, if the formula's `start()` returns true. That may read the device's memory.
  template <Real T, class F, detail::Floating... E>
  void for_each_if(F formula, std::span<E>... arrays) const {
    if (formula.start()) for_each<T>(formula, arrays...);
  }

  /// Calls `work(i)` for each i below `count`, in order. No call reads or writes what another writes to the
  /// device's memory, other than totals that they `accumulate`, so a GPU runs their loops in common launches.
  /// Work that it does not see must be queued on what its `stream()` returns at that moment.
  template <std::invocable<std::size_t> Work>
  static void side_by_side(std::size_t count, const Work& work) {
    for (std::size_t i = 0; i < count; ++i) work(i);
  }

  /// The first call of a thread that works with the device.
  static void make_current() {}

  /// A copy that may have a `SideStream`.
  [[nodiscard]] Host for_one_sync() const { return *this; }

  /// Between `enter` and `leave`, the device's work may overtake the caller's, but what follows `await`
  /// comes after all that the caller queued before the `mark` of that number. The host queues nothing.
  struct SideStream {
    SideStream(const Host& /*host*/, std::size_t /*marks*/) {}
    void enter() {}
    void mark(std::size_t /*number*/) {}
    void await(std::size_t /*number*/) {}
    void leave() {}
  };

  /// The time that a device takes for work that is queued between two points, or 0 until it has ended.
  struct Timer {
    explicit Timer(const Host& /*host*/) {}
    static void start() {}
    static void stop() {}
    static double seconds() { return 0; }
  };

  /// Brings a value to the host, as it is when the device reaches the `request`.
  template <class T>
  class Readback {
   public:
    explicit Readback(const Host& /*host*/) {}
    void request(const T* from) { value_ = *from; }
    [[nodiscard]] bool pending() const { return false; }
    [[nodiscard]] T value() const { return value_; }

   private:
    T value_{};
  };

 private:
  template <class Product, class Matrix>
  void multiply(const Matrix& m) const {
    detail::run_kernel<detail::RowKernel<Product>>(isa_, m);
  }

  struct Team;

  Isa isa_ = best_isa();
  detail::ScratchPool pool_;
  detail::ReadAhead ahead_;
  std::vector<float> zero_tile_;
  std::size_t threads_ = 1;
  std::shared_ptr<Team> team_;  ///< Only with several threads.
};

struct Host::Team {
  std::vector<Host> workers;
  detail::ThreadPool pool;
};

inline void Host::set_threads(std::size_t count) {
  threads_ = count;
  team_ = count > 1 ? std::make_shared<Team>() : nullptr;
  if (!team_) return;
  team_->workers = std::vector<Host>(count);
  for (Host& worker : team_->workers) worker.isa_ = isa_;
}

inline void Host::on_threads(int count, detail::FunctionRef<void(Host&, int)> work) {
  if (count == 1) return work(*this, 0);
  team_->pool.run(static_cast<std::size_t>(count),
                  [&](std::size_t number) { work(team_->workers[number], static_cast<int>(number)); });
}

}  // namespace gradwire
