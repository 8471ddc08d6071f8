#pragma once

#include <ATen/Context.h>
#include <torch/nn/module.h>
#include <torch/types.h>
#include <mutex>
#include <optional>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "gradwire/core/state.hpp"
#include "gradwire/train/learner.hpp"
#include "gradwire/train/model.hpp"

namespace gradwire {

/// A `Score` whose fields are tensors of one element. The last two are optional.
struct TorchScore {
  at::Tensor loss;
  at::Tensor correct{};
  at::Tensor count{};
};

namespace detail {

template <class R>
concept LossOrTorchScore = std::same_as<R, at::Tensor> || std::same_as<R, TorchScore>;

template <class F, class... Arguments>
concept GivesLoss = requires(F& forward, Arguments&... arguments) {
  { forward(arguments...) } -> LossOrTorchScore;
};

template <class F, class... Input>
concept GivesLossOn = GivesLoss<F, Input...> || GivesLoss<F, Input..., BatchContext>;

template <class M>
concept ResetsState = requires(M& module, std::size_t row) { module.reset_state(row); };

/// Seeds a device's generator, and afterwards gives it its state back, so that the user's own draws go on.
class SeededGenerator {
 public:
  SeededGenerator(std::optional<at::Device> device, std::uint64_t seed) {
    if (!device) return;
    generator_ = at::globalContext().defaultGenerator(*device);
    const std::scoped_lock lock(generator_.mutex());
    state_ = generator_.get_state();
    generator_.set_current_seed(seed);
  }

  SeededGenerator(const SeededGenerator&) = delete;
  SeededGenerator& operator=(const SeededGenerator&) = delete;

  ~SeededGenerator() {  // NOLINT(bugprone-exception-escape): a generator takes its own state
    if (!generator_.defined()) return;
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(state_);
  }

 private:
  at::Generator generator_;
  at::Tensor state_;
};

/// Puts a module into evaluation mode. Afterwards each submodule has its own mode again, so a part that the
/// user keeps out of training stays so.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& root) {
    root.apply([&](torch::nn::Module& module) { before_.emplace_back(&module, module.is_training()); });
    root.eval();
  }
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode() {
    for (const auto& [module, training] : before_) {
      if (module->is_training() != training) module->train(training);
    }
  }

 private:
  std::vector<std::pair<torch::nn::Module*, bool>> before_;  ///< Parents come first.
};

}  // namespace detail

/// Makes a `Model` of a module and its loss. `forward` gets the arguments of `train_batch`, and returns the
/// mean loss or a `TorchScore`. The wrapper sets the module's mode, clears its gradients and runs backward.
/// It seeds LibTorch's generators with the batch's seed, so that dropout repeats in a resumed run. The module
/// must outlive the wrapper, and may have a `Model`'s optional members.
template <std::derived_from<torch::nn::Module> M, std::move_constructible Forward>
class TorchModel {
 public:
  TorchModel(M& module, Forward forward) : module_(&module), forward_(std::move(forward)) {}

  template <class Loaded>
    requires detail::GivesLossOn<Forward, Loaded>
  auto train_batch(Loaded& batch, BatchContext& context) {
    return train(context, batch);
  }
  template <class Data>
    requires detail::GivesLossOn<Forward, const Data, Batch>
  auto train_batch(const Data& data, Batch batch, BatchContext& context) {
    return train(context, data, batch);
  }

  template <class Loaded>
    requires detail::GivesLossOn<Forward, Loaded>
  Score evaluate_batch(Loaded& batch, BatchContext& context) {
    return evaluate(context, batch);
  }
  template <class Data>
    requires detail::GivesLossOn<Forward, const Data, Batch>
  Score evaluate_batch(const Data& data, Batch batch, BatchContext& context) {
    return evaluate(context, data, batch);
  }

  void before_evaluation()
    requires detail::PreparesEvaluation<M>
  {
    module_->before_evaluation();
  }
  void visit_state(StateVisitor visit)
    requires Stateful<M>
  {
    module_->visit_state(visit);
  }
  void reset_state(std::size_t row)
    requires detail::ResetsState<M>
  {
    module_->reset_state(row);
  }

 private:
  template <class... Input>
  auto train(BatchContext& context, Input&... input) {
    const detail::SeededGenerator on_host(at::Device(at::kCPU), context.seed), on_gpu(gpu(), context.seed);
    module_->zero_grad();
    if (!module_->is_training()) module_->train();
    const auto result = run(context, input...);
    const std::optional<Count> count = count_in(result);
    if (count) context.set_count(*count);
    if (count.value_or(1) > 0) (loss_in(result) * context.loss_scale).backward();
    return numbers_in(result);
  }

  template <class... Input>
  Score evaluate(BatchContext& context, Input&... input) {
    const at::NoGradGuard no_grad;
    const detail::EvaluationMode mode(*module_);
    return Score{numbers_in(run(context, input...))};
  }

  template <class... Input>
  auto run(BatchContext& context, Input&... input) {
    if constexpr (detail::GivesLoss<Forward, Input..., BatchContext>) {
      return forward_(input..., context);
    } else {
      return forward_(input...);
    }
  }

  [[nodiscard]] std::optional<at::Device> gpu() {
    if (!device_) {
      const std::vector<at::Tensor> all = module_->parameters();
      device_ = all.empty() ? at::Device(at::kCPU) : all[0].device();
    }
    return device_->is_cpu() ? std::nullopt : device_;
  }

  static const at::Tensor& loss_in(const at::Tensor& loss) { return loss; }
  static const at::Tensor& loss_in(const TorchScore& score) { return score.loss; }
  static std::optional<Count> count_in(const at::Tensor& /*loss*/) { return std::nullopt; }
  static std::optional<Count> count_in(const TorchScore& score) {
    return score.count.defined() ? std::optional<Count>(score.count.item<std::int64_t>()) : std::nullopt;
  }
  static double numbers_in(const at::Tensor& loss) { return loss.item<double>(); }
  static Score numbers_in(const TorchScore& score) {
    return {numbers_in(score.loss), score.correct.defined() ? score.correct.item<std::int64_t>() : 0,
            count_in(score)};
  }

  M* module_;
  Forward forward_;
  std::optional<at::Device> device_;
};

}  // namespace gradwire
