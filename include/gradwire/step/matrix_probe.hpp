// Tries a `MatrixOptimizer` on the device before the first step.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/optim/probe.hpp"
#include "gradwire/optim/update.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

template <Real T, Device D>
using MatrixUpdate = FunctionRef<void(D&, const MatrixJob<T>&)>;

template <class O>
concept MayTakeMatrices = ChosenAtRunTime<O> || TakesMatrices<O>;

/// A `MatrixUpdate` for any optimizer. It is called only if the optimizer's layout `takes_matrices`.
template <Optimizer O>
struct MatrixUpdateOf {
  const O& optimizer;

  template <Device D, Real T>
  void operator()([[maybe_unused]] D& device, [[maybe_unused]] const MatrixJob<T>& job) const {
    if constexpr (MayTakeMatrices<O>) updater(optimizer).update_matrix(device, job);
  }
};

/// A matrix of zeros with its states, and a gradient that is the same on every rank.
template <Real T, Device D>
class MatrixProbe {
 public:
  GRADWIRE_COLD MatrixProbe(D& device, MatrixShape shape, std::size_t states)
      : device_(&device), shape_(shape), on_host_(shape.rows * shape.columns) {
    for (std::size_t i = 0; i < 2 + states; ++i)
      arrays_.push_back(memory_.emplace_back(zeros<T>(device, on_host_.size())).span());
  }

  /// Returns the weights after an update from zero. The states go on from the call before.
  GRADWIRE_COLD std::span<const T> update(MatrixUpdate<T, D> run, bool with_gradient, bool has_momentum) {
    for (std::size_t i = 0; i < on_host_.size(); ++i)
      on_host_[i] = with_gradient ? static_cast<T>(static_cast<std::int16_t>(mix64(i + 1))) / 0x1p15f : 0;
    device_->upload(array_bytes(on_host_), std::as_writable_bytes(arrays_[1]));
    device_->zero(std::as_writable_bytes(arrays_[0]));
    run(*device_, {shape_, arrays_[0], arrays_[1], std::span(arrays_).subspan(2), ++t_, {}, has_momentum});
    device_->download(std::as_bytes(arrays_[0]), array_bytes(on_host_));
    return on_host_;
  }

 private:
  D* device_;
  MatrixShape shape_;
  std::vector<T> on_host_;
  std::vector<Buffer<T>> memory_;
  std::vector<std::span<T>> arrays_;  ///< The weights, the gradient, and then the states.
  std::int64_t t_ = 0;
};

/// The order of a kernel's other extents does not matter, since they are flattened.
GRADWIRE_COLD inline void require_row_major(const Tensor& tensor, std::string_view optimizer) {
  if (tensor.strides.empty() || std::cmp_equal(tensor.strides[0], matrix_of(tensor).columns)) return;
  throw InvalidArgument(text("the optimizer ", optimizer,
                             " takes matrices that lie row after row, and tensor ", in_quotes(tensor.name),
                             " is transposed in memory. Make it contiguous."));
}

/// Throws if the optimizer would give a `Dgc`'s mean momentum again, or if ranks that all update the same
/// matrix would drift apart. BLAS picks its kernels by processor, threads and shape, so every such shape is
/// tried. `run` must have a rate above 0. It returns a hash of the results.
template <Real T, Device D>
GRADWIRE_COLD std::uint64_t probe_matrix_update(StepContext<T, D>& step, const Layout& layout,
                                                std::type_identity_t<MatrixUpdate<T, D>> run) {
  const std::size_t states = layout.matrix_state_names.size();
  if (step.codec.adds_momentum()) {
    MatrixProbe<T, D> probe(step.device, {2, 2}, states);
    probe.update(run, true, true);
    if (any_of(probe.update(run, false, true), [](T weight) { return weight != 0; }))
      refuse_second_momentum("Dgc", layout.name());
  }
  std::set<std::pair<std::size_t, std::size_t>> shapes;
  for (const Bucket& bucket : step.plan.buckets()) {
    for (const Member& member : bucket.members) {
      const Tensor& tensor = step.tensor(member.slot);
      if (!is_hidden_matrix(tensor)) continue;
      require_row_major(tensor, layout.name());
      if ((step.ranks() > 1 || step.ranks_change) &&
          (bucket.compressed || !step.sharded() || step.per_host()))
        shapes.emplace(matrix_of(tensor).rows, matrix_of(tensor).columns);
    }
  }
  std::uint64_t hash = 0;
  if (shapes.empty()) return hash;
  Channel& channel = *step.world;
  channel.run("set-up check", [&] {
    for (const auto& [rows, columns] : shapes) {
      MatrixProbe<T, D> probe(step.device, {rows, columns}, states);
      hash = hash_bytes(std::as_bytes(probe.update(run, true, false)), hash);
    }
    channel.meet(Call("set-up check"), hash);
    for (int rank = 1; rank < channel.size(); ++rank) {
      if (channel.note_of<std::uint64_t>(rank) == channel.note_of<std::uint64_t>(0)) continue;
      channel.disagree(text(
          "ranks ", channel.group().world_rank(0), " and ", channel.group().world_rank(rank),
          " get different results from the optimizer ", layout.name(),
          ", because its settings differ or their BLAS rounds differently. With a codec, without sharding "
          "or in a warm-up, every rank updates every matrix, so they would drift apart.\nUse the same "
          "settings, BLAS, number of BLAS threads and kind of processor on all."));
    }
  });
  return hash;
}

template <Real T, Device D, Optimizer O>
GRADWIRE_COLD std::uint64_t probe_matrix_optimizer([[maybe_unused]] StepContext<T, D>& step,
                                                   [[maybe_unused]] O optimizer) {
  if constexpr (MayTakeMatrices<O>) {
    optimizer.lr = 1.0f;
    const Layout layout = updater(optimizer).layout();
    if (layout.takes_matrices) return probe_matrix_update(step, layout, MatrixUpdateOf<O>{optimizer});
  }
  return 0;
}

/// What a newcomer's optimizer must have in common with the one that a swarm began with. `products` is what
/// `probe_matrix_optimizer` has returned.
template <Real T, Optimizer O>
GRADWIRE_COLD Agreement agreement_on_optimizer(std::string_view which, const O& optimizer,
                                               std::uint64_t products) {
  Agreement agreement;
  agreement.add(which, in_quotes(updater(optimizer).layout().name()));
  agreement.add(text("the first rate of ", which), text(static_cast<float>(optimizer.lr)));
  agreement.add(text("the settings of ", which), text("the hash ", fingerprint<T>(optimizer, Isa::portable)));
  agreement.add("the rounding of their BLAS", text("the hash ", products));
  return agreement;
}

}  // namespace gradwire::detail
