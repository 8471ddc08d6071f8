#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/compress/sparse_sum.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/step/packing.hpp"
#include "gradwire/step/plan.hpp"

namespace gradwire::detail {

/// The mean of one tile, in the form in which its exchange has left it.
template <Real T>
struct TileMean {
  View values{};  ///< Plain values, or else the bytes that the exchange needs to expand it.
  bool plain = false;
  T scale = 1;  ///< A factor that plain 16-bit values still lack.

  const SparseSum* sparse = nullptr;  ///< Its bucket's mean, if that is sparse.

  /// Whether an update can read it where it lies.
  [[nodiscard]] bool ready() const { return plain && values.holds<T>(); }
};

/// Where the means of a step lie. That is the gradients' own memory, which is free once they are encoded or
/// sent. Spare memory is allocated only where a gradient is missing, or too short for its mean.
template <Real T, Device D>
class Means {
 public:
  GRADWIRE_COLD Means(const TensorTable& table, const Plan& plan)
      : table_(&table),
        plan_(&plan),
        means_(plan.tiles().size()),
        tile_spares_(means_.size()),
        tensor_spares_(table.parameters().size()) {}

  TileMean<T>& operator[](std::size_t tile) { return means_[tile]; }

  /// Memory for a whole tensor's values of some type.
  View home(const D& device, std::size_t slot, DType type) {
    const Tensor& tensor = table_->parameters()[slot];
    if (!tensor.gradient.empty() && tensor.gradient.type() == type) return tensor.gradient;
    Buffer<std::byte>& spare = tensor_spares_[slot][type == dtype_of<T>() ? 0 : 1];
    if (spare.empty()) spare = device.template allocate<std::byte>(tensor.weights.size() * size_of(type));
    return {spare.span(), type};
  }

  /// The homes of a bucket's tensors as one array, or nothing if they must be packed. Several count only if
  /// they lie end to end, and on the host, since a GPU refuses calls that span two allocations.
  View homes_in_one(const D& device, const Bucket& bucket, DType type) {
    if (bucket.members.size() == 1) return home(device, bucket.members[0].slot, type);
    std::byte* const first = table_->parameters()[bucket.members[0].slot].gradient.bytes().data();
    const auto is_in_line = [&](const Member& member) {
      const View gradient = table_->parameters()[member.slot].gradient;
      return !gradient.empty() && gradient.type() == type &&
             address_of(gradient.bytes().data()) == address_of(first) + member.range.begin * size_of(type);
    };
    if (!std::same_as<D, Host> || !all_of(bucket.members, is_in_line)) return {};
    return {{first, bucket.count * size_of(type)}, type};
  }

  /// Takes `values` as the mean of `range`, for the tensors that are `used`. They are copied to their homes,
  /// as `type`, unless they lie there.
  void keep_plain(const D& device, const Bucket& bucket, Range range, View values, DType type,
                  FunctionRef<bool(std::size_t slot)> used) {
    repack<T>(device, Way::unpack, bucket, range, values,
              [&, this](std::size_t slot) { return used(slot) ? home(device, slot, type) : View(); });
    bucket.for_members(range, [&, this](const Member& member, Range run) {
      if (used(member.slot)) point_at(bucket, member, run, home(device, member.slot, type));
    });
  }

  /// The mean of a `run` of a tensor is `scale` times that run of `tensor`.
  void point_at(const Bucket& bucket, const Member& member, Range run, View tensor, T scale = 1) {
    const Range tiles = plan_->tiles_in(bucket, run);
    for (std::size_t tile = tiles.begin; tile < tiles.end; ++tile)
      means_[tile] = {part_of(tensor, plan_->tiles()[tile].range.within(member.range)), true, scale};
  }

  /// Keeps a copy of `values` for a tile, in the `free` memory if it fits there.
  void stash(const D& device, std::size_t tile, View values, bool plain, std::span<std::byte> free) {
    const std::size_t bytes = values.bytes().size(), skip = -address_of(free.data()) % sizeof(float);
    const bool fits = skip + bytes <= free.size();
    if (!fits && tile_spares_[tile].size() < bytes)
      tile_spares_[tile] = device.template allocate<std::byte>(bytes);
    means_[tile] = {{(fits ? free.subspan(skip) : tile_spares_[tile].span()).first(bytes), values.type()},
                    plain};
    device.copy(values.bytes(), means_[tile].values.bytes());
  }

  /// The longest run of a tile's own gradients.
  [[nodiscard]] std::span<std::byte> gradient_memory(const Tile& tile) const {
    std::span<std::byte> longest;
    plan_->buckets()[tile.bucket].for_members(tile.range, [&](const Member& member, Range run) {
      const View gradient = table_->parameters()[member.slot].gradient;
      const View part = gradient.empty() ? gradient : part_of(gradient, run.within(member.range));
      if (part.bytes().size() > longest.size()) longest = part.bytes();
    });
    return longest;
  }

 private:
  static std::uintptr_t address_of(const std::byte* memory) {
    return reinterpret_cast<std::uintptr_t>(memory);
  }

  const TensorTable* table_;
  const Plan* plan_;
  std::vector<TileMean<T>> means_;
  std::vector<Buffer<std::byte>> tile_spares_;
  std::vector<std::array<Buffer<std::byte>, 2>> tensor_spares_;  ///< Of `T`, and of 16 bits.
};

}  // namespace gradwire::detail
