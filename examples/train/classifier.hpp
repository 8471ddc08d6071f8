#pragma once

#include <cstdint>
#include <functional>
#include <gradwire/core/parameters.hpp>
#include <gradwire/train/model.hpp>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "device_engine.hpp"
#include "loader.hpp"
#include "loss.hpp"
#include "network.hpp"

namespace train {

struct ClassifierOptions {
  std::string model = "mlp";
  std::uint64_t seed = 0;
  /// With "fp16" or "bf16", weights and gradients are kept in that type. The arithmetic is in float.
  std::string precision = "fp32";
  std::optional<std::size_t> auc_class{};  ///< The class whose ROC AUC against all others is reported.
  std::function<gradwire::TensorOptions(const std::string& name)> tensor_options{};
};

struct CopyValue {
  template <class V>
  GRADWIRE_INLINE void operator()(const V& from, V& to) const {
    to = from;
  }
};

/// A network as a `gradwire::Model`.
template <gradwire::Device D>
class Classifier {
 public:
  /// It takes images such as `like`.
  Classifier(DeviceEngine<D>& engine, const Images& like, const ClassifierOptions& options)
      : network_(engine, plan_of(options.model, like.classes), {1, like.channels, like.height, like.width},
                 options.seed),
        parameters_(engine.device()),
        classes_(like.classes),
        auc_class_(options.auc_class) {
    for (const Network::Weight& weight : network_.weights()) {
      const auto chosen =
          options.tensor_options ? options.tensor_options(weight.name) : gradwire::TensorOptions();
      if (options.precision == "fp16") {
        add_rounded<gradwire::Half>(weight, chosen);
      } else if (options.precision == "bf16") {
        add_rounded<gradwire::BFloat16>(weight, chosen);
      } else {
        parameters_.add(weight.name, weight.values.span(), weight.gradient.span(), weight.shape, chosen);
      }
    }
  }

  gradwire::Parameters<float, D>& parameters() { return parameters_; }

  /// A row for each image, until the next call.
  std::span<float> scores(const Inputs& inputs, std::mt19937_64* noise = nullptr) {
    for (const Rounded& tensor : rounded_) tensor.widen_weights();
    return network_.forward(inputs.pixels, noise);
  }

  gradwire::Score train_batch(const Inputs& inputs, gradwire::BatchContext& context) {
    std::mt19937_64 noise(context.seed);
    const std::span<float> rows = scores(inputs, &noise);
    const std::int64_t correct = count_in_top(1, rows, inputs);
    const double loss = cross_entropy(rows, inputs.targets, classes_, static_cast<float>(context.loss_scale));
    network_.backward(rows, [&](std::size_t slot) {
      if (!rounded_.empty()) rounded_[slot].round_gradient();
      context.ready({slot});
    });
    return {.loss = loss, .correct = correct};
  }

  gradwire::Score evaluate_batch(const Inputs& inputs, gradwire::BatchContext& context) {
    const std::span<float> rows = scores(inputs);
    const std::size_t samples = inputs.labels.size();
    context.metrics.add(
        "top5", static_cast<double>(count_in_top(5, rows, inputs)) / static_cast<double>(samples), samples);
    for (std::size_t i = 0; i < samples && auc_class_; ++i)
      context.metrics.add_auc("auc", probability_of(*auc_class_, rows.subspan(i * classes_, classes_)),
                              inputs.labels[i] == *auc_class_);
    const std::int64_t correct = count_in_top(1, rows, inputs);
    return {.loss = cross_entropy(rows, inputs.targets, classes_), .correct = correct};
  }

 private:
  struct Rounded {
    std::function<void()> widen_weights, round_gradient;
  };

  template <gradwire::Element E>
  void add_rounded(const Network::Weight& weight, const gradwire::TensorOptions& options) {
    const std::size_t count = weight.values.size();
    const auto memory =
        std::make_shared<gradwire::Buffer<E>>(parameters_.device().template allocate<E>(2 * count));
    const std::span<E> values = memory->span().first(count), gradient = memory->span().last(count);
    parameters_.add(weight.name, values, gradient, weight.shape, options);
    const D* device = &parameters_.device();
    device->for_each(CopyValue{}, weight.values.view(), values);
    rounded_.push_back({[device, memory, values, wide = weight.values] {
                          device->for_each(CopyValue{}, std::span<const E>(values), wide.span());
                        },
                        [device, gradient, wide = weight.gradient] {
                          device->for_each(CopyValue{}, wide.view(), gradient);
                        }});
  }

  [[nodiscard]] std::int64_t count_in_top(int k, std::span<const float> rows, const Inputs& inputs) const {
    std::int64_t count = 0;
    for (std::size_t i = 0; i < inputs.labels.size(); ++i)
      count += gradwire::in_top(k, rows.subspan(i * classes_, classes_), inputs.labels[i]) ? 1 : 0;
    return count;
  }

  Network network_;
  gradwire::Parameters<float, D> parameters_;
  std::size_t classes_;
  std::optional<std::size_t> auc_class_;
  std::vector<Rounded> rounded_;  ///< One for each tensor, or none in fp32.
};

}  // namespace train
