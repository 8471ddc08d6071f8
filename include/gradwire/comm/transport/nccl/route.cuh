#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "gradwire/comm/routes.hpp"
#include "gradwire/comm/transport/nccl/port.cuh"

namespace gradwire::detail {

/// NCCL's own collectives, wherever they keep the promises of `Op`. The rest, and uneven parts, and channels
/// of only some ranks, go the direct route over its sends and receives.
class NcclRoute final : public Route {
 public:
  explicit NcclRoute(NcclPort port) : port_(std::move(port)) {}

  /// NCCL takes an array whole.
  std::size_t window_bytes(const Group& group, const Reduction* reduction) override {
    const bool native =
        reduction != nullptr ? native_of(group, *reduction).has_value() : has_all_ranks(group);
    return native ? Chunk().window.size() : Route::window_bytes(group, reduction);
  }

  std::size_t room_bytes(const Group& group, const Scatter& job) override {
    return native_of(group, job.reduction) && even(job.bytes) ? 0 : Route::room_bytes(group, job);
  }

  bool reduce_scatter(Group& group, Task& task, const Scatter& job) override {
    const std::optional<Native> native = native_of(group, job.reduction);
    if (!native || !even(job.bytes)) return Route::reduce_scatter(group, task, job);
    reduce(group, job.reduction, *native, [&](ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
      return ncclReduceScatter(job.input.data(), job.output.data(),
                               job.output.size() / size_of(job.reduction.type), native->type, op, comm,
                               stream);
    });
    group.count_sent(job.input.size() - job.output.size());
    return true;
  }

  bool library_all_reduce(Group& group, std::span<std::byte> data, const Reduction& reduction) override {
    const std::optional<Native> native = native_of(group, reduction);
    if (!native || data.empty()) return false;
    reduce(group, reduction, *native, [&](ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
      return ncclAllReduce(data.data(), data.data(), data.size() / size_of(reduction.type), native->type, op,
                           comm, stream);
    });
    group.count_sent(2 * (data.size() - data.size() / static_cast<std::size_t>(group.size())));
    return true;
  }

  bool complete(Group& group, Task& task, std::span<std::byte> data, const Chunk& bytes) override {
    if (!has_all_ranks(group) || !even(bytes) || data.empty())
      return Route::complete(group, task, data, bytes);
    const std::span<std::byte> own = bytes[group.rank()].of(data);
    port_.collective(group.deadline(), [&](ncclComm_t comm, cudaStream_t stream) {
      check_nccl(ncclAllGather(own.data(), data.data(), own.size(), ncclUint8, comm, stream), "gather");
    });
    group.count_sent(data.size() - own.size());
    return true;
  }

  bool library_broadcast(Group& group, std::span<std::byte> data, int root) override {
    if (!has_all_ranks(group)) return false;
    port_.collective(group.deadline(), [&](ncclComm_t comm, cudaStream_t stream) {
      check_nccl(ncclBroadcast(data.data(), data.data(), data.size(), ncclUint8, root, comm, stream),
                 "broadcast");
    });
    if (group.after(1) != root) group.count_sent(data.size());  // As if it went around a ring.
    return true;
  }

  [[nodiscard]] std::unique_ptr<Route> another() const override { return std::make_unique<NcclRoute>(port_); }

 private:
  struct Native {
    ncclDataType_t type;
    ncclRedOp_t op;
  };

  static bool even(const Chunk& bytes) {
    return bytes.whole() &&
           bytes.longest() * static_cast<std::size_t>(bytes.shares.parts) == bytes.shares.count;
  }
  [[nodiscard]] bool has_all_ranks(const Group& group) const {
    return group.members() == port_.nccl().members();
  }

  /// NCCL has no 16-bit integers, rounds 16-bit floats after each addition, lets an integer mean overflow,
  /// and drops NaNs from a minimum or a maximum.
  [[nodiscard]] std::optional<Native> native_of(const Group& group, const Reduction& reduction) const {
    if (!has_all_ranks(group)) return std::nullopt;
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

  /// NCCL applies this rank's weight as it reads the input, which saves a pass over it.
  void reduce(Group& group, const Reduction& reduction, Native native,
              FunctionRef<ncclResult_t(ncclRedOp_t, ncclComm_t, cudaStream_t)> call) {
    port_.collective(group.deadline(), [&](ncclComm_t comm, cudaStream_t stream) {
      if (reduction.weights.empty()) return check_nccl(call(native.op, comm, stream), "reduce");
      double wide = reduction.weight_of(group.rank());
      auto narrow = static_cast<float>(wide);
      ncclRedOp_t weighted = ncclSum;
      check_nccl(ncclRedOpCreatePreMulSum(&weighted,
                                          native.type == ncclFloat32 ? static_cast<void*>(&narrow) : &wide,
                                          native.type, ncclScalarHostImmediate, comm),
                 "make a weighted sum");
      check_nccl(call(weighted, comm, stream), "reduce");
      check_nccl(ncclRedOpDestroy(weighted, comm), "drop a weighted sum");
    });
  }

  NcclPort port_;
};

}  // namespace gradwire::detail
