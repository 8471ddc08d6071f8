#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "gradwire/core/verdict.hpp"
#include "gradwire/step/inflow.hpp"
#include "gradwire/step/step_agreement.hpp"
#include "gradwire/strategy/server/centre.hpp"

namespace gradwire::detail {

/// One worker's side of a step with a parameter server: it turns the gradients into a push, and the replies
/// into a result. It keeps the codec's residual, and the velocity of DANA or `Dgc`.
template <Real T>
class Pusher {
 public:
  GRADWIRE_COLD Pusher(Workbench<T>& bench, Line& line, int worker)
      : bench_(&bench), line_(&line), worker_(worker) {
    const CodecTraits& codec = charter().codec.traits();
    if (codec.correction || charter().workers_keep_momentum())
      feedback_.velocity = Carry(bench.host, charter().layout.count);
    if (charter().sync.feedback.value_or(codec.feedback))
      feedback_.residual = Carry(bench.host, lossy_count());
    // An asynchronous worker clips its gradient before feedback sees it.
    if (has_feedback() && !charter().options.asynchronous)
      inflow_limit_ = InflowLimit(charter().sync.clip_norm);
  }

  /// Fills the line's boxes.
  void prepare(const StepOptions& options, const Knobs& knobs, std::uint64_t fingerprint) {
    validate(options);
    request_ = {.ask = Ask::push,
                .skip = options.skip,
                .stop = options.stop,
                .pushes = pushes_,
                .samples = options.samples,
                .ceiling = inflow_limit_.ceiling(),
                .knobs = knobs,
                .optimizer = fingerprint};
    norm_ = 0;
    const auto room = bench_->host.template scratch<float>(feedback_.residual.enabled() ? 0 : lossy_count());
    const std::span<float> lossy = feedback_.residual.enabled() ? feedback_.residual.next() : room.span();
    if (request_.gives()) request_.fault = !read_gradient(options.loss_scale) || !add_feedback(knobs, lossy);
    if (request_.fault) norm_ = not_a_number();
    line_->address(request_);
    if (request_.gives()) pack(lossy);
  }

  /// Once the replies have come. A push that was not applied leaves residual and velocity as they were.
  StepResult conclude(const Centre<T>& centre) {
    const Reply& reply = line_->boxes()[0].reply;
    reply.dissent.require_none();
    steps_ = charter().options.asynchronous ? steps() + 1 : reply.updates;
    if (reply.applied) inflow_limit_.follow(reply.inflow);
    StepResult result = own_result();
    result.applied = reply.applied;
    if (!charter().options.asynchronous && reply.samples > 0 && reply.delay == 0) {
      result.grad_norm = reply.norm;
      result.samples = reply.samples;
    }
    if (request_.gives()) result.drift = centre.drift(worker_);
    if (request_.gives() && reply.applied) {
      feedback_.commit(bench_->host, reply.admitted);
      ++pushes_;
    }
    return result;
  }

  /// As far as this worker knows it.
  [[nodiscard]] StepResult own_result() const { return {request_.gives(), norm_, request_.samples}; }

  /// The servers' updates under rounds, and otherwise this worker's pushes. A checkpoint of format 1 has only
  /// those that were applied.
  [[nodiscard]] std::int64_t steps() const { return steps_ > 0 ? steps_ : pushes_; }

  [[nodiscard]] std::int64_t pushes() const { return pushes_; }

  /// After a meeting, at which a worker that rounds have left behind learns how far they have come.
  void catch_up() {
    if (!charter().options.asynchronous) steps_ = line_->boxes()[0].reply.updates;
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    visit(loose_state("pushes", std::span(&pushes_, 1), Spread::averaged));
    visit(stored_as(Storage::zero_if_absent, loose_state("steps", std::span(&steps_, 1), Spread::own)));
    if (has_feedback() && !charter().options.asynchronous) inflow_limit_.visit_state(visit, Spread::own);
    visit_array(visit, "residual", feedback_.residual.current());
    if (!charter().automatic || !charter().suits_dana)
      return visit_array(visit, "velocity", feedback_.velocity.current());
    // A lone worker leaves the momentum to the server, as all did in format 1. Either's checkpoint suits
    // both.
    const bool alone = !feedback_.velocity.enabled();
    const Buffer<float> unused = zeros<float>(bench_->host, alone ? charter().layout.count : 0);
    visit_array(
        [&](const State& state) {
          visit(stored_as(alone ? Storage::blank : Storage::zero_if_absent, state));
        },
        "velocity", alone ? unused.span() : feedback_.velocity.current());
  }

  /// The push that waits for its round, if `waits`: the request, its payload, and the feedback that it
  /// leaves.
  GRADWIRE_COLD void visit_push(StateVisitor visit, bool waits) {
    Box& box = line_->boxes()[0];
    const auto show = [&](const State& state) {
      visit(stored_as(waits ? Storage::plain : Storage::blank, state));
    };
    if (!waits) box.request = request_ = {};
    StoredPush push(box.request, waits ? norm_ : 0);
    Host::zero(box.room.span().subspan(box.request.bytes));
    for (const Carry* carry : {&feedback_.residual, &feedback_.velocity}) {
      if (!request_.gives()) carry->keep(bench_->host, {0, carry->current().size()});
    }
    show(state_of_fields<double>("push", push, Spread::own));
    show(loose_state("payload", box.room.span(), Spread::own));
    visit_array(show, "next_residual", feedback_.residual.next());
    visit_array(show, "next_velocity", feedback_.velocity.next());
    box.request = request_ = push.request();
    norm_ = push.own_norm;
  }

 private:
  /// What matters of a `Request` to push, in a form that does not depend on the compiler.
  struct StoredPush {
    double samples, skip, fault, pushes, norm, ceiling, lr, momentum, weight_decay, bytes, own_norm;

    StoredPush(const Request& r, double norm_before_clipping)
        : samples(static_cast<double>(r.samples)),
          skip(r.skip ? 1 : 0),
          fault(r.fault ? 1 : 0),
          pushes(static_cast<double>(r.pushes)),
          norm(r.norm),
          ceiling(r.ceiling),
          lr(r.knobs.lr),
          momentum(r.knobs.momentum.value_or(-1)),
          weight_decay(r.knobs.weight_decay.value_or(-1)),
          bytes(static_cast<double>(r.bytes)),
          own_norm(norm_before_clipping) {}

    [[nodiscard]] Request request() const {
      const auto knob = [](double value) { return value < 0 ? std::nullopt : std::optional(value); };
      return {.ask = Ask::push,
              .skip = skip != 0,
              .fault = fault != 0,
              .pushes = static_cast<std::int64_t>(pushes),
              .samples = static_cast<std::int64_t>(samples),
              .norm = norm,
              .ceiling = ceiling,
              .knobs = {lr, knob(momentum), knob(weight_decay)},
              .bytes = static_cast<std::uint64_t>(bytes)};
    }
  };

  [[nodiscard]] const Charter& charter() const { return bench_->charter; }
  [[nodiscard]] bool has_feedback() const {
    return feedback_.residual.enabled() || feedback_.velocity.enabled();
  }

  void visit_array(StateVisitor visit, std::string_view name, std::span<float> all) const {
    for (const FlatTensor& flat : charter().layout.tensors) {
      if (flat.range.end <= all.size())
        visit({bench_->tensor(flat).name, name, 0, flat.range.of(all), false, Spread::averaged});
    }
  }

  [[nodiscard]] std::size_t lossy_count() const {
    return charter().codec.traits().identity ? 0 : charter().layout.compressible;
  }

  /// Unscaled and clipped. Returns whether it is finite. The mean of a round is clipped by the servers.
  bool read_gradient(double loss_scale) {
    const std::span<T> values = bench_->values.span();
    bench_->read_gradient(static_cast<T>(1 / loss_scale));
    norm_ = std::sqrt(sum_of_squares<T>(bench_->host, values));
    if (!is_finite(norm_)) return false;
    const double clip =
        std::min(clip_factor(norm_, charter().sync.local_clip_norm),
                 clip_factor(norm_, charter().options.asynchronous ? charter().sync.clip_norm : 0));
    if (clip < 1) convert<T>(bench_->host, values, values, static_cast<T>(clip));
    request_.norm = clip * norm_;
    return true;
  }

  /// Fills `lossy` with what the codec is to see. Returns whether that is finite.
  [[nodiscard]] bool add_feedback(const Knobs& knobs, std::span<float> lossy) const {
    const Host& host = bench_->host;
    const MomentumCorrection dana{static_cast<float>(knobs.momentum.value_or(0)), true};
    const_cast<Feedback&>(feedback_).correction = charter().codec.traits().correction.value_or(dana);
    const Carry &velocity = feedback_.velocity, &residual = feedback_.residual;
    double faults = 0;
    for (std::size_t i = 0; i < bench_->used.size(); ++i) {
      const Range range = charter().layout.tensors[i].range;
      const std::span<T> values = range.of(bench_->values.span());
      const bool used = bench_->used[i] != 0;
      if (used && velocity.enabled()) feedback_.add_momentum(host, values, T(1), range);
      if (range.end <= lossy.size())
        weigh(host, values, 1, used && residual.enabled() ? range.of(residual.current()) : std::span<float>(),
              range.of(lossy), &faults);
    }
    return faults == 0;
  }

  void pack(std::span<float> lossy) const {
    const bool masks = charter().codec.traits().correction.has_value();
    for (std::size_t server = 0; server < bench_->freights.size(); ++server) {
      const Freight<T>& freight = bench_->freights[server];
      Box& box = line_->boxes()[server];
      const Parcel parcel = freight.parcel_in(box.room.span());
      const Range coded = freight.range.intersect({0, lossy.size()});
      const auto coded_of = [&](std::span<float> all) {
        return coded.empty() ? std::span<float>() : coded.of(all);
      };
      Host::zero(box.payload(parcel.head_bytes));
      std::ranges::copy(bench_->used, parcel.used.begin());
      box.request.bytes =
          parcel.head_bytes +
          freight.push.encode(bench_->host, coded_of(lossy),
                              freight.range.of(bench_->values.span()).subspan(coded.size()),
                              {parcel.message, derive(charter().sync.seed, pushes_, worker_, server), pushes_,
                               feedback_.residual.enabled(),
                               masks ? coded_of(feedback_.velocity.next()) : std::span<float>()});
    }
    // A tensor that will not be updated holds its residual and its velocity back.
    for (std::size_t i = 0; i < bench_->used.size(); ++i) {
      const Range range = charter().layout.tensors[i].range;
      for (const Carry* carry : {&feedback_.residual, &feedback_.velocity}) {
        if (bench_->used[i] == 0 && range.end <= carry->current().size()) carry->keep(bench_->host, range);
      }
    }
  }

  Workbench<T>* bench_;
  Line* line_;
  int worker_;
  Feedback feedback_;
  std::int64_t pushes_ = 0;  ///< Those that were applied.
  std::int64_t steps_ = 0;
  InflowLimit inflow_limit_;
  Request request_;
  double norm_ = 0;
};

}  // namespace gradwire::detail
