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
  /// 0, workers go round-robin.
  double spread = 0;
};

namespace detail {

/// Draws from a gamma distribution with mean 1 and standard deviation `spread` (Marsaglia and Tsang, 2000).
/// The draws of std::gamma_distribution would differ between standard libraries.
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

/// The base of `Simulator`: a server and its workers in one thread, on a simulated clock.
template <Real T>
class Simulation {
 public:
  /// The worker whose weights the tensors hold.
  [[nodiscard]] int worker() const { return current_; }
  /// The time of the last push, in mean step times.
  [[nodiscard]] double time() const { return now_; }
  /// The number of gradients that were pushed, through every resume.
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  /// The bytes that all workers together would have sent and received.
  [[nodiscard]] std::uint64_t bytes_sent() const {
    std::uint64_t bytes = 0;
    for (const auto& worker : workers_) bytes += worker->bytes;
    return bytes;
  }

  /// The tensors hold the server's weights from now on, until `unsettle`. Neither call changes the run.
  void settle() {
    take_writes(false);
    current().client.show_exact();
    settled_ = true;
  }
  void unsettle() {
    take_writes(false);
    current().client.show_copy();
    settled_ = false;
  }
  [[nodiscard]] bool settled() const { return settled_; }

  /// Gives the server and all workers the tensors' weights.
  void broadcast_weights() {
    current().client.publish();
    refresh_workers();
  }

  // For gradwire's own use.
  void peek(FunctionRef<void()> use) {
    if (settled_) return use();
    take_writes(true);
    settle();
    use();
    unsettle();
  }
  void visit_own_state(StateVisitor visit) { current().pusher.visit_state(visit); }

 protected:
  GRADWIRE_COLD Simulation(const AnyBackend& world, const AnyParameters& parameters, ServerConfig config,
                           const SimulationOptions& options, std::unique_ptr<ServerOptimizer<T>> optimizer)
      : config_(std::make_unique<ServerConfig>(checked(std::move(config), world, parameters, options))),
        spread_(options.spread),
        staging_(std::make_unique<HostStaging<T>>(*config_, parameters)),
        server_(std::make_unique<Server<T>>(*config_, 0, std::move(optimizer),
                                            [&](std::span<T> weights) { staging_->read_weights(weights); })) {
    for (int number = 0; number < config_->workers; ++number)
      start_step(*workers_.emplace_back(std::make_unique<Worker>(*server_, *staging_, number)));
    choose_next();
  }

  [[nodiscard]] const ServerConfig& config() const { return *config_; }

  /// Delivers the current worker's push, which `prepare` makes, and moves on to the worker that is due next.
  /// If the push has to wait for its round, the result is only what that worker knows.
  StepResult push(FunctionRef<void(Pusher<T>&)> prepare) {
    staging_->parameters.status().open_step();
    take_writes(!settled_);
    Worker& sender = current();
    prepare(sender.pusher);
    settled_ = false;
    const std::uint64_t before = sender.bytes;
    StepResult result = sender.pusher.own_result();
    ++steps_;
    now_ = std::exchange(sender.due, waiting);
    for (const int answered : sender.deliver()) {
      Worker& worker = at(answered);
      worker.client.take_weights();
      const StepResult concluded = worker.pusher.conclude(worker.client);
      if (answered == current_) result = concluded;
      start_step(worker);
    }
    result.bytes_sent = sender.bytes - before;
    choose_next();
    return result;
  }

  GRADWIRE_COLD void visit_simulation(StateVisitor visit, const Layout& optimizer) {
    take_writes(false);
    current().client.visit_state(visit, optimizer);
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
    current_ = static_cast<int>(std::clamp(clock.current, 0.0, config_->workers - 1.0));
    if (clock.known == 0) start_from_server();
    if (!settled_) current().client.show_copy();
  }

 private:
  // Checkpoints store these two structs, so their fields must stay as they are.
  struct Clock {
    double known, now, steps, current;
  };
  struct WorkerState {
    double due, steps, delay, is_current;
  };

  static constexpr double waiting = std::numeric_limits<double>::max();

  /// A simulated worker. Its connection shares the server's buffer for it, and calls the server directly.
  struct Worker final : ServerConnection {
    Worker(Server<T>& own_server, HostStaging<T>& staging, int own_number)
        : server(&own_server),
          number(own_number),
          client(staging, *this),
          pusher(staging, *this, own_number) {}

    [[nodiscard]] std::span<Rpc> rpcs() override {
      return server->rpcs().subspan(static_cast<std::size_t>(number), 1);
    }
    void call(std::string_view /*operation*/) override { deliver(); }

    /// Hands this worker's request to the server, and returns the workers that have a reply.
    std::span<const int> deliver() {
      bytes += sizeof(Request) + rpcs()[0].request.bytes;
      const auto answered =
          server->handle({ServerEvent::request, number}, [](std::span<double> /*alone*/) {});
      for (const int other : answered)
        bytes += sizeof(Reply) + server->rpcs()[static_cast<std::size_t>(other)].reply.bytes;
      return answered;
    }

    Server<T>* server;
    int number;
    WeightClient<T> client;
    Pusher<T> pusher;
    double due = 0;  ///< The time at which this worker's gradient is ready.
    std::int64_t steps = 0;
    std::uint64_t bytes = 0;  ///< The size of this worker's requests, and of the replies that they caused.
  };

  static ServerConfig checked(ServerConfig config, const AnyBackend& world, const AnyParameters& parameters,
                              const SimulationOptions& options) {
    world.channel().require_fixed_ranks("a Simulator");
    if (world.size() != 1)
      throw InvalidArgument(text("a Simulator plays all workers on one rank, and got ", world.size(), "."));
    if (options.workers < 1 || options.workers > 65536)
      config.refuse(text("got ", std::int64_t{options.workers}, " workers. It takes 1 to 65536."));
    if (config.options.servers != 1) config.refuse("has one server, since more would compute the same.");
    require_not_negative("the spread of step times", options.spread);
    if (options.spread > 10 || (options.spread > 0 && options.spread < 1e-6))
      config.refuse(text("got a spread of ", options.spread, ". It takes 0, or 1e-6 to 10."));
    config.simulated = true;
    config.set_workers(static_cast<int>(options.workers));
    config.layout = FlatLayout::of(parameters.tensors(), static_cast<std::size_t>(config.sync.dense_below));
    return config;
  }

  Worker& at(int number) { return *workers_[static_cast<std::size_t>(number)]; }
  /// The current worker never waits for a round, so its connection is free for other requests.
  Worker& current() { return at(current_); }

  /// Gives the user's writes to every worker, as each real worker would have made them.
  void take_writes(bool in_training) {
    const Range range = staging_->take_writes(in_training);
    for (const auto& worker : workers_) {
      if (worker->due != waiting) worker->client.patch(range);
    }
  }

  GRADWIRE_COLD void visit_worker(Worker& worker, StateVisitor visit) {
    worker.pusher.visit_state(visit);
    if (!config_->options.asynchronous) {
      worker.pusher.visit_push(visit, worker.due == waiting);
      Request& request = worker.rpcs()[0].request;
      if (request.has_gradient()) request.optimizer = server_->optimizer().set_knobs(request.knobs);
      worker.rpcs()[0].reply = {};
    }
    WorkerState saved{worker.due, static_cast<double>(worker.steps),
                      static_cast<double>(server_->scheduler().delay_of(worker.number)),
                      server_->copies().is_current(worker.number) ? 1.0 : 0.0};
    visit(stored_as(Storage::zero_if_absent, state_of_fields<double>("standing", saved, Spread::own)));
    visit(stored_as(Storage::plain, loose_state("weights", worker.client.weights(), Spread::own)));
    worker.due = saved.due;
    worker.steps = static_cast<std::int64_t>(saved.steps);
    server_->scheduler().restore(worker.number, static_cast<std::int64_t>(saved.delay),
                                 worker.due == waiting);
    server_->copies().restore(worker.number, worker.client.weights(), saved.is_current != 0);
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
    worker.due = now_ + gamma_draw(spread_, derive(config_->sync.seed, -1, worker.number, worker.steps++));
  }

  /// Makes the worker that is due first the current one. Ties go round-robin.
  void choose_next() {
    const int last = current_;
    current_ = (last + 1) % config_->workers;
    for (int distance = 2; distance <= config_->workers; ++distance) {
      const int other = (last + distance) % config_->workers;
      if (at(other).due < current().due) current_ = other;
    }
    current().client.show_copy();
  }

  // The parts that point to each other lie on the heap, so that a simulator can be moved.
  std::unique_ptr<ServerConfig> config_;
  double spread_;
  std::unique_ptr<HostStaging<T>> staging_;
  std::unique_ptr<Server<T>> server_;
  std::vector<std::unique_ptr<Worker>> workers_;
  int current_ = -1;
  double now_ = 0;
  std::int64_t steps_ = 0;
  bool settled_ = false;
};

}  // namespace detail
}  // namespace gradwire
