// A run resumes with another codec or strategy, or with other tensors frozen, and keeps what still applies.

#include "support/files.hpp"
#include "support/strategies.hpp"

using namespace test;

namespace {

/// A matrix, and a vector of 16 bits that may be frozen.
struct Layers {
  static constexpr std::size_t count = 240;

  Floats matrix = Floats(200), gradient = Floats(count);
  std::vector<gw::BFloat16> narrow = std::vector<gw::BFloat16>(40);
  gw::Parameters<> params;

  explicit Layers(bool frozen = false) {
    params.add("matrix", matrix, std::span(gradient).first(200), {10, 20});
    params.add("narrow", narrow, std::span(gradient).last(40), {.frozen = frozen});
  }

  void train(gw::AnyStrategy& strategy, std::size_t steps, float scale = 1, bool overlaps = false) {
    for (std::size_t step = 0; step < steps; ++step) {
      if (overlaps) strategy.begin({.loss_scale = 4});
      std::ranges::transform(normal(count, 100 * step + rank_of(strategy.world())), gradient.begin(),
                             [&](float x) { return 4 * scale * x; });
      if (overlaps) strategy.ready({0});
      strategy.step({.loss_scale = 4});
    }
  }
};

/// "STRATEGY CODEC"
gw::AnyStrategy strategy_named(const std::string& name, gw::AnyBackend& world, gw::Parameters<>& params,
                               const gw::AnyOptimizer& optimizer) {
  const gw::AnyCodec codec = gw::parse_codec(name.substr(name.find(' ') + 1));
  if (name.starts_with("local")) return AnyLocal(world, params, codec, optimizer, {.period = 2});
  if (name.starts_with("delayed"))
    return AnyLocal(world, params, codec, optimizer, {.period = 4, .delay = 2});
  if (name.starts_with("server")) return AnyServer(world, params, codec, optimizer, {});
  if (name.starts_with("elastic")) return AnyElastic(world, params, codec, optimizer, {.period = 2});
  return AnyStep(world, params, codec, optimizer);
}

int ranks_for(const std::string& name) {
  return name.starts_with("server") || name.starts_with("elastic") ? 3 : 2;
}

/// Runs `body` on two workers, and returns the warnings.
std::string with_strategy(const std::string& name, const gw::AnyOptimizer& optimizer, bool frozen,
                          const std::function<void(Layers&, gw::AnyStrategy&)>& body) {
  WarningLog warnings;
  const auto rank = [&](gw::AnyBackend& world) {
    Layers model(frozen);
    gw::AnyStrategy strategy = strategy_named(name, world, model.params, optimizer);
    if (!served(strategy)) body(model, strategy);
  };
  gw::run_threads(ranks_for(name), rank, warnings.options());
  return warnings.take();
}

/// The mean over the ranks or hosts that have each element of a tensor's state.
Doubles mean_state(gw::AnyStrategy& strategy, std::string_view name, std::string_view tensor = "matrix") {
  Doubles sums(200), holders(200);
  strategy.settle();
  strategy.visit_state([&](const gw::State& state) {
    for (std::size_t i = 0; state.name == name && state.tensor == tensor && i < state.values.size(); ++i) {
      sums[state.offset + i] = state.values.holds<float>()
                                   ? double{state.values.as<float>()[i]}
                                   : static_cast<double>(state.values.as<std::int64_t>()[i]);
      holders[state.offset + i] = 1;
    }
  });
  strategy.world().all_reduce(sums);
  strategy.world().all_reduce(holders);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] /= std::max(holders[i], 1.0);
  return sums;
}

}  // namespace

TEST_CASE("from any strategy and codec to any other, no gradient is lost") {
  const std::array names{"dp none",        "dp topk:0.1",  "dp powersgd:1", "dp powersgd:2",  "local none",
                         "local topk:0.1", "delayed sign", "server none",   "server topk:0.1"};
  // Under plain SGD at a rate of 1, the weights end at minus the sum of the mean gradients.
  Doubles expected(Layers::count);
  for (std::size_t step = 0; step < 5; ++step) {
    for (const std::size_t rank : {0U, 1U}) {
      const Floats gradient = normal(Layers::count, 100 * step + rank);
      for (std::size_t i = 0; i < expected.size(); ++i) expected[i] -= double{gradient[i]} / 2;
    }
  }
  const Folder folder;
  const gw::Sgd sgd{.lr = 1};
  for (const std::string from : names) {
    with_strategy(from, sgd, false, [&](Layers& model, gw::AnyStrategy& strategy) {
      model.train(strategy, 5);
      gw::save(folder / "first", strategy);
    });
    for (const std::string to : names) {
      INFO(from, " to ", to);
      with_strategy(to, sgd, false, [&](Layers& model, gw::AnyStrategy& strategy) {
        gw::load(folder / "first", strategy);
        CHECK(strategy.steps() == 5);
        gw::save(folder / "unstepped", strategy);
        model.train(strategy, 1, 0);
        gw::save(folder / "stepped", strategy);
      });
      for (const char* name : {"unstepped", "stepped"}) {
        with_strategy("dp none", sgd, false, [&](Layers& model, gw::AnyStrategy& strategy) {
          gw::load(folder / name, strategy);
          strategy.step({.skip = true});
          model.train(strategy, 1, nan());
          model.train(strategy, 2, 0, name == std::string("stepped"));
          CHECK(distance(model.matrix, Doubles(expected.begin(), expected.end() - 40)) < 1e-4);
          const Doubles master = mean_state(strategy, "master", "narrow");
          CHECK(distance(Doubles(master.begin(), master.begin() + 40),
                         Doubles(expected.end() - 40, expected.end())) < 1e-4);
        });
      }
    }
  }
}

TEST_CASE("the optimizer's state goes on under any strategy, and a thawed tensor's starts at zero") {
  const std::array names{"dp none", "dp topk:0.1", "local none", "server none", "elastic none"};
  const Folder folder;
  for (const std::string from : names) {
    Doubles moments;
    with_strategy(from, gw::Adam{}, true, [&](Layers& model, gw::AnyStrategy& strategy) {
      model.narrow.assign(40, gw::BFloat16(3));
      model.train(strategy, 3);
      gw::save(folder / "frozen", strategy);
      const Doubles mean = mean_state(strategy, "exp_avg_sq");
      if (strategy.world().rank() == 0) moments = mean;
    });
    for (const std::string to : names) {
      INFO(from, " to ", to);
      const std::string warnings =
          with_strategy(to, gw::Adam{}, false, [&](Layers& model, gw::AnyStrategy& strategy) {
            gw::load(folder / "frozen", strategy);
            CHECK(distance(mean_state(strategy, "exp_avg_sq"), moments) < 1e-7);
            CHECK(mean_state(strategy, "exp_avg", "narrow") == Doubles(200));
            model.train(strategy, 2);
            CHECK((mean_state(strategy, "step")[0] == 5 && mean_state(strategy, "step", "narrow")[0] == 2));
            CHECK((strategy.steps() == 5 && std::abs(float{model.narrow[0]} - 3) < 0.1f));
            gw::save(folder / "thawed", strategy);
          });
      CHECK(says(warnings, R"("exp_avg/narrow")"));
      const std::string again =
          with_strategy(from, gw::Adam{}, true, [&](Layers& model, gw::AnyStrategy& strategy) {
            gw::load(folder / "thawed", strategy);
            model.train(strategy, 2);
            CHECK(mean_state(strategy, "step")[0] == 7);
          });
      CHECK(says(again, "does not keep"));
    }
  }
}

TEST_CASE("momentum may be turned on before a save or after it") {
  const Folder folder;
  for (const char* name : {"dp none", "local none", "server none"}) {
    INFO(std::string(name));
    Floats unbroken;
    with_strategy(name, gw::Sgd{.lr = 1}, false, [&](Layers& model, gw::AnyStrategy& strategy) {
      model.train(strategy, 2);
      gw::save(folder / "before", strategy);
      strategy.optimizer().momentum = 0.5f;
      model.train(strategy, 2);
      gw::save(folder / "after", strategy);
      model.train(strategy, 2);
      if (strategy.world().rank() == 0) unbroken = model.matrix;
    });
    for (const bool before : {true, false}) {
      with_strategy(name, gw::Sgd{.lr = 1, .momentum = before ? 0.5f : 0}, false,
                    [&](Layers& model, gw::AnyStrategy& strategy) {
                      gw::load(folder / (before ? "before" : "after"), strategy);
                      if (before) model.train(strategy, 2);
                      model.train(strategy, 2);
                      CHECK(same_bits(model.matrix, unbroken));
                    });
    }
  }
}

TEST_CASE("a Trainer goes on from its position under another strategy") {
  const Folder folder;
  WarningLog warnings;
  std::int64_t step = 0;
  for (const char* name : {"dp topk:0.5", "local none", "server none", "elastic none", "dp none"}) {
    INFO(std::string(name));
    const auto rank = [&](gw::AnyBackend& world) {
      MeanModel model;
      gw::AnyStrategy strategy =
          strategy_named(name, world, model.params, gw::Sgd{.lr = 0.1f, .momentum = 0.5f});
      if (served(strategy)) return;
      gw::Trainer trainer(model, strategy, {.batch_size = 1, .steps = step + 3});
      gw::Checkpoints checkpoints(folder.path());
      trainer.add(checkpoints);
      checkpoints.resume(trainer);
      CHECK(trainer.position().step == step);
      trainer.fit(counting(100));
      CHECK((model.seen.size() == 3 && trainer.position().step == step + 3));
    };
    gw::run_threads(ranks_for(name), rank, warnings.options());
    step += 3;
  }
}

TEST_CASE("a LocalSgd with an average under way goes on with its tensors in another order") {
  const Folder folder;
  for (const bool resumes : {false, true}) {
    gw::run_threads(1, [&](gw::AnyBackend& world) {
      std::array<Floats, 2> weights{Floats(30, 5), Floats(20, 5)}, gradients{Floats(30), Floats(20)};
      gw::Parameters params;
      for (const std::size_t i : {resumes ? 1U : 0U, resumes ? 0U : 1U})
        params.add(std::to_string(i), weights.at(i), gradients.at(i));
      AnyLocal local(world, params, gw::Dense{}, gw::Sgd{.lr = 1}, {.period = 4, .delay = 2, .fragments = 2});
      if (resumes) gw::load(folder / "run", local);
      for (int step = 0; step < 3; ++step) {
        for (Floats& gradient : gradients) std::ranges::fill(gradient, 1.0f);
        local.step();
      }
      if (!resumes) return gw::save(folder / "run", local);
      local.flush();
      CHECK((weights[0] == Floats(30, -1) && weights[1] == Floats(20, -1)));
    });
  }
}

TEST_CASE("a stream goes on from its place when servers take over a run") {
  const Folder folder;
  WarningLog warnings;
  for (const char* name : {"dp none", "server none"}) {
    const auto rank = [&](gw::AnyBackend& world) {
      MeanModel model;
      gw::AnyStrategy strategy = strategy_named(name, world, model.params, gw::Sgd{});
      if (served(strategy)) return;
      gw::Checkpoints checkpoints(folder.path());
      const float first = checkpoints.list().empty() ? 0 : 3;
      gw::Trainer trainer(model, strategy, {.batch_size = 1, .steps = static_cast<int>(first) + 3});
      trainer.add(checkpoints);
      checkpoints.resume(trainer);
      trainer.fit(Trickle{counting(100)});
      CHECK(model.seen == counting(3, first));
    };
    gw::run_threads(ranks_for(name), rank, warnings.options());
  }
}

TEST_CASE("the last checkpoint has the steps of an open period, also if a save was due at the last step") {
  const Folder folder;
  gw::run_threads(2, [&](gw::AnyBackend& world) {
    MeanModel model, saved;
    gw::AnyStrategy strategy = strategy_named("local none", world, model.params, gw::Sgd{.lr = 0.1f});
    gw::Trainer trainer(model, strategy, {.batch_size = 1, .steps = 3});
    gw::Checkpoints checkpoints(folder.path(), {.every_steps = 3, .every_epochs = 0});
    trainer.add(checkpoints);
    trainer.fit(counting(100));
    gw::load_weights(checkpoints.list().at(0), saved.params);
    CHECK(saved.w == model.w);
  });
}
