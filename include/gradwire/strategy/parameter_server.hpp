#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/step/buffer_backup.hpp"
#include "gradwire/step/owed_gradients.hpp"
#include "gradwire/step/table_guard.hpp"
#include "gradwire/strategy/server/pusher.hpp"
#include "gradwire/strategy/server/service.hpp"

namespace gradwire {
namespace detail {

/// Each server holds a range of the flat weights, which may begin or end within a matrix.
inline void require_elementwise(const Layout& layout) {
  if (!layout.takes_matrices) return;
  throw InvalidArgument(
      text("servers update tensors in pieces, and the optimizer ", layout.name(),
           " needs whole matrices. Use it with DataParallel, LocalSgd or ElasticAveraging."));
}

/// Returns the configuration of servers that are to run `optimizer`.
template <Real T, Optimizer O>
GRADWIRE_COLD ServerConfig config_for(std::string_view name, const O& optimizer, const ServerOptions& options,
                                      const SyncOptions& sync, const AnyCodec& codec) {
  updater(optimizer).validate();
  require_elementwise(updater(optimizer).layout());
  if (codec.traits().adds_momentum()) require_no_second_momentum<T>(optimizer, "Dgc");
  if (options.staleness == Staleness::dana && knobs_of(optimizer).momentum > 0)
    require_no_second_momentum<T>(optimizer, "DANA");
  ServerConfig config{name, options, sync, codec};
  const bool own_momentum = adds_momentum<T>(optimizer, false);
  config.has_momentum = own_momentum || codec.traits().adds_momentum();
  config.suits_dana = own_momentum && updater(optimizer).layout().name() == "Sgd" &&
                      !codec.traits().correction && !adds_momentum<T>(optimizer, true);
  return config;
}

/// A worker's optimizer, of which only the settings are used: they go to the servers with each push.
template <Optimizer O, Real T>
class RemoteOptimizer {
 public:
  explicit RemoteOptimizer(O given) : settings(std::move(given)) { layout(); }

  void prepare(Pusher<T>& pusher, const StepOptions& options) {
    layout();
    pusher.prepare(options, knobs_of(settings), fingerprint<T>(settings, Isa::portable));
  }

  /// A checkpoint from a server that did not lower the rate itself holds the rate that was applied. That rate
  /// is divided by the automatic factor here, so that the run goes on at the same effective rate.
  GRADWIRE_COLD void visit_state(StateVisitor visit, const ServerConfig& config) {
    visit_settings(settings, visit);
    if (!config.options.asynchronous) return;
    std::uint8_t automatic = config.automatic ? 1 : 0;
    visit(stored_as(Storage::zero_if_absent, loose_state("automatic_rate", std::span(&automatic, 1))));
    if (config.automatic && automatic == 0) turn(settings.lr, knobs_of(settings).lr / config.rate_factor);
  }

  /// Validates the settings, and returns the layout of all states that they have ever needed.
  const Layout& layout() {
    updater(settings).validate();
    require_elementwise(updater(settings).layout());
    if (const Layout now = updater(settings).layout(); now.state_names.size() >= layout_.state_names.size())
      layout_ = now;
    return layout_;
  }

  O settings;

 private:
  Layout layout_;
};

}  // namespace detail

/// The last ranks of a world hold the weights and the optimizer's state, and the others push gradients to
/// them and get weights back (Li et al., 2014). The codec runs on the host, also for tensors on a GPU.
///
///     ParameterServer ps(world, params, codec, optimizer, {.asynchronous = true});
///     if (ps.is_server()) return ps.serve();
template <Backend B, class C, Optimizer O, Real T = float, Device D = Host>
  requires Codec<C, Host>
class ParameterServer : public detail::Service<T> {
 public:
  /// All ranks call this together, though a server's `parameters` may be empty. Servers and workers start
  /// with rank 0's weights. `world` must outlive the strategy.
  ParameterServer(B& world, Parameters<T, D>& parameters, const C& codec, O optimizer,
                  const ServerOptions& options = {}, const SyncOptions& sync = {})
      : detail::Service<T>(world, parameters,
                           detail::config_for<T>("ParameterServer", optimizer, options, sync, codec),
                           std::make_unique<detail::ServerOptimizerOf<T, O>>(optimizer)),
        parameters_(parameters),
        guard_(*parameters.table(), parameters.device()),
        optimizer_(std::move(optimizer)) {
    if (this->is_server()) return;
    pusher_.emplace(this->staging(), this->connection(), world.rank());
    traces_.emplace(parameters);
  }

  /// Call it after backward. It pushes the gradients, and the tensors then hold the servers' weights. In a
  /// round, the result covers the whole round. Otherwise, and for a dropped gradient, it covers this worker.
  StepResult step(const StepOptions& options = {}) {
    detail::RemoteConnection& connection = checked_connection();
    const std::uint64_t before = connection.bytes();
    parameters_.table()->status().open_step();
    detail::add_owed(this->staging().parameters, options);
    this->client().take_writes(!settled_);
    optimizer_.prepare(*pusher_, options);
    connection.call("step");
    show_if(this->client().take_weights());
    StepResult result = pusher_->conclude(this->client());
    traces_->conclude(options, result);
    result.bytes_sent = connection.bytes() - before;
    return result;
  }

  /// Fetches the servers' weights without a step. Returns false if this worker had them, which costs no
  /// payload. Under a `pull_codec`, each call brings more of what the codec has dropped.
  bool pull() {
    checked_connection();
    this->client().take_writes(!settled_);
    this->staging().has_begun = true;
    return show_if(this->client().pull(false));
  }

  /// Replaces the servers' weights with this worker's. That counts as one update in the other workers'
  /// delays.
  void publish() {
    checked_connection();
    this->client().publish();
  }

  /// Waits until all workers have come or are gone, and gives each the servers' exact weights. `world()` then
  /// holds the workers that came.
  void settle() {
    detail::RemoteConnection& connection = checked_connection();
    detail::WeightClient<T>& client = this->client();
    connection.between_barriers(
        {[&] { client.take_writes(false); },
         [&, this] { pulls_lossily() ? client.show_exact() : void(show_if(client.pull(true))); }});
    pusher_->catch_up();
    settled_ = true;
  }
  /// Under a `pull_codec`, the tensors again hold the weights that came through that codec. Otherwise they
  /// are brought up to date.
  void unsettle() {
    this->client().take_writes(false);
    show_if(pulls_lossily() || this->client().pull(true));
  }
  [[nodiscard]] bool settled() const { return settled_; }

  /// The rate, momentum and weight decay may change between steps. All workers of a round must have the same
  /// settings, except with backup workers, where those of the round's first worker apply.
  [[nodiscard]] O& optimizer() { return optimizer_.settings; }

  /// All workers call this. It copies the first worker's weights to the servers, and its weights and buffers
  /// to the other workers.
  void broadcast_weights() {
    checked_connection();
    this->broadcast_first_worker();
    this->client().show_copy();
  }

  /// Calls `visit(const State&)` on each piece of this worker's state, and on the first worker also of the
  /// servers'. No worker may step meanwhile.
  void visit_state(StateVisitor visit) {
    this->client().take_writes(false);
    this->visit_server_state(visit, optimizer_.layout());
    visit_own_state(visit);
    if (!settled_ && pulls_lossily()) this->client().show_copy();
  }

  /// Counts the applied updates under rounds, and otherwise this worker's calls of `step`, through every
  /// resume.
  [[nodiscard]] std::int64_t steps() const { return pusher_ ? pusher_->steps() : 0; }

  /// Whether any worker has given `stop`.
  [[nodiscard]] bool stopping() const { return this->connection().assignment().stop != detail::never; }
  [[nodiscard]] const Parameters<T, D>& parameters() const { return parameters_; }

  // For gradwire's own use.
  void visit_own_state(StateVisitor visit) {
    pusher_->visit_state(visit);
    optimizer_.visit_state(visit, this->config());
  }
  void peek(detail::FunctionRef<void()> use) {
    if (settled_ || !pulls_lossily()) return use();
    this->client().take_writes(true);
    this->client().show_exact();
    use();
    this->client().show_copy();
  }

 private:
  detail::RemoteConnection& checked_connection() {
    guard_.check(*parameters_.table(), parameters_.device());
    return this->connection();
  }

  [[nodiscard]] bool pulls_lossily() const { return this->config().options.pull_codec.has_value(); }

  bool show_if(bool changed) {
    if (changed) this->client().show_copy();
    settled_ = false;
    return changed;
  }

  Parameters<T, D> parameters_;
  detail::TableGuard guard_;
  detail::RemoteOptimizer<O, T> optimizer_;
  std::optional<detail::Pusher<T>> pusher_;
  std::optional<detail::StepTraces> traces_;
  bool settled_ = false;
};

}  // namespace gradwire
