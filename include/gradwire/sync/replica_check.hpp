#pragma once

#include <cstdint>
#include <span>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/core/parameters.hpp"

namespace gradwire::detail {

/// Compares the ranks' weights in every `period`-th step, or with 0 never.
class ReplicaCheck {
 public:
  explicit ReplicaCheck(std::int64_t period) : period_(period) {}

  /// Part of a step, before its update.
  template <Device D>
  void count_step(Channel& channel, const D& device, std::span<const Tensor> tensors) {
    if (period_ > 0 && channel.size() > 1 && steps_++ % period_ == 0) compare(channel, device, tensors);
  }

 private:
  template <Device D>
  GRADWIRE_COLD static void compare(Channel& channel, const D& device, std::span<const Tensor> tensors) {
    Agreement agreement;
    for (const Tensor& tensor : tensors)
      agreement.add(text("the weights of ", in_quotes(tensor.name)),
                    text("hash ", hash_weights(device, tensor)));
    agreement.require(channel,
                      "Change weights in the same way on every rank, or call broadcast_weights after it.");
  }

  std::int64_t period_;
  std::int64_t steps_ = 0;
};

}  // namespace gradwire::detail
