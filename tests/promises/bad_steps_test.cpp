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
        take_steps(net, strategy, 3);
        const auto before = std::tuple(net.statistic, net.batches);
        const Floats weights = net.weights();
        const bool at_fault = strategy.world().rank() == 1;
        net.backward(at_fault && !skips ? infinity() : 1);
        const gw::StepResult result = strategy.step({.skip = at_fault && skips});
        const bool applied = result.applied, an_average_came = result.drift.has_value();
        CHECK(applied == (!at_fault && (recipe.steps_alone() || recipe.asynchronous)));
        CHECK((std::tuple(net.statistic, net.batches) == before) == !applied);
        if (!applied && !recipe.has_server() && !an_average_came) CHECK(net.weights() == weights);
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

namespace {

/// The weights that `save_weights` stores, or nothing if it refuses them as torn.
std::optional<Floats> saved_weights(Net& net) {
  const Folder folder;
  try {
    gw::save_weights(folder / "weights", net.params);
  } catch (const gw::Error& error) {
    CHECK(std::string(error.what()).find("partly written") != std::string::npos);
    return std::nullopt;
  }
  return weights_in(folder / "weights");
}

/// What the two workers of a job went through.
struct Sabotaged {
  std::array<std::vector<Floats>, 2> between_steps;
  std::array<std::optional<Floats>, 2> saved;
  int transfers = 0;
};

/// Takes three steps, during which a transfer of rank 1 fails, or none if `transfer` is negative.
Sabotaged run_sabotaged(const Recipe& recipe, int transfer) {
  Sabotaged job;
  const auto on_each_rank = [&](gw::AnyBackend& world) {
    Saboteur saboteur{world.rank() == 1 && transfer >= 0 ? Fault::failure : Fault::none, transfer};
    Net net;
    try {
      gw::AnyBackend faulty = faulty_backend(world, saboteur);
      gw::AnyStrategy strategy = recipe.make(faulty, net.params);
      if (served(strategy)) return;
      job.between_steps.at(rank_of(world)).push_back(net.weights());
      for (int step = 0; step < 3; ++step) {
        take_steps(net, strategy, 1);
        job.between_steps.at(rank_of(world)).push_back(net.weights());
      }
    } catch (const gw::Error&) {  // NOLINT(bugprone-empty-catch): the weights are what is tested
    }
    if (world.rank() == 1) job.transfers = saboteur.transfers;
    if (world.rank() < 2) job.saved.at(rank_of(world)) = saved_weights(net);
  };
  gw::run_threads(recipe.has_server() ? 3 : 2, on_each_rank, {.log = [](std::string_view /*line*/) {}});
  return job;
}

/// Returns how many saves were refused.
int check_faults_leave_whole_steps(const Recipe& recipe) {
  Sabotaged sound = run_sabotaged(recipe, -1);
  // Ranks that step alone also have the weights from before they share.
  Recipe never_shares = recipe;
  never_shares.period = 100;
  run_job(never_shares, [&](Net& net, gw::AnyStrategy& strategy) {
    for (int step = 0; step < 3; ++step) take_steps(net, strategy, 1);
    sound.between_steps.at(rank_of(strategy.world())).push_back(net.weights());
  });
  int refused = 0;
  for (int transfer = 0; transfer < sound.transfers; ++transfer) {
    const Sabotaged job = run_sabotaged(recipe, transfer);
    for (const std::size_t rank : {0U, 1U}) {
      const std::optional<Floats>& saved = job.saved.at(rank);
      refused += !saved;
      if (!saved) continue;
      CHECK_MESSAGE(std::ranges::count(sound.between_steps.at(rank), *saved) > 0, "transfer ", transfer,
                    ", rank ", rank);
    }
  }
  return refused;
}

}  // namespace

TEST_CASE("after a fault in any transfer, the weights are those of a whole step, or cannot be saved") {
  for (const Recipe& recipe : recipes) {
    if (recipe.depends_on_timing() || recipe.kind == Kind::simulator || recipe.fragments > 1 ||
        (recipe.is_lossy() && recipe.has_server()))
      continue;
    INFO(recipe.name());
    const int refused = check_faults_leave_whole_steps(recipe);
    if (recipe.kind == Kind::data_parallel && !recipe.is_lossy()) CHECK(refused > 0);
  }
}

TEST_CASE("an overflow of the loss scale, or a gradient that came late, keeps what is sound in the buffers") {
  run_job({Kind::data_parallel}, [](Net& net, gw::AnyStrategy& strategy) {
    net.statistic = {7, 7};
    net.statistic[1] = infinity();
    net.fill_gradient(infinity());
    CHECK(!strategy.step({.loss_scale = 65536}).applied);
    CHECK(net.statistic == Floats{7, 0});
  });
  gw::run_threads(3, [](gw::AnyBackend& world) {
    Net net;
    AnyServer ps(world, net.params, gw::Dense{}, gw::Sgd{}, {.backup_workers = 1});
    if (served(ps)) return;
    net.backward(4);
    if (world.rank() == 0) ps.step();
    signal(ps.world(), 0, 1);
    if (world.rank() == 1) CHECK(ps.step().drift.value().dropped);
    CHECK(net.statistic[0] == 1);
  });
}

TEST_CASE("a Trainer guards a strategy of the user's as it does its own") {
  struct Alone {
    gw::AnyBackend* backend;
    Net* net;
    gw::Sgd sgd{};

    [[nodiscard]] gw::StepResult step(const gw::StepOptions& options) const {
      return {!is_nan(net->gradient[1]), net->gradient[1], options.samples};
    }
    static bool stopping() { return false; }
    static void visit_state(gw::StateVisitor /*visit*/) {}
    gw::Sgd& optimizer() { return sgd; }
    [[nodiscard]] gw::AnyBackend& world() const { return *backend; }
    [[nodiscard]] const gw::Parameters<>& parameters() const { return net->params; }
  };
  gw::run_threads(1, [](gw::AnyBackend& world) {
    Net net;
    Alone alone{&world, &net};
    check_error([&] { gw::Trainer(net, alone, {.batch_size = 1}).fit(Floats(20, nan())); },
                {"10 steps in a row"});
    CHECK((net.statistic[0] == 0 && net.batches[0] == 0));
  });
}
