#pragma once

#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/optim/schedule.hpp"
#include "gradwire/sync/strategy.hpp"
#include "gradwire/train/metrics.hpp"
#include "gradwire/train/sampler.hpp"

namespace gradwire {

/// The indices of a batch's samples. It is never empty.
using Batch = std::span<const std::size_t>;

/// Every rank has the whole data set, and the model alone looks inside it.
template <class Data>
concept Dataset = requires(const Data& data) {
  { data.size() } -> std::integral;
};

/// `train_batch` sets the gradients to their mean over the batch, and returns the mean loss.
template <class M, class Data>
concept Model = Dataset<Data> && requires(M& model, const Data& data, Batch batch) {
  { model.train_batch(data, batch) } -> std::convertible_to<double>;
  { model.evaluate_batch(data, batch) } -> std::same_as<Score>;
};

struct TrainerOptions {
  Count epochs = 1;
  Count batch_size = 64;  ///< Per rank.
  Seed seed = 0;          ///< Of the order of the samples.
  bool shuffle = true;
  Schedule schedule = Constant{};
  /// Both are called on every rank.
  std::function<void(const StepReport&)> on_step{};
  std::function<void(const EpochReport&)> on_epoch{};
};

/// The whole loop. All ranks make the same calls; the model and the strategy must outlive it.
template <class M, Strategy S>
class Trainer {
 public:
  Trainer(M& model, S& strategy, TrainerOptions options = {})
      : model_(&model), strategy_(&strategy), options_(std::move(options)) {
    if (options_.epochs < 0 || options_.batch_size < 1) {
      throw InvalidArgument(detail::text("a Trainer got epochs ", std::int64_t{options_.epochs},
                                         " and batch_size ", std::int64_t{options_.batch_size},
                                         ". They must be at least 0 and 1."));
    }
    if (!options_.schedule) options_.schedule = Constant{};
  }

  /// Trains, and validates after each epoch.
  template <Dataset Train, Dataset Validation>
    requires Model<M, Train> && Model<M, Validation>
  std::vector<EpochReport> fit(const Train& train, const Validation& validation) {
    return run(train, [&] { return evaluate(validation); });
  }

  template <Dataset Train>
    requires Model<M, Train>
  std::vector<EpochReport> fit(const Train& train) {
    return run(train, [] { return Metrics{}; });
  }

  /// Each rank scores its share of `data`, and all get the result for the whole.
  template <Dataset Data>
    requires Model<M, Data>
  Metrics evaluate(const Data& data) {
    const Sampler sampler = agreed_sampler(data.size(), false);
    detail::Tally tally;
    for (std::int64_t step = 0; step < sampler.steps(); ++step) {
      const Batch batch = sampler.batch(step);
      if (!batch.empty()) tally.add(batch.size(), model_->evaluate_batch(data, batch));
    }
    return tally.over_all_ranks(strategy_->world());
  }

 private:
  using Rate = std::remove_reference_t<decltype(std::declval<S&>().optimizer().lr)>;

  /// Scales the rate for one step, so that between steps it is the user's to read and change.
  class ScaledRate {
   public:
    ScaledRate(Rate& rate, double factor)
        : rate_(rate), base_(std::exchange(rate, static_cast<Rate>(double{rate} * factor))) {}
    ScaledRate(const ScaledRate&) = delete;
    ScaledRate& operator=(const ScaledRate&) = delete;
    ~ScaledRate() { rate_ = base_; }

   private:
    Rate& rate_;
    Rate base_;
  };

  template <Dataset Train>
  std::vector<EpochReport> run(const Train& train, detail::FunctionRef<Metrics()> validate) {
    Sampler sampler = agreed_sampler(train.size(), options_.shuffle);
    if (train.size() == 0) throw InvalidArgument("the training set is empty.");
    std::vector<EpochReport> reports;
    for (std::int64_t epoch = 0; epoch < options_.epochs; ++epoch) {
      EpochReport& report = reports.emplace_back(train_epoch(train, sampler, epoch));
      report.validation = validate();
      if (options_.on_epoch) options_.on_epoch(report);
    }
    return reports;
  }

  template <Dataset Train>
  EpochReport train_epoch(const Train& train, Sampler& sampler, std::int64_t epoch) {
    const auto start = std::chrono::steady_clock::now();
    EpochReport report;
    detail::Tally tally;
    sampler.start_epoch(epoch);
    for (std::int64_t i = 0; i < sampler.steps(); ++i) {
      const Batch batch = sampler.batch(i);
      StepReport step{epoch + 1, epoch * sampler.steps() + i + 1, options_.epochs * sampler.steps(), 0, 0,
                      {}};
      if (!batch.empty()) step.loss = static_cast<double>(model_->train_batch(train, batch));
      {
        const ScaledRate scaled(strategy_->optimizer().lr, options_.schedule(step.step - 1, step.steps));
        step.lr = double{strategy_->optimizer().lr};
        step.result = strategy_->step({.samples = batch.size()});
      }
      if (step.result.applied) {
        tally.add(batch.size(), {.loss = step.loss});
      } else {
        ++report.skipped_steps;
      }
      if (options_.on_step) options_.on_step(step);
    }
    report.epoch = epoch + 1;
    report.train_loss = tally.over_all_ranks(strategy_->world()).loss;
    report.train_seconds = Seconds(std::chrono::steady_clock::now() - start).count();
    return report;
  }

  /// Ranks that differed in any of these would see some samples twice and others never.
  Sampler agreed_sampler(Count samples, bool shuffle) {
    AnyBackend& world = strategy_->world();
    detail::Agreement agreement;
    agreement.add("the size of the data set", detail::text(std::int64_t{samples}));
    agreement.add("epochs", detail::text(std::int64_t{options_.epochs}));
    agreement.add("batch_size", detail::text(std::int64_t{options_.batch_size}));
    agreement.add("the order of samples",
                  shuffle ? detail::text("seed ", std::uint64_t{options_.seed}) : "no shuffle");
    world.channel().run(
        "Trainer", [&] { agreement.require(world.channel(), "Give every rank the same data and options."); });
    return Sampler({samples, options_.batch_size, world.rank(), world.size(), options_.seed, shuffle});
  }

  M* model_;
  S* strategy_;
  TrainerOptions options_;
};

}  // namespace gradwire
