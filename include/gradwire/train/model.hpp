#pragma once

// What a `Trainer` asks of models and data.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include "gradwire/core/tensor_table.hpp"
#include "gradwire/train/tally.hpp"

namespace gradwire {

/// The indices of a batch's samples. It is never empty.
using Batch = std::span<const std::size_t>;

/// A model's result on one batch.
struct Score {
  double loss = 0;  ///< The mean over the batch, without the loss scale.
  /// The right predictions, out of `count` if that is set, or else out of the samples.
  Count correct = 0;
  /// The number of items, such as tokens, that the loss and the gradients are the mean over. It weighs the
  /// batch against others, and may be 0. The default is the batch's size.
  std::optional<Count> count{};
};

/// An optional last argument of a model's `train_batch` and `evaluate_batch`.
struct BatchContext {
  double loss_scale;   ///< The model must multiply its gradients by this factor.
  std::uint64_t seed;  ///< The seed differs by step, rank and batch, and is the same in a resumed run.
  Tally& metrics;
  /// Under `overlap`, says that a gradient is final. Otherwise it does nothing.
  detail::FunctionRef<void(Slot)> ready;
  /// For gradwire's own use.
  std::optional<detail::FunctionRef<void(Count)>> take_count{};

  /// Gives the batch's `Score::count` early. Under `overlap` that must come before the first `ready`.
  void set_count(Count count) const {
    if (take_count) (*take_count)(count);
  }
};

/// A stream of this rank's own batches, whose number need not be known. `restart(pass)` begins a pass,
/// counted from 0, and `next(batch_size)` gives an optional batch, whose `size()` is its number of samples.
///
/// For recurrent models a batch may have `resets()`, the rows for which the model's `reset_state(row)` is
/// called first, and `warm_up`, which makes the batch run forward only and count for nothing.
template <class Data>
concept BatchStream = requires(Data& data, std::int64_t pass, std::size_t batch_size) {
  data.restart(pass);
  { data.next(batch_size)->size() } -> std::integral;
};

/// An indexed data set, of which every rank has the whole. If it has `load(Batch, seed) const`, the model
/// gets what that returns. Otherwise the model gets the data set and the `Batch`.
template <class Data>
concept Dataset = !BatchStream<Data> && requires(const Data& data) {
  { data.size() } -> std::integral;
};

namespace detail {

template <class Data>
concept Loads =
    Dataset<Data> && requires(const Data& data, Batch batch, std::uint64_t seed) { data.load(batch, seed); };

template <class Data>
concept Indexed = Dataset<Data> && !Loads<Data>;

template <class Data>
struct BatchType {
  using type = Batch;
};
template <Loads Data>
struct BatchType<Data> {
  using type = std::remove_cvref_t<decltype(std::declval<const Data&>().load(Batch(), 0))>;
};
template <BatchStream Data>
struct BatchType<Data> {
  using type = std::remove_cvref_t<decltype(*std::declval<Data&>().next(1))>;
};
template <class Data>
using BatchOf = typename BatchType<Data>::type;

template <class R>
concept LossOrScore = std::convertible_to<R, double> || std::same_as<R, Score>;

template <class M, class... Arguments>
concept Trains = requires(M& model, Arguments&... arguments) {
  { model.train_batch(arguments...) } -> LossOrScore;
};
template <class M, class... Arguments>
concept Evaluates = requires(M& model, Arguments&... arguments) {
  { model.evaluate_batch(arguments...) } -> std::same_as<Score>;
};
template <class M, class... Input>
concept TrainsOn = Trains<M, Input...> || Trains<M, Input..., BatchContext>;
template <class M, class... Input>
concept EvaluatesOn = Evaluates<M, Input...> || Evaluates<M, Input..., BatchContext>;

// A compiler names these concepts in its error when a model does not fit.

template <class Data>
concept DatasetOrBatchStream = Dataset<Data> || BatchStream<Data>;
template <class M, class Data>
concept HasTrainBatch =
    (Indexed<Data> && TrainsOn<M, const Data, Batch>) || (!Indexed<Data> && TrainsOn<M, BatchOf<Data>>);
template <class M, class Data>
concept HasEvaluateBatch =
    (Indexed<Data> && EvaluatesOn<M, const Data, Batch>) || (!Indexed<Data> && EvaluatesOn<M, BatchOf<Data>>);

}  // namespace detail

/// `train_batch` sets the gradients to their mean over the batch, and returns the mean loss or a `Score`.
/// `evaluate_batch` returns a `Score`. A model may also have:
///
/// - `before_evaluation()`, which may estimate its buffers anew before the ranks average them.
/// - `visit_state(visit)`, for what else it needs in a checkpoint.
template <class M, class Data>
concept Model =
    detail::DatasetOrBatchStream<Data> && detail::HasTrainBatch<M, Data> && detail::HasEvaluateBatch<M, Data>;

}  // namespace gradwire
