// Defaults train, and settings that cannot work together say so.

#include "promises/jobs.hpp"

using namespace test;

namespace {

/// A user's optimizer that has momentum, and does not heed `has_momentum`.
struct Heedless {
  float lr = 0.1f, momentum = 0.9f;
  static constexpr std::array state{"momentum"};

  template <class V>
  GRADWIRE_INLINE void operator()(const gw::Step& step, V& weight, V grad, V& velocity) const {
    velocity = momentum * velocity + grad;
    weight -= step.lr * velocity;
  }
};

/// One rank asks for a stop at its tenth step, and only there. A barrier keeps the ranks at one pace.
std::int64_t steps_until_stop(const Recipe& recipe, int stopping_rank) {
  std::int64_t steps = 0;
  run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
    const bool stops = strategy.world().rank() == stopping_rank;
    gw::Trainer trainer(net, strategy,
                        {.batch_size = 1,
                         .stop_when = [&] { return stops && net.batches[0] == 10; },
                         .on_step = [&](const gw::StepReport& /*report*/) { strategy.world().barrier(); }});
    trainer.fit(counting(4000));
    CHECK(same_on_all_ranks(strategy.world(), std::vector{trainer.position().step}));
    std::array batches{net.batches[0]};
    strategy.world().all_reduce(batches);
    CHECK(batches[0] == 2 * trainer.position().step);
    if (strategy.world().rank() == 0) steps = trainer.position().step;
  });
  return steps;
}

}  // namespace

TEST_CASE("an asynchronous server trains with the settings of a synchronous run") {
  for (const int workers : {4, 16}) {
    for (const gw::AnyOptimizer& optimizer :
         {gw::AnyOptimizer(gw::Sgd{.lr = 0.1f, .momentum = 0.9f}), gw::AnyOptimizer(gw::Adam{.lr = 0.05f}),
          gw::AnyOptimizer(gw::Sgd{.lr = 0.3f})}) {
      gw::run_threads(1, [&](gw::AnyBackend& world) {
        Bowl model;
        AnySimulator simulator(world, model.params, gw::Dense{}, optimizer, {.workers = workers},
                               {.asynchronous = true});
        for (int step = 0; step < 150 * workers; ++step) {
          model.g = model.w;
          simulator.step();
        }
        simulator.settle();
        CHECK_MESSAGE(distance(model.w, Floats(Bowl::count)) < 0.2, workers, " workers");
      });
    }
  }
  gw::run_threads(5, [](gw::AnyBackend& world) {
    Bowl model;
    AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.1f, .momentum = 0.9f},
                 {.asynchronous = true});
    if (served(ps)) return;
    for (int step = 0; step < 150; ++step) {
      std::ranges::copy(model.w, model.g.begin());
      ps.world().barrier();
      ps.step();
    }
    ps.settle();
    CHECK(distance(model.w, Floats(Bowl::count)) < 0.2);
  });
}

TEST_CASE("with Dgc, momentum acts once, or the pairing is refused") {
  for (const Kind kind : {Kind::data_parallel, Kind::server, Kind::simulator}) {
    const auto with_dgc = [&](const gw::AnyOptimizer& optimizer) {
      run_job(Recipe{kind, "dgc:0.5"}.with(optimizer),
              [](Net& net, gw::AnyStrategy& strategy) { take_steps(net, strategy, 1); });
    };
    check_error<gw::InvalidArgument>([&] { with_dgc(Heedless{}); }, {"Heedless would add its own"});
    with_dgc(Heedless{.momentum = 0});
  }
  gw::run_threads(1, [](gw::AnyBackend& world) {
    Model model({4});
    for (const gw::AnyOptimizer& heeds : std::initializer_list<gw::AnyOptimizer>{
             gw::Sgd{.momentum = 0.9f, .weight_decay = 0.1f}, gw::Adam{}, gw::AdamW{}, gw::NAdam{},
             gw::RmsProp{.momentum = 0.9f}, gw::Adagrad{}, gw::Lion{}, gw::Signum{}, gw::Lamb{},
             gw::Lars{.momentum = 0.9f}, gw::LbSgd{.momentum = 0.9f}})
      CHECK(AnyStep(world, model.params, gw::Dgc{}, heeds).step().applied);

    const gw::Sgd sgd{.lr = 1, .momentum = 0.5f};
    check_error<gw::InvalidArgument>([&] { AnyLocal(world, model.params, gw::Dgc{}, sgd, gw::Sgd{.lr = 1}); },
                                     {"Set Dgc's momentum to 0"});
    using Sync = gw::GradientSync<gw::AnyBackend, gw::AnyCodec>;
    check_error<gw::InvalidArgument>([&] { Sync(world, model.params, gw::parse_codec("dgc:0.1+fp16")); },
                                     {"State Dgc's momentum"});
    CHECK(Sync(world, model.params, gw::Dgc{.momentum = 0.9f}).average().applied);
  });
  gw::run_threads(1, [](gw::AnyBackend& world) {
    Model model({1});
    AnyStep dp(world, model.params, gw::Dgc{.ratio = 1, .momentum = 0.0f},
               gw::Sgd{.lr = 1, .momentum = 0.5f});
    for (const float gradient : {1.0f, 0.0f}) {
      model.fill_gradient(gradient);
      dp.step();
    }
    CHECK(model.w[0] == -1.5f);
  });
}

TEST_CASE("a tensor that rests does not move, whatever momentum there is") {
  for (const Recipe& recipe : recipes) {
    if (recipe.asynchronous || recipe.kind == Kind::simulator || (recipe.has_server() && recipe.is_lossy()))
      continue;
    run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
      take_steps(net, strategy, 6);
      net.params.rebind({1}, net.bias, {});
      if (recipe.delay > 0) take_steps(net, strategy, 3);  // Its last progress arrives.
      const Floats bias = net.bias, matrix = net.matrix;
      take_steps(net, strategy, 9);
      CHECK(net.bias == bias);
      CHECK(net.matrix != matrix);
    });
  }
}

TEST_CASE("ranks that differ in alpha, or in their rate within a round, are a Mismatch") {
  gw::run_threads(3, [](gw::AnyBackend& world) {
    Net net;
    check_error<gw::Mismatch>(
        [&] { AnyElastic(world, net.params, gw::Dense{}, gw::Sgd{}, {.alpha = 0.1 + 0.1 * world.rank()}); },
        {"disagree on alpha"});
  });
  gw::run_threads(3, [](gw::AnyBackend& world) {
    Net net;
    AnyServer ps(world, net.params, gw::Dense{}, gw::Sgd{.lr = 0.5f});
    if (world.rank() == 1) ps.optimizer().lr = 0.25f;
    net.fill_gradient(1);
    check_error<gw::Mismatch>([&] { ps.is_server() ? ps.serve() : void(ps.step()); },
                              {"rank 0 has lr 0.5, rank 1 has lr 0.25"});
    CHECK(net.weights() == Net().weights());
  });
}

TEST_CASE("NAdam's product of momenta follows a momentum that changes, as torch's does") {
  for (const Kind kind : {Kind::data_parallel, Kind::server, Kind::local}) {
    Recipe recipe = Recipe{kind}.with(gw::NAdam{.lr = 0.1f});
    recipe.period = 100;
    run_job(recipe, [](Net& net, gw::AnyStrategy& strategy) {
      double weight = net.bias[0], m = 0, v = 0, product = 1;
      for (int t = 1; t <= 6; ++t) {
        const double beta = t % 2 == 0 ? 0.9375 : 0.25;
        const auto mu = [&](int step) { return beta * (1 - std::pow(0.96, step * 4e-3) / 2); };
        product *= mu(t);
        m = beta * m + (1 - beta) * t;
        v = 0.999 * v + 0.001 * t * t;
        weight -= 0.1 * ((1 - mu(t)) / (1 - product) * t + mu(t + 1) / (1 - product * mu(t + 1)) * m) /
                  std::sqrt(v / (1 - std::pow(0.999, t)));
        strategy.optimizer().momentum = static_cast<float>(beta);
        net.fill_gradient(static_cast<float>(t));
        strategy.step();
      }
      CHECK(std::abs(double{net.bias[0]} - weight) < 1e-5);
    });
  }
}

TEST_CASE("PowerSgd's residuals stay bounded where ranks always differ in the same way, and lose nothing") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Model model({400});
    AnyStep dp(world, model.params, gw::PowerSgd{.rank = 2}, gw::Sgd{.lr = 1});
    const Floats bias = normal(400, 1, 1);
    constexpr int steps = 1000;
    for (int step = 0; step < steps; ++step) {
      for (std::size_t i = 0; i < bias.size(); ++i)
        model.g[i] = 0.01f + (world.rank() == 0 ? bias[i] : -bias[i]);
      dp.step();
    }
    Floats residual = model.state(dp, "residual");
    CHECK(distance(residual, Floats(400)) < 200 * distance(bias, Floats(400)));
    world.all_reduce(residual, gw::Op::mean);
    std::ranges::transform(residual, model.w, residual.begin(), std::minus());
    CHECK(distance(residual, Floats(400, 0.01f * steps)) < 0.02);
  });
}

TEST_CASE(
    "a stop does not wait for the end of a long period, and every sample before it has been seen once") {
  for (const Recipe& plain :
       {Recipe{Kind::local}, Recipe{Kind::elastic}, Recipe{Kind::elastic, "none", true}}) {
    Recipe recipe = plain;
    recipe.period = 1000;
    for (const int rank : {0, 1}) {
      const std::int64_t steps = steps_until_stop(recipe, rank);
      CHECK_MESSAGE((steps >= 10 && steps < 100), recipe.name(), ": ", steps);
    }
  }
}
