#pragma once

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire/train/loop.hpp"

namespace gradwire {

/// The whole training loop. All ranks make the same calls, and the model and the strategy must outlive the
/// trainer. Data is a `Dataset` or a `BatchStream`. See `Run` for its other members, and `add` for callbacks.
template <class M, Strategy S>
class Trainer : public detail::TrainingLoop {
 public:
  Trainer(M& model, S& strategy, TrainerOptions options = {})
      : TrainingLoop(learner_for(model, strategy, strategy.parameters()), std::move(options)),
        model_(&model) {}

  /// Trains, and validates after each epoch. It goes on from where a stop or a checkpoint has left the run,
  /// and starts anew once an earlier call has finished it.
  template <class Train, class Validation>
    requires Model<M, std::remove_reference_t<Train>> && Model<M, std::remove_reference_t<Validation>>
  std::vector<EpochReport> fit(Train&& train, Validation&& validation) {
    auto training = source_of(train);
    auto validating = source_of(validation);
    return fit_on(training, &validating);
  }

  template <class Train>
    requires Model<M, std::remove_reference_t<Train>>
  std::vector<EpochReport> fit(Train&& train) {
    auto training = source_of(train);
    return fit_on(training, nullptr);
  }

  /// Ranks average their buffers, each scores its share of `data`, and all get the result for the whole.
  template <class Data>
    requires Model<M, std::remove_reference_t<Data>>
  Metrics evaluate(Data&& data) {
    auto source = source_of(data);
    return evaluate_on(source);
  }

 private:
  template <Real T, Device D>
  static std::unique_ptr<detail::Learner> learner_for(M& model, S& strategy,
                                                      const Parameters<T, D>& parameters) {
    static_assert(detail::HasKnobs<S>, "a strategy's optimizer() must return a reference to an Optimizer");
    return std::make_unique<detail::LearnerOf<M, T, D>>(model, strategy, parameters);
  }

  template <class Data>
  [[nodiscard]] auto source_of(Data& data) const {
    return detail::BatchSourceOf<M, std::conditional_t<Dataset<Data>, const Data, Data>>(
        *model_, data, world(), parameters());
  }

  M* model_;
};

}  // namespace gradwire
