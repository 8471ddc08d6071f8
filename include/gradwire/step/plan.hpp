#pragma once

#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire/compress/codec.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/step/buckets.hpp"

namespace gradwire::detail {

/// A range of a bucket that one thread takes through a pass. It lies in one tensor, except under a block
/// codec.
struct Tile {
  std::size_t bucket = 0;
  Range range;
  std::size_t offset = 0;      ///< The elements of all tiles before it.
  std::size_t first_part = 0;  ///< A part is what one tile has of one tensor. So many come before this tile.
};

/// How a device wants its buckets cut.
struct Granularity {
  std::size_t tile_length;
  std::size_t unit;  ///< Shares of dense buckets are cut at multiples of this.
  bool pads;         ///< A packed dense bucket has equal shares, as NCCL needs them, and ends with padding.
};

/// The layout of a step: buckets, each rank's share of them, and tiles. It does not depend on the
/// number of threads.
class Plan {
 public:
  GRADWIRE_COLD Plan(std::vector<Bucket> buckets, std::span<const Tensor> tensors, const CodecTraits& codec,
                     int ranks, Granularity granularity)
      : buckets_(std::move(buckets)), granularity_(granularity), built_in_codec_(codec.built_in) {
    deal(tensors, codec, ranks);
  }

  /// Cuts the buckets into the shares of so many ranks. If no matrix has an owner, that may be done again.
  GRADWIRE_COLD void deal(std::span<const Tensor> tensors, const CodecTraits& codec, int ranks) {
    const auto [tile_length, unit, pads] = granularity_;
    tiles_.clear();
    parts_ = 0;
    for (Bucket& bucket : buckets_) {
      const bool in_blocks = bucket.compressed && codec.block > 0 && codec.rounds == 0;
      bucket.shares = {bucket.count, ranks, in_blocks ? codec.block : unit};
      if (!bucket.cuts.empty()) bucket.shares = {bucket.count, ranks, 1, bucket.cuts.data()};
      bucket.tile_length = round_up(tile_length, bucket.shares.unit);
      bucket.padded_count = bucket.count;
      if (pads && !bucket.compressed && bucket.members.size() > 1 && bucket.cuts.empty()) {
        bucket.shares.unit = round_up(ceil_div(bucket.count, static_cast<std::size_t>(ranks)), unit);
        bucket.padded_count = bucket.shares.longest() * static_cast<std::size_t>(ranks);
      }
      bucket.tiles.begin = tiles_.size();
      if (bucket.compressed && !in_blocks) {
        for (const Member& member : bucket.members) {
          const std::size_t row = codec.rounds > 0 ? matrix_of(tensors[member.slot]).columns : 1;
          cut(bucket, member.range, round_up(tile_length, row));
        }
      } else {
        for (int rank = 0; rank < ranks; ++rank) cut_share(bucket, bucket.shares[rank]);
      }
      bucket.tiles.end = tiles_.size();
    }
  }

  // A copy's shares would point at this plan's cuts.
  Plan(Plan&&) = default;
  Plan& operator=(Plan&&) = default;
  ~Plan() = default;

  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  [[nodiscard]] std::span<const Tile> tiles() const { return tiles_; }
  [[nodiscard]] std::size_t parts() const { return parts_; }

  /// The numbers of the tiles that begin in a range of a bucket.
  [[nodiscard]] Range tiles_in(const Bucket& bucket, Range range) const {
    return find(bucket.tiles, range, [](const Tile& tile) { return tile.range.begin; });
  }

  /// The numbers of the tiles that hold a part of a tensor.
  [[nodiscard]] Range tiles_of(const Bucket& bucket, const Member& member) const {
    return {tiles_in(bucket, {0, member.range.begin + 1}).end - 1, tiles_in(bucket, member.range).end};
  }

  /// The elements of some tiles that follow each other.
  [[nodiscard]] Range extent(Range tiles) const {
    if (tiles.empty()) return {};
    return {tiles_[tiles.begin].offset, tiles_[tiles.end - 1].offset + tiles_[tiles.end - 1].range.size()};
  }

  /// Deals some tiles out to the device's threads, and calls `work(worker, tiles)` on each thread's share.
  template <Device D>
  void in_parallel(D& device, Range tiles, std::type_identity_t<FunctionRef<void(D&, Range)>> work) const {
    const Range all = extent(tiles);
    device.in_parallel(all.size(), [&, this](D& worker, Range share) {
      work(worker, find(tiles, all.window(share), [](const Tile& tile) { return tile.offset; }));
    });
  }

  /// The same with `work(worker, number)` for each tile.
  template <Device D>
  void for_each_tile(D& device, Range tiles,
                     std::type_identity_t<FunctionRef<void(D&, std::size_t)>> work) const {
    in_parallel(device, tiles, [&, this](D& worker, Range own) {
      side_by_side(worker, own, [&](std::size_t number) { work(worker, number); });
    });
  }

  /// The device's `side_by_side` over some numbers, for work that may call the codec.
  template <Device D>
  void side_by_side(const D& device, Range numbers, FunctionRef<void(std::size_t)> work) const {
    const auto lane = [&](std::size_t i) { work(numbers.begin + i); };
    built_in_codec_ ? device.side_by_side(numbers.size(), lane) : Host::side_by_side(numbers.size(), lane);
  }

 private:
  /// Those of `tiles` whose `place`, which rises, lies in `range`.
  [[nodiscard, gnu::noinline]] Range find(Range tiles, Range range, std::size_t (*place)(const Tile&)) const {
    const std::span<const Tile> among = tiles.of(this->tiles());
    const auto first_from = [&](std::size_t at) {
      return tiles.begin + partition_index(among, [&](const Tile& tile) { return place(tile) < at; });
    };
    return {first_from(range.begin), first_from(range.end)};
  }

  /// The tiles of a dense tensor that travels alone come in pairs of equal length, as `DenseExchange` needs
  /// them.
  void cut_share(const Bucket& bucket, Range share) {
    if (bucket.compressed) return cut(bucket, share, bucket.tile_length);
    if (bucket.members.size() > 1 || bucket.shares.parts == 1)
      return bucket.for_members(
          share, [&, this](const Member& /*member*/, Range run) { cut(bucket, run, bucket.tile_length); });
    for (std::size_t i = 0; 2 * i * bucket.tile_length < share.size(); ++i) {
      const Range pair = share.chunk(i, 2 * bucket.tile_length);
      cut(bucket, pair, ceil_div(pair.size(), 2));
    }
  }

  void cut(const Bucket& bucket, Range range, std::size_t length) {
    for (std::size_t i = 0; i * length < range.size(); ++i) {
      tiles_.push_back({static_cast<std::size_t>(&bucket - buckets_.data()), range.chunk(i, length),
                        extent({0, tiles_.size()}).end, parts_});
      bucket.for_members(tiles_.back().range, [&](const Member& /*member*/, Range /*run*/) { ++parts_; });
    }
  }

  std::vector<Bucket> buckets_;
  Granularity granularity_;
  bool built_in_codec_;
  std::vector<Tile> tiles_;
  std::size_t parts_ = 0;
};

}  // namespace gradwire::detail
