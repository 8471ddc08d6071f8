#pragma once

#include <cstddef>
#include <span>

#include "gradwire/core/state.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// What a `Reducer` does across hosts, after the dense sum within each. It is an interface so that only
/// programs with a codec compile `AcrossHosts`.
template <Real T, Device D>
class OuterStage {
 public:
  virtual ~OuterStage() = default;

  /// Begins a step.
  virtual void open() = 0;
  /// The host's first `buckets` have been summed. It sends all of its own that are now complete.
  virtual void forward(std::size_t buckets, bool overlapped) = 0;
  virtual void drain() const = 0;
  /// As `Stage::vote`, and the verdict is the host's.
  virtual bool vote(FunctionRef<void(double*)> hash_weights, FunctionRef<bool()> goes_on) = 0;
  /// Makes the mean that of the host's context: of this rank's share if it shards, and else of all.
  virtual void deliver() = 0;

  /// Adds values that are for a `part` of a tensor to the residual, as far as this rank has it.
  virtual void add_to_residual(const D& worker, std::size_t slot, Range part,
                               std::span<const float> values) = 0;
  virtual void visit_state(StateVisitor visit) = 0;

  [[nodiscard]] virtual StepContext<T, D>& context() = 0;
};

}  // namespace gradwire::detail
