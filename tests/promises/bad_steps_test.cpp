// A bad step leaves no trace, and a run of them does not pass for training.

#include "promises/jobs.hpp"

#include "support/faulty_backend.hpp"

using namespace test;

namespace {

/// How far the weights move in all, when the first gradient of some ranks has the norm 1000 and the rest are
/// 0.
double travel_after_outlier(const Recipe& recipe, int ranks_with_outlier, bool overlaps) {
  double travel = 0;
  gw::run_threads(recipe.has_server() ? 5 : 4, [&](gw::AnyBackend& world) {
    Model model({2000});
    gw::AnyStrategy strategy = recipe.make(world, model.params);
    if (served(strategy)) return;
    for (int step = 0; step < 200; ++step) {
      if (overlaps) strategy.begin();
      model.set_gradient(step == 0 && world.rank() < ranks_with_outlier ? normal(2000, 1, 22.4f)
                                                                        : Floats(2000));
      strategy.step();
    }
    strategy.settle();
    if (world.rank() == 0) travel = norm_of({model.w.begin(), model.w.end()});
  });
  return travel;
}

}  // namespace

TEST_CASE("a step that is not applied leaves weights and buffers as they were") {
  for (const Recipe& recipe : recipes) {
    if (recipe.kind == Kind::simulator) continue;  // Its next step shows another worker's weights.
    for (const bool skips : {false, true}) {
      run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
        train(net, strategy, 3);
        const auto before = std::tuple(net.statistic, net.batches);
        const Floats weights = net.weights();
        const bool at_fault = strategy.world().rank() == 1;
        net.backward(at_fault && !skips ? infinity() : 1);
        const bool applied = strategy.step({.skip = at_fault && skips}).applied;
        CHECK(applied == (!at_fault && (recipe.steps_alone() || recipe.asynchronous)));
        CHECK((std::tuple(net.statistic, net.batches) == before) == !applied);
        if (!applied && !recipe.has_server()) CHECK(net.weights() == weights);
      });
    }
  }
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Net net;
    gw::GradientSync sync(world, net.params);
    net.backward(static_cast<float>(world.rank()));
    sync.average();
    gw::average_buffers(sync);
    sync.begin();
    net.backward(world.rank() == 1 ? infinity() : 1);
    CHECK(!sync.average().applied);
    CHECK((net.statistic[0] == 0.125f && net.batches[0] == 1));
  });
}

TEST_CASE("one bad input under a Trainer reaches no buffer of any rank or checkpoint") {
  Floats data = twenty;
  data[7] = nan();
  for (const Recipe& recipe : recipes) {
    const Folder folder;
    run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
      gw::Trainer trainer(net, strategy, {.batch_size = 1});
      trainer.fit(data, twenty);
      CHECK(!is_nan(net.statistic[0]));
      gw::save(folder / "run", trainer);
    });
    Net saved;
    gw::load_weights(folder / "run", saved.params);
    CHECK(!is_nan(saved.statistic[0]));
  }
}

TEST_CASE("under clip_norm, feedback does not replay an outlier") {
  const auto clipped = [](Kind kind, const char* codec) {
    return Recipe{kind, codec, false, gw::Sgd{.lr = 1}, {.clip_norm = 1}};
  };
  for (const int ranks : {1, 4}) {
    const double dense = travel_after_outlier(clipped(Kind::data_parallel, "none"), ranks, false);
    CHECK(dense == doctest::Approx(1));
    for (const char* codec : {"topk:0.01", "threshold:60", "sign", "powersgd:1", "dgc:0.01"}) {
      INFO(std::string(codec), " with an outlier on ", ranks, " ranks");
      const double momentum = codec[0] == 'd' ? 10 : 1;
      for (const bool overlaps : {false, true})
        CHECK(travel_after_outlier(clipped(Kind::data_parallel, codec), ranks, overlaps) <
              3 * momentum * dense);
      if (codec[0] != 'p')
        CHECK(travel_after_outlier(clipped(Kind::server, codec), ranks, false) < 3 * momentum * dense);
    }
  }
}

TEST_CASE(
    "without an outlier, clip_norm loses nothing, and a run whose every step is clipped keeps its pace") {
  const auto end_of = [](const char* codec, double clip_norm) {
    Floats weights;
    gw::run_threads(2, [&](gw::AnyBackend& world) {
      Bowl model;
      AnyStep dp(world, model.params, gw::parse_codec(codec), gw::Sgd{.lr = clip_norm == 1 ? 0.3f : 0.01f},
                 {.clip_norm = clip_norm});
      for (std::size_t step = 0; step < 400; ++step) {
        model.backward(rank_of(world), step);
        dp.step();
      }
      if (world.rank() == 0) weights = model.w;
    });
    return weights;
  };
  CHECK(same_bits(end_of("topk:0.1", 100), end_of("topk:0.1", 0)));
  const Floats sparse = end_of("topk:0.1", 1), dense = end_of("none", 1);
  CHECK(norm_of({sparse.begin(), sparse.end()}) < 1.25 * norm_of({dense.begin(), dense.end()}));
}

TEST_CASE("a run whose gradients stay NaN is an error on all ranks, and its last sound checkpoint stays") {
  for (const Recipe& recipe : recipes) {
    for (const std::size_t steps : {9U, 60U}) {
      const Folder folder;
      Floats data(steps * static_cast<std::size_t>(recipe.workers()), nan());
      std::fill_n(data.begin(), 4 * recipe.workers(), 1);
      const auto fit = [&](Net& net, gw::AnyStrategy& strategy) {
        gw::Trainer trainer(net, strategy, {.batch_size = 1, .shuffle = false});
        gw::Checkpoints checkpoints(folder.path(), {.every_steps = 1});
        trainer.add(checkpoints);
        trainer.fit(data);
        FAIL_CHECK("fit has returned");
      };
      INFO(recipe.name(), ", ", steps, " steps");
      check_error([&] { run_job(recipe, fit); }, {"not finite"});
      CHECK(names_in(folder.path()).contains("step-000000004"));
    }
  }
}

TEST_CASE("weights that are not finite are no checkpoint, and no end of a run") {
  const Folder folder;
  run_job(Recipe{Kind::data_parallel}.with(gw::Sgd{.lr = 3e38f}), [&](Net& net, gw::AnyStrategy& strategy) {
    gw::save(folder / "run", strategy);
    gw::Trainer trainer(net, strategy, {.batch_size = 1, .steps = 1});
    check_error([&] { trainer.fit(twenty); }, {"weights that are not finite"});
    check_error([&] { gw::save(folder / "run", strategy); }, {R"(tensor "matrix" is not finite)"});
    CHECK(weights_in(folder / "run") == Net().weights());
  });
}

TEST_CASE("a period that is lost says so, and several in a row are an error") {
  for (const Kind kind : {Kind::local, Kind::elastic}) {
    const std::string warnings =
        run_job(Recipe{kind}.with(gw::Sgd{.lr = 1}), [&](Net& net, gw::AnyStrategy& strategy) {
          const auto period = [&] {
            gw::StepResult last;
            for (int step = 0; step < 3; ++step) {
              net.fill_gradient(3e38f);
              last = strategy.step();
            }
            return last;
          };
          CHECK(!period().applied);
          CHECK(net.weights() == Net().weights());
          period();
          check_error([&] { period(); }, {"3 periods in a row"});
        });
    CHECK(warnings.find("not finite") != std::string::npos);
  }
}

TEST_CASE("after a fault in any transfer, the weights are those of a whole step, or cannot be saved") {
  for (const Recipe& recipe : recipes) {
    if (recipe.depends_on_timing() || recipe.kind == Kind::simulator ||
        (recipe.is_lossy() && recipe.has_server()))
      continue;
    INFO(recipe.name());
    // By rank, all weights that a step can leave. Ranks that step alone also have those from before they
    // share.
    std::array<std::vector<Floats>, 2> whole;
    Recipe never_shares = recipe;
    never_shares.period = 100;
    run_job(never_shares, [&](Net& net, gw::AnyStrategy& strategy) {
      for (int step = 0; step < 3; ++step) train(net, strategy, 1);
      whole.at(rank_of(strategy.world())).push_back(net.weights());
    });
    int refused = 0;
    for (int transfer = -1, transfers = 0; transfer < transfers; ++transfer) {
      const Folder folder;
      std::array<bool, 2> saved{};
      gw::run_threads(
          recipe.has_server() ? 3 : 2,
          [&](gw::AnyBackend& world) {
            Saboteur saboteur{world.rank() == 1 && transfer >= 0 ? Fault::failure : Fault::none, transfer};
            Net net;

            try {
              gw::AnyBackend faulty = faulty_backend(world, saboteur);
              gw::AnyStrategy strategy = recipe.make(faulty, net.params);
              if (served(strategy)) return;
              for (int step = 0; step < 4; ++step) {
                if (transfer < 0) whole.at(rank_of(world)).push_back(net.weights());
                if (step < 3) train(net, strategy, 1);
              }
            } catch (const gw::Error&) {  // NOLINT(bugprone-empty-catch): the weights are what is tested
            }
            if (world.rank() > 1) return;
            if (transfer < 0 && world.rank() == 1) transfers = saboteur.transfers;
            try {
              gw::save_weights(folder / std::to_string(world.rank()), net.params);
              saved.at(rank_of(world)) = true;
            } catch (const gw::Error& error) {
              CHECK(std::string(error.what()).find("partly written") != std::string::npos);
            }
          },
          {.log = [](std::string_view /*line*/) {}});
      for (const std::size_t rank : {0U, 1U}) {
        refused += !saved.at(rank);
        if (!saved.at(rank)) continue;
        const Floats weights = weights_in(folder / std::to_string(rank));
        CHECK_MESSAGE(std::ranges::count(whole.at(rank), weights) > 0, "transfer ", transfer, ", rank ",
                      rank);
      }
    }
    if (recipe.kind == Kind::data_parallel && !recipe.is_lossy()) CHECK(refused > 0);
  }
}
