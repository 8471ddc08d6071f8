#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "gradwire/step/dense_exchange.hpp"
#include "gradwire/step/feedback_state.hpp"

namespace gradwire::detail {

/// The exchange of a plan's buckets among the ranks of one channel, up to their verdict.
template <Real T, Device D>
class Stage {
 public:
  /// With the arguments of a `StepContext`.
  template <class... Args>
  GRADWIRE_COLD explicit Stage(const TensorTable& table, Args&&... args)
      : step_(table, std::forward<Args>(args)...) {}
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage() = default;

  /// Once the context has its channel. Without a `codec_exchange`, all buckets are dense. `compresses` is
  /// that of `provide_feedback`.
  GRADWIRE_COLD void attach(std::unique_ptr<Exchange<T, D>> codec_exchange, const SyncOptions& options,
                            bool compresses) {
    step_.codec_exchange = std::move(codec_exchange);
    if (!step_.per_host()) provide_feedback(step_, options, compresses);
    dense_exchange_.attach(step_);
    if (step_.codec_exchange) step_.codec_exchange->attach(step_);
  }

  /// Goes on among the ranks of another channel, with the same buckets and feedback.
  GRADWIRE_COLD void regroup(const std::shared_ptr<Channel>& channel) {
    step_.world = step_.channel = channel;
    step_.plan.deal(step_.table.parameters(), step_.codec, step_.ranks());
    step_.agreement = StepAgreement(step_.table, step_.plan.buckets(), step_.ranks());
    step_.votes = VoteCounter<D>(step_.device, step_.ranks(), step_.plan, step_.votes.clip_norm());
    step_.means = Means<T, D>(step_.table, step_.plan);
    step_.unreported = 0;
    dense_exchange_.attach(step_);
    if (step_.codec_exchange) step_.codec_exchange->attach(step_);
  }

  void submit(std::size_t index, bool overlapped) {
    const Bucket& bucket = step_.bucket(index);
    if (!step_.agreement.uses_any(bucket)) return;
    bucket.compressed ? step_.codec_exchange->submit(index) : dense_exchange_.submit(index);
    // A wire that sends only when it is waited for would hold the bucket back until backward has ended.
    if (overlapped && !step_.channel->device().group().wire().sends_early()) drain();
  }

  void drain() const { step_.channel->device().scheduler().drain(); }

  /// Ends the exchange, and takes the verdict unless `goes_on` returns false. `hash_weights` adds to the
  /// checksum that it is given. On the host the vote leaves as soon as it is known, so that it shares a
  /// flight with the last messages.
  bool vote(FunctionRef<void(double*)> hash_weights, FunctionRef<bool()> goes_on, double ceiling) {
    const auto cast = [&, this] {
      hash_weights(step_.votes.checksum());
      step_.votes.cast(*step_.channel, step_.device, step_.own_weight());
    };
    step_.channel->device().scheduler().run_while([this] { return step_.unreported > 0; });
    if (VoteCounter<D>::votes_early) cast();
    if (!goes_on()) return false;
    drain();
    const bool has_late_findings = step_.codec_exchange && step_.codec_exchange->conclude();
    if (!VoteCounter<D>::votes_early) {
      cast();
    } else if (has_late_findings) {
      step_.votes.cast_again(*step_.channel, step_.device, step_.own_weight());
    }
    step_.votes.decide(*step_.channel, step_.device, ceiling);
    return true;
  }

  [[nodiscard]] StepContext<T, D>& context() { return step_; }
  [[nodiscard]] const StepContext<T, D>& context() const { return step_; }

 private:
  StepContext<T, D> step_;
  DenseExchange<T, D> dense_exchange_;
};

}  // namespace gradwire::detail
