#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/checks.hpp"
#include "gradwire/core/parameters.hpp"
#include "gradwire/device/arithmetic.hpp"

namespace gradwire {
/// The mean of several backward passes, of which each overwrites the gradients. It is kept in `T`, also for
/// 16-bit gradients, and costs that much memory once more.
template <Real T = float, Device D = Host>
class Accumulator {
 public:
  explicit Accumulator(const Parameters<T, D>& parameters) : parameters_(parameters) {}
  Accumulator(const Accumulator&) = delete;
  Accumulator& operator=(const Accumulator&) = delete;
  ~Accumulator() { take_back(); }  // NOLINT(bugprone-exception-escape): unbinding a gradient is never refused

  /// Takes in the gradients, which are the mean over `samples`. An empty one counts as zeros.
  void add(Count samples) {
    detail::require_at_least("an Accumulator's samples", samples, 0);
    take_back();
    if (samples == 0) return;
    parameters_.table()->follow_all();
    means_.resize(parameters_.tensors().size());
    const auto before = static_cast<double>(std::exchange(samples_, samples_ + samples));
    const detail::Blend<T> blend{
        static_cast<T>(before / static_cast<double>(samples_)),
        static_cast<T>(static_cast<double>(samples) / static_cast<double>(samples_))};
    parameters_.device().side_by_side(
        means_.size(), [&, this](std::size_t slot) { add_to(means_[slot], parameters_[{slot}], blend); });
  }

  /// Leaves the mean in the gradients, starts anew, and returns the samples to give to the step. A tensor
  /// whose gradient has become empty borrows one until the next `add`.
  std::int64_t finish() {
    for (std::size_t slot = 0; slot < means_.size(); ++slot) {
      const Tensor& tensor = parameters_[{slot}];
      const std::span<T> mean = means_[slot].values.span();
      if (!std::exchange(means_[slot].begun, false)) continue;
      parameters_.table()->follow_gradient(slot);
      parameters_.table()->set_has_gradient(slot, true);
      tensor.gradient.empty() ? parameters_.table()->rebind({slot}, tensor.weights, mean)
                              : detail::narrow(parameters_.device(), mean, tensor.gradient);
    }
    return std::exchange(samples_, 0);
  }

 private:
  struct Mean {
    Buffer<T> values;
    bool begun = false;
  };

  void add_to(Mean& mean, const Tensor& tensor, detail::Blend<T> blend) const {
    const D& device = parameters_.device();
    if (tensor.gradient.empty() || tensor.options.frozen) {
      if (mean.begun) detail::convert<T>(device, mean.values.span(), mean.values.span(), blend.old_share);
      return;
    }
    if (mean.values.empty()) mean.values = device.template allocate<T>(tensor.weights.size());
    detail::visit_tensor<T>(tensor.gradient, [&](auto gradient) {
      std::exchange(mean.begun, true)
          ? device.template for_each<T>(blend, detail::read_only(gradient), mean.values.span())
          : detail::convert<T>(device, gradient, mean.values.span(), blend.new_share);
    });
  }

  void take_back() {
    for (std::size_t slot = 0; slot < means_.size(); ++slot) {
      const Tensor& tensor = parameters_[{slot}];
      if (detail::overlap(tensor.gradient.bytes(), std::as_bytes(means_[slot].values.span())))
        parameters_.table()->rebind({slot}, tensor.weights, {});
    }
  }

  Parameters<T, D> parameters_;
  std::vector<Mean> means_;
  std::int64_t samples_ = 0;
};

}  // namespace gradwire
