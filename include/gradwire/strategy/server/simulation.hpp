#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <numbers>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/strategy/server/pusher.hpp"
#include "gradwire/strategy/server/server.hpp"

namespace gradwire {

struct SimulationOptions {
  Count workers = 4;
  /// The standard deviation of a step's time over its mean. Above 0, times follow a gamma distribution. With
  /// 0, workers take turns.
  double spread = 0;
};

namespace detail {

/// A draw with mean 1 and standard deviation `spread` (Marsaglia and Tsang, 2000). Not
/// std::gamma_distribution, whose draws differ between standard libraries.
inline double gamma_draw(double spread, std::uint64_t key) {
  if (spread == 0) return 1;
  const auto uniform = [&] { return (static_cast<double>((key = mix64(key)) >> 11U) + 0.5) * 0x1p-53; };
  const double shape = 1 / (spread * spread);
  const double boost = shape < 1 ? std::pow(uniform(), 1 / shape) : 1;
  const double d = (shape < 1 ? shape + 1 : shape) - 1.0 / 3;
  for (;;) {
    const double radius = std::sqrt(-2 * std::log(uniform()));
    const double normal = radius * std::cos(2 * std::numbers::pi * uniform());
    const double v = std::pow(1 + normal / std::sqrt(9 * d), 3);
    if (v > 0 && std::log(uniform()) < normal * normal / 2 + d * (1 - v + std::log(v)))
      return boost * d * v / shape;
  }
}

/// A server and its workers in one thread, on a clock of their own.
template <Real T>
class Simulation {
 public:
  GRADWIRE_COLD Simulation(const AnyParameters& parameters, ServerConfig config,
                           const SimulationOptions& options, std::unique_ptr<ServerOptimizer<T>> optimizer)
      : config_(checked(std::move(config), parameters, options)),
        spread_(options.spread),
        staging_(config_, parameters),
        server_(config_, 0, std::move(optimizer),
                [&](std::span<T> weights) { staging_.read_weights(weights); }) {
    for (int number = 0; number < config_.workers; ++number) {
      workers_.push_back(std::make_unique<Worker>(*this, number));
      start_step(*workers_.back());
    }
    choose_next();
  }

  /// The one whose weights the tensors hold.
  [[nodiscard]] Pusher<T>& pusher() { return current().pusher; }
  [[nodiscard]] const ServerConfig& config() const { return config_; }
  [[nodiscard]] int worker() const { return current_; }
  [[nodiscard]] double time() const { return now_; }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

  [[nodiscard]] std::int64_t steps() const { return steps_; }

  /// Delivers the push that `pusher` has prepared. If that has to wait for its round, the result is only its
  /// own.
  StepResult push() {
    const std::uint64_t before = bytes_;
    StepResult result = current().pusher.own_result();
    ++steps_;
    now_ = std::exchange(current().due, waiting);
    for (const int answered : deliver(current_)) {
      Worker& worker = at(answered);
      worker.client.take_weights();
      const StepResult concluded = worker.pusher.conclude(worker.client);
      if (answered == current_) result = concluded;
      start_step(worker);
    }
    result.bytes_sent = bytes_ - before;
    choose_next();
    return result;
  }

  /// Every worker gets them, as each real one would have made them.
  void take_writes(bool in_training) {
    const Range range = staging_.take_writes(in_training && !config_.in_full_rounds());
    if (range.empty()) return;
    for (const auto& worker : workers_) {
      if (worker->due != waiting) worker->client.patch(range);
    }
  }
  void show_centre() { observer().show_exact(); }
  void show_worker() { current().client.show_copy(); }

  void publish() {
    observer().publish();
    refresh_workers();
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit, const Layout& optimizer) {
    observer().visit_state(visit, optimizer);
    Clock clock{1, now_, static_cast<double>(steps_), static_cast<double>(current_)};
    visit(stored_as(Storage::zero_if_absent, state_of_fields<double>("simulation", clock, Spread::own)));
    for (const auto& worker : workers_) {
      visit_worker(*worker, [&](State state) {
        const std::string name = text(state.name, " of worker ", worker->number);
        state.name = name;
        visit(state);
      });
    }
    now_ = clock.now;
    steps_ = static_cast<std::int64_t>(clock.steps);
    current_ = static_cast<int>(std::clamp(clock.current, 0.0, config_.workers - 1.0));
    if (clock.known == 0) start_from_server();
  }

 private:
  /// These two are stored in checkpoints.
  struct Clock {
    double known, now, steps, current;
  };
  struct WorkerState {
    double due, steps, delay, is_current;
  };

  static constexpr double waiting = std::numeric_limits<double>::max();

  struct Worker final : ServerConnection {
    Worker(Simulation& owner, int own_number)
        : simulation(&owner),
          number(own_number),
          client(owner.staging_, *this),
          pusher(owner.staging_, *this, own_number) {}

    [[nodiscard]] std::span<Rpc> rpcs() override {
      return simulation->server_.rpcs().subspan(static_cast<std::size_t>(number), 1);
    }
    void call(std::string_view /*operation*/) override { simulation->deliver(number); }

    Simulation* simulation;
    int number;
    WeightClient<T> client;
    Pusher<T> pusher;
    double due = 0;  ///< When its gradient is ready.
    std::int64_t steps = 0;
  };

  static ServerConfig checked(ServerConfig config, const AnyParameters& parameters,
                              const SimulationOptions& options) {
    if (options.workers < 1 || options.workers > 65536)
      config.refuse(text("got ", std::int64_t{options.workers}, " workers. It takes 1 to 65536."));
    if (config.options.servers != 1) config.refuse("has one server, since more would compute the same.");
    require_not_negative("the spread of step times", options.spread);
    if (options.spread > 10 || (options.spread > 0 && options.spread < 1e-6))
      config.refuse(text("got a spread of ", options.spread, ". It takes 0, or 1e-6 to 10."));
    config.workers = static_cast<int>(options.workers);
    config.simulated = true;
    config.resolve_staleness();
    config.validate();
    config.layout = FlatLayout::of(parameters.tensors(), static_cast<std::size_t>(config.sync.dense_below));
    return config;
  }

  Worker& at(int number) { return *workers_[static_cast<std::size_t>(number)]; }
  Worker& current() { return at(current_); }
  /// The current worker never waits for a round, so its box is free.
  WeightClient<T>& observer() { return current().client; }

  std::span<const int> deliver(int worker) {
    const std::span<Rpc> rpcs = server_.rpcs();
    bytes_ += sizeof(Request) + rpcs[static_cast<std::size_t>(worker)].request.bytes;
    const std::span<const int> answered =
        server_.handle({ServerEvent::request, worker}, [](std::span<double> /*alone*/) {});
    for (const int other : answered)
      bytes_ += sizeof(Reply) + rpcs[static_cast<std::size_t>(other)].reply.bytes;
    return answered;
  }

  GRADWIRE_COLD void visit_worker(Worker& worker, StateVisitor visit) {
    worker.pusher.visit_state(visit);
    if (!config_.options.asynchronous) {
      worker.pusher.visit_push(visit, worker.due == waiting);
      Request& request = worker.rpcs()[0].request;
      if (request.has_gradient()) request.optimizer = server_.optimizer().set_knobs(request.knobs);
      worker.rpcs()[0].reply = {};
    }
    WorkerState saved{worker.due, static_cast<double>(worker.steps),
                      static_cast<double>(server_.scheduler().delay_of(worker.number)),
                      server_.copies().is_current(worker.number) ? 1.0 : 0.0};
    visit(stored_as(Storage::zero_if_absent, state_of_fields<double>("standing", saved, Spread::own)));
    visit(stored_as(Storage::plain, loose_state("weights", worker.client.weights(), Spread::own)));
    worker.due = saved.due;
    worker.steps = static_cast<std::int64_t>(saved.steps);
    server_.scheduler().restore(worker.number, static_cast<std::int64_t>(saved.delay), worker.due == waiting);
    server_.copies().restore(worker.number, worker.client.weights(), saved.is_current != 0);
  }

  /// A checkpoint of format 1 has neither the workers' weights nor their clocks.
  GRADWIRE_COLD void start_from_server() {
    refresh_workers();
    for (const auto& worker : workers_) {
      steps_ += worker->pusher.pushes();
      start_step(*worker);
      if (worker->due < current().due) current_ = worker->number;
    }
  }

  void refresh_workers() {
    for (const auto& worker : workers_) {
      if (worker->due != waiting) worker->client.pull(true);
    }
  }

  void start_step(Worker& worker) const {
    worker.due = now_ + gamma_draw(spread_, derive(config_.sync.seed, -1, worker.number, worker.steps++));
  }

  /// Of those that are due together, the one after the last goes first.
  void choose_next() {
    const int last = current_;
    current_ = (last + 1) % config_.workers;
    for (int distance = 2; distance <= config_.workers; ++distance) {
      const int other = (last + distance) % config_.workers;
      if (at(other).due < current().due) current_ = other;
    }
    show_worker();
  }

  ServerConfig config_;
  double spread_;
  HostStaging<T> staging_;
  Server<T> server_;
  std::vector<std::unique_ptr<Worker>> workers_;
  int current_ = -1;
  double now_ = 0;
  std::int64_t steps_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace detail
}  // namespace gradwire
