#pragma once

// Brings the batches of each step from the data to the model. No other part of the loop is instantiated per
// type of data.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/step/any_parameters.hpp"
#include "gradwire/train/dealer.hpp"
#include "gradwire/train/model.hpp"
#include "gradwire/train/prefetch.hpp"
#include "gradwire/train/run_plan.hpp"
#include "gradwire/train/sampler.hpp"
#include "gradwire/train/sequences.hpp"

namespace gradwire::detail {

/// A `Score` in which every field but the loss may be missing.
struct BatchScore {
  double loss = 0;
  std::optional<double> correct{};
  std::optional<Count> count{};

  BatchScore(double mean_loss) : loss(mean_loss) {}
  BatchScore(const Score& score)
      : loss(score.loss), correct(static_cast<double>(score.correct)), count(score.count) {}
};

class BatchSource {
 public:
  virtual ~BatchSource() = default;

  /// Returns the number of samples, or nothing for a stream.
  [[nodiscard]] virtual std::optional<std::size_t> size() const = 0;
  [[nodiscard]] virtual bool trains_with_context() const = 0;

  /// Starts to read the rest of the pass that `from` is in.
  virtual void open(const RunPlan& plan, const Position& from) = 0;
  virtual void close() = 0;

  /// Loads the batches of the next step, and returns the samples of each. A warm-up batch has 0.
  virtual std::span<const std::size_t> fetch() = 0;
  /// Like `fetch`, for any step of the pass and any rank's share of it. A stream gives its next batches.
  virtual std::span<const std::size_t> fetch_at(const Position& at, int data_rank) = 0;
  /// Like `fetch`, for any samples of any pass. A stream has none.
  virtual std::span<const std::size_t> fetch_lot(const Lot& lot, std::size_t batch_size) = 0;
  /// Returns the weight of a batch in the means, which holds unless the model gives a count.
  [[nodiscard]] virtual std::size_t count_of(std::size_t batch) const = 0;

  virtual BatchScore train(std::size_t batch, BatchContext& context) = 0;
  virtual BatchScore evaluate(std::size_t batch, BatchContext& context) = 0;
};

template <class B>
concept MayWarmUp = requires(const B& batch) { static_cast<bool>(batch.warm_up); };
template <class B>
concept ResetsRows = requires(const B& batch) { batch.resets(); };

/// Reads one rank's batches, step by step, to the end of a pass.
template <class Data>
class PassReader {
 public:
  struct Batches {
    std::vector<BatchOf<Data>> items;
    std::vector<std::size_t> samples;
  };

  PassReader(Data& data, const RunPlan& plan, const Position& from, int rank, int ranks)
      : data_(&data), plan_(plan), at_(from), pass_(from.pass), rank_(rank) {
    if constexpr (BatchStream<Data>) {
      data.restart(pass_);
      for (std::int64_t back = from.steps_in_pass; back > 0; --back)
        read({from.epoch, from.step - back, pass_, std::max<std::int64_t>(from.steps_in_epoch - back, 0),
              from.passes_in_epoch},
             rank);
    } else {
      sampler_.emplace(SamplerOptions{data.size(), 1, rank, ranks, plan.options().seed,
                                      plan.options().shuffle, plan.options().drop_last});
      if (pass_ > 0) sampler_->start_epoch(pass_);
    }
  }

  std::optional<Batches> next() {
    if (at_.pass != pass_ || !plan_.has_step(at_) || exhausted_) return std::nullopt;
    Batches batches = read(at_, rank_);
    plan_.advance(at_);
    return batches;
  }

  Batches read(const Position& at, int /*data_rank*/)
    requires BatchStream<Data>
  {
    const BatchShape shape = plan_.shape_at(at);
    Batches batches;
    for (std::size_t counted = 0; counted < shape.batches && rank_ < shape.replicas && !exhausted_;) {
      auto batch = data_->next(shape.batch_size);
      exhausted_ = !batch;
      if (!batch || batch->size() == 0)
        continue;  // NOLINT(readability-container-size-empty): it may lack empty
      auto samples = static_cast<std::size_t>(batch->size());
      if (plan_.options().drop_last && samples < shape.batch_size) continue;
      if constexpr (MayWarmUp<BatchOf<Data>>) samples = batch->warm_up ? 0 : samples;
      counted += samples > 0 ? 1 : 0;
      batches.samples.push_back(samples);
      batches.items.push_back(std::move(*batch));
    }
    return batches;
  }

  Batches read(const Position& at, int data_rank)
    requires Dataset<Data>
  {
    const BatchShape shape = plan_.shape_at(at);
    return load(sampler_.value().batch_at(at.samples_in_pass, shape.per_rank(), shape.replicas, data_rank),
                shape.batch_size);
  }

  Batches read(const Lot& lot, std::size_t batch_size)
    requires Dataset<Data>
  {
    if (lot.samples.empty()) return {};
    if (std::exchange(pass_, lot.pass) != lot.pass) sampler_.value().start_epoch(pass_);
    return load(lot.samples.intersect({0, sampler_.value().order().size()}).of(sampler_.value().order()),
                batch_size);
  }

 private:
  [[nodiscard]] Batches load(Batch own, std::size_t batch_size) const
    requires Dataset<Data>
  {
    Batches batches;
    const Partition parts{own.size(), static_cast<int>(ceil_div(own.size(), batch_size))};
    for (int i = 0; i < parts.parts; ++i) {
      const Batch batch = parts[i].of(own);
      batches.samples.push_back(batch.size());
      if constexpr (Loads<Data>) {
        batches.items.push_back(
            std::as_const(*data_).load(batch, derive(~plan_.options().seed, pass_, batch[0])));
      } else {
        batches.items.push_back(batch);
      }
    }
    return batches;
  }

  Data* data_;
  RunPlan plan_;
  Position at_;
  std::int64_t pass_;
  int rank_;
  bool exhausted_ = false;
  std::optional<Sampler> sampler_;
};

template <class M, class Data>
  requires Model<M, Data>
class BatchSourceOf final : public BatchSource {
 public:
  BatchSourceOf(M& model, Data& data, const AnyBackend& world, AnyParameters parameters)
      : model_(&model), data_(&data), world_(&world), parameters_(std::move(parameters)) {}

  [[nodiscard]] std::optional<std::size_t> size() const override {
    if constexpr (Dataset<Data>) {
      return static_cast<std::size_t>(data_->size());
    } else {
      return std::nullopt;
    }
  }

  [[nodiscard]] bool trains_with_context() const override {
    if constexpr (Indexed<Data>) {
      return Trains<M, const Data, Batch, BatchContext>;
    } else {
      return Trains<M, BatchOf<Data>, BatchContext>;
    }
  }

  void open(const RunPlan& plan, const Position& from) override {
    close();
    reader_ = std::make_unique<Reader>(*data_, plan, from, world_->rank(), world_->size());
    const Count depth = Indexed<Data> ? Count(0) : plan.options().prefetch;
    ahead_ = std::make_unique<Prefetch<Batches>>(depth, [this, depth] {
      if (depth > 0) parameters_.make_device_current();
      return reader_->next();
    });
  }

  void close() override { ahead_.reset(); }

  std::span<const std::size_t> fetch() override {
    current_ = ahead_->next().value_or(Batches());
    return current_.samples;
  }

  std::span<const std::size_t> fetch_at(const Position& at, int data_rank) override {
    current_ = reader_->read(at, data_rank);
    return current_.samples;
  }

  std::span<const std::size_t> fetch_lot([[maybe_unused]] const Lot& lot,
                                         [[maybe_unused]] std::size_t batch_size) override {
    if constexpr (Dataset<Data>) current_ = reader_->read(lot, batch_size);
    return current_.samples;
  }

  [[nodiscard]] std::size_t count_of(std::size_t batch) const override {
    if constexpr (std::derived_from<BatchOf<Data>, SequenceBatch>) {
      if (current_.samples[batch] > 0)
        return static_cast<const SequenceBatch&>(current_.items[batch]).count();
    }
    return current_.samples[batch];
  }

  BatchScore train(std::size_t batch, BatchContext& context) override {
    return present(batch, [&]<class... Input>(Input&... input) -> BatchScore {
      if constexpr (Trains<M, Input..., BatchContext>) {
        return score_of(model_->train_batch(input..., context));
      } else {
        return score_of(model_->train_batch(input...));
      }
    });
  }

  BatchScore evaluate(std::size_t batch, BatchContext& context) override {
    return present(batch, [&]<class... Input>(Input&... input) -> BatchScore {
      if constexpr (Evaluates<M, Input..., BatchContext>) {
        return model_->evaluate_batch(input..., context);
      } else {
        return model_->evaluate_batch(input...);
      }
    });
  }

 private:
  using Reader = PassReader<Data>;
  using Batches = typename Reader::Batches;

  static BatchScore score_of(const Score& score) { return score; }
  static BatchScore score_of(const std::convertible_to<double> auto& loss) {
    return static_cast<double>(loss);
  }

  template <class Call>
  BatchScore present(std::size_t index, const Call& call) {
    BatchOf<Data>& batch = current_.items[index];
    if constexpr (ResetsRows<BatchOf<Data>>) {
      for (const auto row : batch.resets()) model_->reset_state(row);
    }
    if constexpr (Indexed<Data>) {
      return call(std::as_const(*data_), batch);
    } else {
      return call(batch);
    }
  }

  M* model_;
  Data* data_;
  const AnyBackend* world_;
  AnyParameters parameters_;
  std::unique_ptr<Reader> reader_;
  Batches current_;
  std::unique_ptr<Prefetch<Batches>> ahead_;
};

}  // namespace gradwire::detail
