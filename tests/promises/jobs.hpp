// One model with every kind of tensor, and every strategy with each kind of codec. The tests of this folder
// state what must hold for all of them, and use only what the manual shows.

#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "support/files.hpp"
#include "support/strategies.hpp"

namespace test {

/// Each weight is drawn to its own multiple of a batch's mean. Forward keeps statistics, as batch norm does,
/// and a recurrent state.
struct Net {
  static constexpr std::size_t matrix_size = 400, bias_size = 8, narrow_size = 16;

  Floats matrix = normal(matrix_size, 1), bias = normal(bias_size, 2), statistic = Floats(2);
  std::vector<gw::BFloat16> narrow = std::vector<gw::BFloat16>(narrow_size, gw::BFloat16(1));
  std::vector<std::int64_t> batches = std::vector<std::int64_t>(1);
  Floats gradient = Floats(matrix_size + bias_size + narrow_size);
  float hidden = 0;
  gw::Parameters<> params;

  Net() {
    params.add("matrix", matrix, std::span(gradient).first(matrix_size), {20, 20});
    params.add("bias", bias, std::span(gradient).subspan(matrix_size, bias_size));
    params.add("narrow", narrow, std::span(gradient).last(narrow_size));
    params.add_buffer("statistic", statistic);
    params.add_buffer("batches", batches);
  }

  /// All weights, laid out like `gradient`.
  [[nodiscard]] Floats weights() const {
    Floats all = matrix;
    all.insert(all.end(), bias.begin(), bias.end());
    all.insert(all.end(), narrow.begin(), narrow.end());
    return all;
  }

  void fill_weights(float value) {
    std::ranges::fill(matrix, value);
    std::ranges::fill(bias, value);
    std::ranges::fill(narrow, gw::BFloat16(value));
  }

  void backward(float target) {
    gradient_from(weights(), target);
    statistic[0] += (target - statistic[0]) / 4;
    ++batches[0];
  }

  void fill_gradient(float value) { std::ranges::fill(gradient, value); }

  gw::Score train_batch(const Floats& data, gw::Batch batch, gw::BatchContext& context) {
    hidden = (hidden + data[batch[0]]) / 2;
    backward(is_nan(data[batch[0]]) ? nan() : hidden / 16);
    if (is_nan(hidden)) hidden = 0;
    context.metrics.add("own", data[batch[0]], batch.size());
    context.metrics.add_auc("auc", matrix[1], batch[0] % 2 == 0);
    return {.loss = matrix[0], .correct = batch[0] % 2};
  }

  gw::Score evaluate_batch(const Floats& /*data*/, gw::Batch /*batch*/) {
    if (forgets_in_evaluation) hidden = -1;
    return {.loss = matrix[0]};
  }

  void visit_state(gw::StateVisitor visit) {
    visit({"", "hidden", 0, std::span(&hidden, 1), false, gw::Spread::own});
  }

  bool forgets_in_evaluation = false;

 private:
  void gradient_from(const Floats& all, float target) {
    for (std::size_t i = 0; i < all.size(); ++i)
      gradient[i] = all[i] - target * static_cast<float>(i % 7) / 4;
  }
};

enum class Kind : std::uint8_t { data_parallel, local, server, elastic, simulator };

struct Recipe {
  Kind kind;
  const char* codec = "none";
  bool asynchronous = false;
  gw::AnyOptimizer optimizer = gw::Sgd{.lr = 0.125f, .momentum = 0.5f};
  gw::SyncOptions sync{};
  int period = 3, delay = 0, fragments = 1;

  [[nodiscard]] bool has_server() const { return kind == Kind::server || kind == Kind::elastic; }
  [[nodiscard]] bool steps_alone() const { return kind == Kind::local || kind == Kind::elastic; }
  [[nodiscard]] bool depends_on_timing() const { return asynchronous && kind != Kind::simulator; }
  [[nodiscard]] bool is_lossy() const { return std::string_view(codec) != "none"; }
  [[nodiscard]] int workers() const { return kind == Kind::simulator ? 1 : 2; }

  [[nodiscard]] Recipe with(gw::AnyOptimizer other) const {
    Recipe changed = *this;
    changed.optimizer = std::move(other);
    return changed;
  }

  [[nodiscard]] std::string name() const {
    const std::array<std::string, 5> kinds{"DataParallel", "LocalSgd", "ParameterServer", "ElasticAveraging",
                                           "Simulator"};
    return (asynchronous ? "asynchronous " : "") + kinds.at(static_cast<std::size_t>(kind)) + " with " +
           codec + (delay > 0 ? ", delayed" : "") + (fragments > 1 ? ", in fragments" : "");
  }

  [[nodiscard]] gw::AnyStrategy make(gw::AnyBackend& world, gw::Parameters<>& params) const {
    const gw::AnyCodec push = gw::parse_codec(codec);
    const auto pull = is_lossy() ? std::optional(gw::parse_codec("quantize:8")) : std::nullopt;
    const gw::ServerOptions server{.asynchronous = asynchronous, .pull_codec = pull};
    switch (kind) {
      case Kind::local:
        return AnyLocal(world, params, push, optimizer, gw::Sgd{.lr = 1, .momentum = 0.5f},
                        {.period = period, .delay = delay, .fragments = fragments}, sync);
      case Kind::server: return AnyServer(world, params, push, optimizer, server, sync);
      case Kind::elastic:
        return AnyElastic(world, params, push, optimizer,
                          {.asynchronous = asynchronous, .period = period, .pull_codec = pull}, sync);
      case Kind::simulator:
        return AnySimulator(world, params, push, optimizer, {.workers = 3, .spread = 0.5}, server, sync);
      default: return AnyStep(world, params, push, optimizer, sync);
    }
  }
};

inline const std::vector<Recipe> recipes{
    {Kind::data_parallel},
    {Kind::data_parallel, "quantize:8"},
    {Kind::data_parallel, "topk:0.1+fp16"},
    {Kind::data_parallel, "powersgd:2"},
    {Kind::local},
    {Kind::local, "topk:0.1"},
    {.kind = Kind::local, .delay = 2},
    {.kind = Kind::local, .codec = "two-bit", .delay = 1, .fragments = 3},
    {Kind::server},
    {Kind::server, "topk:0.1"},
    {Kind::server, "none", true},
    {Kind::elastic},
    {Kind::elastic, "topk:0.1"},
    {Kind::elastic, "none", true},
    {Kind::simulator, "topk:0.1"},
    {Kind::simulator, "none", true}};

/// Runs `body` on each worker of a new job, and returns the job's warnings.
inline std::string run_job(const Recipe& recipe, const std::function<void(Net&, gw::AnyStrategy&)>& body) {
  std::mutex mutex;
  std::string warnings;
  const auto log = [&](std::string_view line) {
    const std::scoped_lock lock(mutex);
    warnings += line;
  };
  gw::run_threads(recipe.workers() + (recipe.has_server() ? 1 : 0),
                  [&](gw::AnyBackend& world) {
                    std::exception_ptr error;
                    {
                      INFO(recipe.name(), ", rank ", world.rank());
                      try {
                        Net net;
                        gw::AnyStrategy strategy = recipe.make(world, net.params);
                        if (!served(strategy)) body(net, strategy);
                      } catch (...) {  // doctest cannot unwind an INFO on several threads at once.
                        error = std::current_exception();
                      }
                    }
                    if (error) std::rethrow_exception(error);
                  },
                  {.timeout = gw::Seconds(60), .log = log});
  return warnings;
}

/// Takes steps in which ranks see different data.
inline void take_steps(Net& net, gw::AnyStrategy& strategy, int steps) {
  for (int step = 0; step < steps; ++step) {
    net.backward(static_cast<float>(1 + strategy.world().rank() + step));
    strategy.step();
  }
}

/// The weights in a file or a checkpoint.
inline Floats weights_in(const fs::path& path) {
  Net net;
  gw::load_weights(path, net.params);
  return net.weights();
}

inline const Floats twenty = counting(20);

}  // namespace test
