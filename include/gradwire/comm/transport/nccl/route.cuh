#pragma once

#include <memory>
#include <optional>
#include <span>

#include "gradwire/comm/routes.hpp"
#include "gradwire/comm/transport/nccl/wire.cuh"

namespace gradwire::detail {

/// NCCL's own collectives, wherever they keep the promises of `Op`. Uneven parts take a reduce or a broadcast
/// each. All else, and channels of only some ranks, go the direct route over its sends and receives, whose
/// connections cost gigabytes on a large host. The group's wire is an `NcclWire`.
class NcclRoute final : public Route {
 public:
  [[nodiscard]] std::unique_ptr<Route> another() const override { return std::make_unique<NcclRoute>(); }

  [[nodiscard]] bool is_native(const Group& group, const Reduction* reduction) const override {
    return reduction != nullptr ? native_of(group, *reduction).has_value() : has_all_ranks(group);
  }

  /// NCCL takes an array whole.
  std::size_t window_bytes(const Group& group, const Reduction* reduction) override {
    return is_native(group, reduction) ? Chunk().window.size() : Route::window_bytes(group, reduction);
  }

  std::size_t room_bytes(const Group& group, const Scatter& job) override {
    return is_native(group, &job.reduction) ? 0 : Route::room_bytes(group, job);
  }

  bool reduce_scatter(Group& group, Task& task, const Scatter& job) override {
    const std::optional<Native> native = native_of(group, job.reduction);
    if (!native) return Route::reduce_scatter(group, task, job);
    const std::size_t stride = job.bytes.even_stride(job.input.size()), width = size_of(job.reduction.type);
    auto* const input = const_cast<std::byte*>(job.input.data());
    if (stride > 0) {
      std::byte* const output =
          job.output.size() == stride ? job.output.data() : input + place(group, stride);
      return run(group, task, group.peers() * stride,
                 {Kind::reduce_scatter, input, output, stride / width, 0, native->type, native->op});
    }
    for (int root = 0; root < group.size() && !task.resumed(); ++root) {
      wire_of(group).note({Kind::reduce, job.part(root).data(),
                           root == group.rank() ? job.output.data() : nullptr, job.part(root).size() / width,
                           root, native->type, native->op});
    }
    return run(group, task, job.bytes.shares.count - job.output.size());
  }

  bool all_gather(Group& group, Task& task, Parts parts) override {
    if (!has_all_ranks(group)) return Route::all_gather(group, task, parts);
    for (int root = 0; root < group.size() && !task.resumed(); ++root)
      wire_of(group).note(
          {Kind::broadcast, parts(root).data(), parts(root).data(), parts(root).size(), root});
    return run(group, task, group.peers() * parts(group.rank()).size());
  }

  bool all_gather_padded(Group& group, Task& task, Parts parts, std::size_t stride) override {
    if (!has_all_ranks(group)) return Route::all_gather(group, task, parts);
    std::byte* const all = parts(0).data();
    return run(group, task, group.peers() * stride,
               {Kind::all_gather, all + place(group, stride), all, stride});
  }

  bool native_all_reduce(Group& group, Task& task, std::span<std::byte> data,
                         const Reduction& reduction) override {
    const Native native = native_of(group, reduction).value();  // NOLINT(bugprone-unchecked-optional-access)
    return run(group, task, 2 * (data.size() - data.size() / static_cast<std::size_t>(group.size())),
               {Kind::all_reduce, data.data(), data.data(), data.size() / size_of(reduction.type), 0,
                native.type, native.op});
  }

  bool native_broadcast(Group& group, Task& task, std::span<std::byte> data, int root) override {
    return run(group, task, group.after(1) == root ? 0 : data.size(),
               {Kind::broadcast, data.data(), data.data(), data.size(), root});
  }

 private:
  using Kind = NcclCollective::Kind;

  struct Native {
    ncclDataType_t type;
    ncclRedOp_t op;
  };

  static NcclWire& wire_of(const Group& group) { return static_cast<NcclWire&>(group.wire()); }
  static bool has_all_ranks(const Group& group) { return group.members() == wire_of(group).nccl().members(); }
  static std::size_t place(const Group& group, std::size_t stride) {
    return static_cast<std::size_t>(group.rank()) * stride;
  }

  /// A round with what has been noted, and with `last`. `bytes` is what this rank would send around a ring.
  static bool run(Group& group, Task& task, std::size_t bytes, const NcclCollective& last = {}) {
    if (!task.resumed()) {
      wire_of(group).note(last);
      group.count_sent(bytes);
    }
    return group.run_round(task);
  }

  /// NCCL has no 16-bit integers, rounds 16-bit floats after each addition, lets an integer mean overflow,
  /// and drops NaNs from a minimum or a maximum. Its weighted sums cannot use a switch's in-network
  /// reduction.
  static std::optional<Native> native_of(const Group& group, const Reduction& reduction) {
    if (!has_all_ranks(group) || !reduction.weights.empty()) return std::nullopt;
    const Op op = reduction.op;
    const auto real = [&](ncclDataType_t type) -> std::optional<Native> {
      if (op == Op::min || op == Op::max) return std::nullopt;
      return Native{type, op == Op::sum ? ncclSum : ncclAvg};
    };
    const auto integer = [&](ncclDataType_t type) -> std::optional<Native> {
      if (op == Op::mean) return std::nullopt;
      return Native{type, op == Op::sum ? ncclSum : (op == Op::min ? ncclMin : ncclMax)};
    };
    switch (reduction.type) {
      case DType::f32: return real(ncclFloat32);
      case DType::f64: return real(ncclFloat64);
      case DType::u8: return integer(ncclUint8);
      case DType::u32: return integer(ncclUint32);
      case DType::u64: return integer(ncclUint64);
      case DType::i8: return integer(ncclInt8);
      case DType::i32: return integer(ncclInt32);
      case DType::i64: return integer(ncclInt64);
      default: return std::nullopt;
    }
  }
};

}  // namespace gradwire::detail
