#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/verdict.hpp"
#include "gradwire/step/inflow.hpp"
#include "gradwire/step/step_agreement.hpp"
#include "gradwire/strategy/server/weight_client.hpp"

namespace gradwire::detail {

/// One worker's side of a step with a parameter server: it turns the gradients into a push, and the replies
/// into a result. It keeps the codec's residual, and the velocity of DANA or `Dgc`.
template <Real T>
class Pusher {
 public:
  GRADWIRE_COLD Pusher(HostStaging<T>& staging, ServerConnection& connection, int worker)
      : staging_(&staging), connection_(&connection), worker_(worker) {
    const CodecTraits& codec = config().codec.traits();
    feedback_.masks = codec.correction.has_value();
    feedback_.residual_decay = config().sync.residual_decay;
    if (codec.correction || config().workers_keep_momentum())
      feedback_.velocity = Carry(staging.host, config().layout.count);
    if (config().sync.feedback.value_or(codec.feedback))
      feedback_.residual = Carry(staging.host, lossy_count());
    // An asynchronous worker clips its gradient before feedback sees it.
    if (feedback_.enabled() && !config().options.asynchronous)
      inflow_limit_ = InflowLimit(config().sync.clip_norm);
  }

  /// Fills the request and the payload for each server.
  void prepare(const StepOptions& options, const Knobs& knobs, std::uint64_t fingerprint) {
    validate(options);
    staging_->has_begun = true;
    request_ = Request{.type = RequestType::push,
                       .skip = options.skip,
                       .stop = options.stop,
                       .pushes = pushes_,
                       .samples = options.samples,
                       .ceiling = inflow_limit_.ceiling(),
                       .knobs = knobs,
                       .optimizer = fingerprint};
    norm_ = 0;
    const auto room =
        staging_->host.template scratch<float>(feedback_.residual.enabled() ? 0 : lossy_count());
    const std::span<float> lossy = feedback_.residual.enabled() ? feedback_.residual.next() : room.span();
    if (request_.has_gradient())
      request_.fault = !read_gradient(options.loss_scale) || !add_feedback(knobs, lossy);
    if (request_.fault) norm_ = not_a_number();
    connection_->set_request(request_);
    if (request_.has_gradient()) pack(lossy);
  }

  /// Reads the replies to a push. A push that was not applied leaves residual and velocity as they were.
  StepResult conclude(const WeightClient<T>& client) {
    const Reply& reply = connection_->rpcs()[0].reply;
    reply.mismatch.require_none();
    steps_ = config().options.asynchronous ? steps() + 1 : reply.updates;
    if (reply.applied) inflow_limit_.follow(reply.inflow);
    StepResult result = own_result();
    result.applied = reply.applied;
    if (!config().options.asynchronous && reply.samples > 0 && reply.delay == 0) {
      result.grad_norm = reply.norm;
      result.samples = reply.samples;
    }
    if (request_.has_gradient()) result.drift = client.drift(worker_);
    if (request_.has_gradient() && reply.applied) {
      feedback_.commit(staging_->host, reply.admitted);
      for (std::size_t i = 0; i < staging_->used.size(); ++i) {
        if (staging_->used[i] != 0) feedback_.decay(staging_->host, config().layout.tensors[i].range);
      }
      ++pushes_;
    }
    return result;
  }

  /// The result of the step as far as this worker knows it before any reply.
  [[nodiscard]] StepResult own_result() const { return {request_.has_gradient(), norm_, request_.samples}; }

  /// Returns the servers' updates under rounds, and otherwise this worker's pushes. A checkpoint of format 1
  /// counts only the pushes that were applied.
  [[nodiscard]] std::int64_t steps() const { return steps_ > 0 ? steps_ : pushes_; }

  [[nodiscard]] std::int64_t pushes() const { return pushes_; }

  /// Call it after a barrier, where a worker that rounds have left behind learns how far they have come.
  void catch_up() {
    if (!config().options.asynchronous) steps_ = connection_->rpcs()[0].reply.updates;
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    visit(loose_state("pushes", std::span(&pushes_, 1), Spread::averaged));
    visit(stored_as(Storage::zero_if_absent, loose_state("steps", std::span(&steps_, 1), Spread::own)));
    if (feedback_.enabled() && !config().options.asynchronous) inflow_limit_.visit_state(visit, Spread::own);
    visit_array(visit, "residual", feedback_.residual.current());
    if (!config().automatic || !config().suits_dana)
      return visit_array(visit, "velocity", feedback_.velocity.current());
    // A lone worker leaves the momentum to the server, as all workers did in format 1. The velocity is
    // optional, so that a checkpoint with it or without it suits any number of workers.
    const bool alone = !feedback_.velocity.enabled();
    const Buffer<float> unused = zeros<float>(staging_->host, alone ? config().layout.count : 0);
    visit_array(
        [&](const State& state) {
          visit(stored_as(alone ? Storage::blank : Storage::zero_if_absent, state));
        },
        "velocity", alone ? unused.span() : feedback_.velocity.current());
  }

  /// Visits the push that waits for its round, if `waits`: its request, its payload, and the feedback that it
  /// will leave. The request is stored as doubles, so that its bytes do not depend on the compiler.
  GRADWIRE_COLD void visit_push(StateVisitor visit, bool waits) {
    Rpc& rpc = connection_->rpcs()[0];
    const auto show = [&](const State& state) {
      visit(stored_as(waits ? Storage::plain : Storage::blank, state));
    };
    if (!waits) rpc.request = request_ = {};
    Request& r = rpc.request;
    double momentum = r.knobs.momentum.value_or(-1), decay = r.knobs.weight_decay.value_or(-1);
    const auto fields = std::tie(r.samples, r.skip, r.fault, r.pushes, r.norm, r.ceiling, r.knobs.lr,
                                 momentum, decay, r.bytes, norm_);
    auto stored = std::apply([](auto... field) { return std::array{static_cast<double>(field)...}; }, fields);
    if (!waits) stored.back() = 0;
    Host::zero(rpc.room.span().subspan(r.bytes));
    for (const FlatTensor& flat : config().layout.tensors) {
      if (!request_.has_gradient()) feedback_.hold_back(staging_->host, flat.range);
    }
    show(loose_state("push", stored, Spread::own));
    show(loose_state("payload", rpc.room.span(), Spread::own));
    visit_array(show, "next_residual", feedback_.residual.next());
    visit_array(show, "next_velocity", feedback_.velocity.next());
    r = Request{.type = RequestType::push};
    std::size_t i = 0;
    std::apply([&]<class... F>(F&... field) { ((field = static_cast<F>(stored.at(i++))), ...); }, fields);
    if (momentum >= 0) r.knobs.momentum = momentum;
    if (decay >= 0) r.knobs.weight_decay = decay;
    request_ = r;
  }

 private:
  [[nodiscard]] const ServerConfig& config() const { return staging_->config; }
  void visit_array(StateVisitor visit, std::string_view name, std::span<float> all) const {
    for (const FlatTensor& flat : config().layout.tensors) {
      if (flat.range.end <= all.size())
        visit({staging_->tensor(flat).name, name, 0, flat.range.of(all), false, Spread::averaged});
    }
  }

  [[nodiscard]] std::size_t lossy_count() const {
    return config().codec.traits().identity ? 0 : config().layout.compressible;
  }

  /// Reads the gradient, unscales and clips it, and returns whether it is finite. The servers clip the mean
  /// of a round.
  bool read_gradient(double loss_scale) {
    const std::span<T> values = staging_->values.span();
    staging_->read_gradient(static_cast<T>(1 / loss_scale));
    norm_ = std::sqrt(sum_of_squares<T>(staging_->host, values));
    if (!is_finite(norm_)) return false;
    const double clip =
        std::min(clip_factor(norm_, config().sync.local_clip_norm),
                 clip_factor(norm_, config().options.asynchronous ? config().sync.clip_norm : 0));
    if (clip < 1) convert<T>(staging_->host, values, values, static_cast<T>(clip));
    request_.norm = clip * norm_;
    return true;
  }

  /// Fills `lossy` with the codec's input, and returns whether that is finite.
  [[nodiscard]] bool add_feedback(const Knobs& knobs, std::span<float> lossy) {
    const MomentumCorrection dana{static_cast<float>(knobs.momentum.value_or(0)), true};
    feedback_.correction = config().codec.traits().correction.value_or(dana);
    double faults = 0;
    for (std::size_t i = 0; i < staging_->used.size(); ++i) {
      const Range range = config().layout.tensors[i].range;
      const std::span<T> values = range.of(staging_->values.span());
      if (range.end <= lossy.size()) {
        staging_->used[i] != 0
            ? feedback_.prepare<T>(staging_->host, values, 1, range, range.of(lossy), &faults)
            : Host::zero(std::as_writable_bytes(range.of(lossy)));
      } else if (feedback_.velocity.enabled() && staging_->used[i] != 0) {
        feedback_.add_momentum(staging_->host, values, T{1}, range);
      }
    }
    return faults == 0;
  }

  void pack(std::span<float> lossy) const {
    for (std::size_t server = 0; server < staging_->formats.size(); ++server) {
      const ShardFormat<T>& format = staging_->formats[server];
      Rpc& rpc = connection_->rpcs()[server];
      const PushPayload pushed = format.split_push(rpc.room.span());
      const Range coded = format.range.intersect({0, lossy.size()});
      Host::zero(rpc.payload(pushed.head_bytes));
      copy_into(staging_->used, pushed.used);
      rpc.request.bytes =
          pushed.head_bytes +
          format.push.encode(
              staging_->host, coded.empty() ? std::span<float>() : coded.of(lossy),
              format.range.of(staging_->values.span()).subspan(coded.size()),
              {pushed.message, derive(config().sync.seed, pushes_, worker_, server), pushes_, &feedback_});
    }
    for (std::size_t i = 0; i < staging_->used.size(); ++i) {
      if (staging_->used[i] == 0) feedback_.hold_back(staging_->host, config().layout.tensors[i].range);
    }
  }

  HostStaging<T>* staging_;
  ServerConnection* connection_;
  int worker_;
  Feedback feedback_;
  std::int64_t pushes_ = 0;  ///< The number of pushes that were applied.
  std::int64_t steps_ = 0;
  InflowLimit inflow_limit_;
  Request request_;
  double norm_ = 0;
};

}  // namespace gradwire::detail
