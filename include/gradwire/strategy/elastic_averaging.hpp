#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/strategy/local_model.hpp"
#include "gradwire/strategy/server/service.hpp"

namespace gradwire {

struct ElasticOptions {
  /// The number of servers, which are the world's last ranks and hold the centre.
  Count servers = 1;
  /// Whether a worker goes on as soon as it has moved the centre, without waiting for the other workers.
  bool asynchronous = false;
  /// The steps from one exchange to the next.
  Count period = 4;
  /// The share of their distance by which a worker and the centre each move. The default is the present rate
  /// times `rho`, or 0.9 / workers without `rho`.
  std::optional<double> alpha{};
  std::optional<double> rho{};
  /// These two mean the same as in `ServerOptions`.
  std::optional<AnyCodec> pull_codec{};
  std::optional<Seconds> silence{};
};

namespace detail {

/// Throws if `alpha` would diverge. A round multiplies the distance from the workers' mean to the centre by 1
/// - (workers + 1) alpha.
inline void require_stable(const ServerConfig& config, std::int64_t workers, double alpha,
                           std::string_view origin = "") {
  const double bound = 2 / static_cast<double>(std::max<std::int64_t>(workers, 1) + 1);
  if (alpha > 1) config.refuse(text("got an alpha of ", alpha, origin, ". It must be at most 1."));
  if (!config.options.asynchronous && alpha >= bound)
    config.refuse(text("got an alpha of ", alpha, origin, ". With ", workers,
                       " workers, rounds diverge from ", bound, " on."));
}

GRADWIRE_COLD inline ServerConfig elastic_config(int ranks, const ElasticOptions& options,
                                                 const SyncOptions& sync, const AnyCodec& codec) {
  ServerConfig config{"ElasticAveraging",
                      {.servers = options.servers,
                       .asynchronous = options.asynchronous,
                       .pull_codec = options.pull_codec,
                       .silence = options.silence},
                      sync,
                      codec,
                      true,
                      options.period};
  config.pull_strength = options.rho
                             ? text(*options.rho, " times the rate")
                             : text(options.alpha.value_or(0.9 / std::max(1, ranks - config.servers())));
  require_not_negative("rho", options.rho.value_or(0));
  require_not_negative("alpha", options.alpha.value_or(0));
  require_stable(config, ranks - options.servers, options.alpha.value_or(0));
  if (options.alpha && options.rho) config.refuse("takes either alpha or rho, which is alpha over the rate.");
  return config;
}

}  // namespace detail

/// Elastic averaging (Zhang, Choromanska and LeCun, 2015): each worker steps its own weights, and every so
/// often it and a centre move toward each other. The centre is the model, and lies on the last ranks of the
/// world, as with a `ParameterServer`. With a Nesterov optimizer this is EAMSGD. The codec runs on the host.
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host>
  requires Codec<C, Host>
class ElasticAveraging : public detail::Service<T> {
 public:
  /// All ranks call this together, though a server's `parameters` may be empty. The centre and all workers
  /// start with rank 0's weights. `world` must outlive the strategy. Clipping acts on each worker's gradient.
  ElasticAveraging(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
                   const ElasticOptions& options = {}, const SyncOptions& sync = {})
      : detail::Service<T>(world, parameters, detail::elastic_config(world.size(), options, sync, codec),
                           nullptr),
        parameters_(parameters),
        rho_(options.rho),
        worker_(world.rank()),
        alpha_(options.alpha.value_or(0.9 / this->config().workers)) {
    if (!this->is_server()) local_.emplace(this->world(), parameters, std::move(optimizer), sync);
  }

  /// Call it after backward. The gradients are scratch afterwards, and the result is this worker's own.
  StepResult step(const StepOptions& options = {}) {
    detail::RemoteConnection& connection = this->connection();
    const std::uint64_t before = connection.bytes();
    rate_ = detail::knobs_of(optimizer()).lr;
    if (rho_)
      detail::require_stable(this->config(), this->config().workers, alpha(), ", as rho times the rate");
    take_writes();
    StepResult result = local().step(options);
    ++steps_;
    samples_ += result.samples;
    wants_to_stop_ = wants_to_stop_ || options.stop;
    if (connection.exhausted() || (connection.assignment().step + 1) % this->config().period == 0) {
      exchange(result);
    } else {
      connection.advance();
      connection.check_for_stop(wants_to_stop_);
    }
    result.bytes_sent = connection.bytes() - before;
    return result;
  }

  /// Exchanges with the centre now, so that it gets the steps of the unfinished period. All workers call this
  /// together, as at the end of a run.
  StepResult flush() {
    detail::RemoteConnection& connection = this->connection();
    const std::uint64_t before = connection.bytes();
    unsettle();
    connection.mark_exhausted();
    StepResult result{.applied = samples_ > 0};
    exchange(result);
    result.bytes_sent = connection.bytes() - before;
    return result;
  }

  /// Waits for all workers. Their tensors then hold the centre, until `unsettle` gives each its own weights
  /// back. `world()` then holds the workers that came.
  void settle() {
    const auto show_centre = [&, this] {
      if (!settled()) local().settle(this->world(), [&, this](std::span<T> common) { read_centre(common); });
    };
    this->connection().between_barriers({[&] { take_writes(); }, show_centre});
  }

  void unsettle() {
    take_writes();
    if (settled()) local().show_own();
  }

  [[nodiscard]] bool settled() const { return local_ && local_->settled(); }

  /// Any setting may change between steps.
  [[nodiscard]] O& optimizer() { return local().optimizer(); }

  /// All workers call this. It makes the first worker's weights the centre and every worker's own weights,
  /// and copies the first worker's buffers.
  void broadcast_weights() {
    const auto read_shown = [&](std::span<T> to) {
      local().device().download(std::as_bytes(local().shown()), std::as_writable_bytes(to));
    };
    this->broadcast_first_worker(read_shown);
    local().device().upload(std::as_bytes(this->client().weights()),
                            std::as_writable_bytes(local().weights()));
    local().start_anew();
  }

  /// Calls `visit(const State&)` on each piece of this worker's state, and on the first worker also on the
  /// centre. No worker may step meanwhile.
  void visit_state(StateVisitor visit) {
    take_writes();
    this->visit_server_state(visit, {});
    visit_own_state(visit);
  }

  /// Counts this worker's calls of `step`, through every resume.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

  /// Whether any worker has given `stop`. Workers learn that within seconds, and in rounds all at one step.
  [[nodiscard]] bool stopping() const {
    const detail::Assignment assignment = this->connection().assignment();
    return this->config().options.asynchronous ? assignment.stop != detail::never
                                               : assignment.step >= assignment.stop;
  }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }

  // For gradwire's own use.
  void forget_stop() { wants_to_stop_ = false; }
  void peek(detail::FunctionRef<void()> use) {
    if (settled()) return use();
    if (samples_ > 0) return;  // The centre has not heard of this worker's last steps.
    take_writes();
    local().peek([&, this](std::span<T> common) { read_centre(common); }, use);
  }
  void visit_own_state(StateVisitor visit) {
    take_writes();
    visit(detail::loose_state("last_rate", std::span(&rate_, 1), Spread::own));
    std::array counts{exchanges_, samples_, this->connection().assignment().step};
    visit(detail::loose_state("counts", counts, Spread::own));
    exchanges_ = counts[0];
    samples_ = counts[1];
    this->connection().advance(counts[2] - this->connection().assignment().step);
    visit(detail::stored_as(detail::Storage::zero_if_absent,
                            detail::loose_state("steps", std::span(&steps_, 1), Spread::own)));
    // A checkpoint of format 1 has only the step of the worker's assignment.
    if (steps_ == 0) steps_ = counts[2];
    local().visit_state(visit);
  }

 private:
  detail::LocalModel<O, T, D>& local() { return *this->of_worker(local_); }

  [[nodiscard]] double alpha() const { return rho_ ? *rho_ * rate_ : alpha_; }

  void read_centre(std::span<T> to) {
    const std::span<T> values = this->staging().values.span();
    this->client().read_exact(values);
    local().device().upload(std::as_bytes(values), std::as_writable_bytes(to));
  }

  void take_writes() {
    local().take_writes([&](detail::Range range, const detail::ShownTensor<T>& tensor) {
      const D& device = local().device();
      const Buffer<T> patch = device.template allocate<T>(range.size());
      detail::clear_patch(device, patch.span());
      tensor.copy_writes(device, patch.span());
      device.download(std::as_bytes(patch.span()),
                      std::as_writable_bytes(range.of(this->staging().values.span())));
      this->client().patch(range);
    });
  }

  /// Moves the centre by alpha times its distance to `own`, and `own` back by just what the centre has got,
  /// so that nothing is lost to the codec. Tensors that had no gradient stay as they are. Weights that are
  /// not finite are replaced by the centre, and set the request's `fault`.
  void push_difference(std::span<T> own, detail::Request& request, std::uint64_t seed) {
    detail::HostStaging<T>& staging = this->staging();
    detail::WeightClient<T>& client = this->client();
    const std::span<T> move = staging.values.span();
    // A worker with nothing to push pulls too, or the servers would count it as late.
    if (request.has_gradient() || !this->connection().exhausted()) client.pull(false);
    if (request.has_gradient()) {
      staging.host.template for_each<T>(detail::Difference{}, detail::read_only(own),
                                        detail::read_only(client.weights()), move);
      detail::convert<T>(staging.host, move, move, static_cast<T>(alpha()));
      for (std::size_t i = 0; i < staging.config.layout.tensors.size(); ++i) {
        if (local().rests(i))
          Host::zero(std::as_writable_bytes(staging.config.layout.tensors[i].range.of(move)));
      }
      const double squares = detail::sum_of_squares<T>(staging.host, move);
      request.fault = !detail::is_finite(squares) || squares >= 1e76;  // Smaller values all fit a float.
      if (request.fault) detail::convert<T>(staging.host, client.weights(), own);
    }
    this->connection().set_request(request);
    client.each_server([&](const detail::ShardFormat<T>& format, detail::Rpc& rpc) {
      if (!request.has_gradient()) return;
      const detail::Range range = format.range;
      detail::PushPayload pushed = format.split_push(rpc.room.span());
      for (std::size_t i = 0; i < pushed.used.size(); ++i) pushed.used[i] = local().rests(i) ? 0 : 1;
      format.take_probe(range.of(own), pushed.probe);
      const std::size_t bytes =
          format.push
              .encode(staging.host, range.of(move), {pushed.message, detail::derive(seed, range.begin)})
              .value();
      pushed.message = pushed.message.first(bytes);
      format.add_push(staging.host, pushed, detail::never, -1, range.of(own));
      rpc.request.bytes = pushed.head_bytes + bytes;
    });
    this->connection().call("step");
  }

  /// Exchanges with the centre, and adds the drift or the failure to `result`.
  void exchange(StepResult& result) {
    detail::Request request{.type = detail::RequestType::push,
                            .stop = std::exchange(wants_to_stop_, false),
                            .samples = std::exchange(samples_, 0)};
    const std::uint64_t seed = detail::derive(this->config().sync.seed, exchanges_, worker_);
    exchanges_ += request.samples > 0 ? 1 : 0;
    if constexpr (std::same_as<D, Host>) {
      push_difference(local().weights(), request, seed);
    } else {
      const auto own = this->staging().host.template scratch<T>(local().weights().size());
      local().device().download(std::as_bytes(local().weights()), std::as_writable_bytes(own.span()));
      push_difference(own.span(), request, seed);
      local().device().upload(std::as_bytes(own.span()), std::as_writable_bytes(local().weights()));
    }
    if (request.samples > 0) local().start_period();
    local().show_own();
    if (request.has_gradient()) result.drift = this->client().drift(worker_);
    failed_exchanges_ = request.fault ? failed_exchanges_ + 1 : 0;
    if (!request.fault) return;
    result = StepResult{false, detail::not_a_number(), result.samples};
    detail::report_lost_period(this->world().channel(), parameters_.table()->status(),
                               detail::text("the weights of worker ", worker_), failed_exchanges_, true);
  }

  Parameters<T, D> parameters_;
  std::optional<double> rho_;
  int worker_;
  double alpha_;
  double rate_ = 0;  ///< The learning rate of the last step.
  std::optional<detail::LocalModel<O, T, D>> local_;
  std::int64_t exchanges_ = 0;
  std::int64_t samples_ = 0;  ///< The samples since the last exchange.
  std::int64_t steps_ = 0;
  int failed_exchanges_ = 0;  ///< The number of exchanges in a row whose weights were not finite.
  bool wants_to_stop_ = false;
};

}  // namespace gradwire
