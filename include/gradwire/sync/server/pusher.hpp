#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/core/verdict.hpp"
#include "gradwire/sync/round.hpp"
#include "gradwire/sync/server/centre.hpp"

namespace gradwire::detail {

/// One worker's side of a step with a parameter server: it turns the gradients into a push, and the replies
/// into a result. It keeps the codec's residual, and the velocity of DANA or `Dgc`.
template <Real T>
class Pusher {
 public:
  GRADWIRE_COLD Pusher(Workbench<T>& bench, Line& line, int worker)
      : bench_(&bench), line_(&line), worker_(worker) {
    const CodecTraits& codec = charter().codec.traits();
    if (charter().workers_keep_momentum()) feedback_.velocity = Carry(bench.host, charter().layout.count);
    if (charter().sync.feedback.value_or(codec.feedback))
      feedback_.residual = Carry(bench.host, lossy_count());
  }

  /// Fills the line's boxes.
  void prepare(const StepOptions& options, const Knobs& knobs, std::uint64_t fingerprint) {
    validate(options);
    request_ = {.ask = Ask::push,
                .skip = options.skip,
                .stop = options.stop,
                .pushes = pushes_,
                .samples = options.samples,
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
    StepResult result = own_result();
    result.applied = reply.applied;
    if (!charter().options.asynchronous && reply.samples > 0 && reply.delay == 0) {
      result.grad_norm = reply.norm;
      result.samples = reply.samples;
    }
    if (request_.gives()) result.drift = centre.drift(worker_);
    if (request_.gives() && reply.applied) {
      feedback_.commit();
      ++pushes_;
    }
    return result;
  }

  /// As far as this worker knows it.
  [[nodiscard]] StepResult own_result() const { return {request_.gives(), norm_, request_.samples}; }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    visit(loose_state("pushes", std::span(&pushes_, 1), Spread::averaged));
    for (const FlatTensor& flat : charter().layout.tensors) {
      const auto show = [&](std::string_view name, std::span<float> all) {
        if (flat.range.end <= all.size())
          visit({bench_->tensor(flat).name, name, 0, flat.range.of(all), false, Spread::averaged});
      };
      show("residual", feedback_.residual.current());
      show("velocity", feedback_.velocity.current());
    }
  }

 private:
  [[nodiscard]] const Charter& charter() const { return bench_->charter; }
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
    return true;
  }

  /// Fills `lossy` with what the codec is to see. Returns whether that is finite.
  [[nodiscard]] bool add_feedback(const Knobs& knobs, std::span<float> lossy) const {
    const Host& host = bench_->host;
    const Correction dana{static_cast<float>(knobs.momentum.value_or(0)), true};
    const Correction correction = charter().codec.traits().correction.value_or(dana);
    const Carry &velocity = feedback_.velocity, &residual = feedback_.residual;
    double faults = 0;
    for (std::size_t i = 0; i < bench_->used.size(); ++i) {
      const Range range = charter().layout.tensors[i].range;
      const std::span<T> values = range.of(bench_->values.span());
      const bool used = bench_->used[i] != 0;
      if (used && velocity.enabled())
        correct_momentum<T>(host, bench_->values.span(), 1, correction, velocity, range);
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
  Request request_;
  double norm_ = 0;
};

}  // namespace gradwire::detail
