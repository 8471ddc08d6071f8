// The user's tensors are the truth: a write to them is taken over, or is an error that names the tensor.

#include "promises/jobs.hpp"

using namespace test;

namespace {

constexpr gw::Sgd plain_sgd{.lr = 0.125f};

bool may_refuse_writes(const Recipe& recipe) { return recipe.asynchronous && recipe.kind != Kind::elastic; }

}  // namespace

TEST_CASE("what all ranks write between two steps holds, in any type, or a stale worker refuses it") {
  for (const Recipe& recipe : recipes) {
    for (const int before : {0, 1, 3}) {
      run_job(recipe.with(plain_sgd), [&](Net& net, gw::AnyStrategy& strategy) {
        INFO("after ", before, " steps");
        net.fill_gradient(0);
        const auto step = [&] {
          net.fill_gradient(0);
          strategy.step();
        };
        for (int i = 0; i < before; ++i) step();
        net.matrix[5] = net.bias[7] = 1.25f;
        net.narrow[0] = net.narrow[15] = gw::BFloat16(1.25f);
        const Floats written = net.weights();
        if (may_refuse_writes(recipe)) return check_error<gw::InvalidArgument>(step, {R"(tensor "matrix")"});
        // An elastic worker is drawn to the centre at its next exchange, from wherever it is.
        for (int i = 0; i < (recipe.kind == Kind::elastic ? 1 : 7); ++i) {
          step();
          CHECK(distance(net.weights(), written) < 1e-6);
        }
        strategy.settle();
        CHECK(distance(net.weights(), written) < 1e-6);
      });
    }
  }
}

TEST_CASE("a clamp of one 16-bit weight leaves the others their precision, also through broadcast_weights") {
  for (const Recipe& recipe : recipes) {
    if (recipe.is_lossy() || recipe.asynchronous) continue;
    for (const bool broadcasts : {false, true}) {
      run_job(recipe.with(gw::Sgd{.lr = 0x1p-11f}), [&](Net& net, gw::AnyStrategy& strategy) {
        // A step is a sixteenth of the distance between two such weights.
        for (int step = 0; step < 96; ++step) {
          net.fill_gradient(-1);
          strategy.step();
          if (step > 0)
            CHECK(std::abs(net.narrow[3] - 1.25f) <
                  (recipe.kind == Kind::elastic && step % 3 == 2 ? 0.2f : 0.01f));
          net.narrow[3] = gw::BFloat16(1.25f);
          if (broadcasts && step % 3 == 2) strategy.broadcast_weights();
        }
        CHECK(net.narrow[12] > 1.01f);
      });
    }
  }
}

namespace {

/// Gives `net` the weights of `best` in one of the ways that users have.
void restore(const std::string& way, Net& best, Net& net, int rank) {
  if (way == "by hand") {
    net.fill_weights(3);
  } else if (way == "load_weights") {
    const Folder folder;
    gw::save_weights(folder / "best", best.params);
    gw::load_weights(folder / "best", net.params);
  } else if (way == "restore_best" || rank == 0) {
    Net twin;
    gw::Evaluator evaluator(twin.params, [] { return 1.0; });
    evaluator.offer(best.params, 1);
    evaluator.restore_best(net.params);
  }
}

}  // namespace

TEST_CASE("weights that are restored after a fit are those that are scored, saved and trained on") {
  for (const Recipe& recipe : recipes) {
    for (const std::string way : {"load_weights", "by hand", "restore_best", "restore_best on rank 0"}) {
      INFO(way);
      const Folder folder;
      run_job(recipe.with(plain_sgd), [&](Net& net, gw::AnyStrategy& strategy) {
        gw::Trainer trainer(net, strategy, {.batch_size = 1, .steps = 7});
        trainer.fit(twenty);
        Net best;
        best.fill_weights(3);
        restore(way, best, net, strategy.world().rank());
        CHECK(trainer.evaluate(twenty).loss == 3);
        gw::save(folder / "run", trainer);
        CHECK(weights_in(folder / "run") == best.weights());
        if (recipe.is_lossy() || recipe.kind == Kind::local) return;  // Residuals and outer momentum move on.
        trainer.unsettle();
        for (int step = 0; step < 6; ++step) {
          net.fill_gradient(0);
          strategy.step();
        }
        strategy.settle();
        CHECK(net.weights() == best.weights());
      });
    }
  }
}

TEST_CASE("weights that a loop of the user's loads in the middle of a period are those that are saved") {
  for (const Recipe& recipe : recipes) {
    const Folder folder;
    gw::save_weights(folder / "first", Net().params);
    run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
      take_steps(net, strategy, 4);
      gw::load_weights(folder / "first", net.params);
      gw::save(folder / "run", strategy);
      CHECK(weights_in(folder / "run") == Net().weights());
    });
  }
}

TEST_CASE("an Evaluator's best weights reach every rank, and are among the common ones") {
  for (const Recipe& recipe : recipes) {
    if (recipe.depends_on_timing()) continue;
    std::vector<Floats> common;  // After each step, from a run that looks.
    run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
      struct Looker : gw::Callback {
        std::function<void()> look;
        [[nodiscard]] bool talks_at(std::int64_t /*step*/) const override { return true; }
        void on_step(gw::Run& run, const gw::StepReport& /*report*/) override {
          run.settle();
          if (run.world().rank() == 0) look();
          run.unsettle();
        }
      } looker;
      looker.look = [&] { common.push_back(net.weights()); };
      gw::Trainer trainer(net, strategy, {.batch_size = 1, .steps = 9});
      trainer.add(looker);
      trainer.fit(twenty);
      if (strategy.world().rank() == 0) looker.look();
    });
    run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
      Net twin;
      gw::Evaluator evaluator(twin.params, [&] {
        CHECK_MESSAGE(std::ranges::count(common, twin.weights()) > 0, recipe.name());
        return twin.matrix[6];
      });
      gw::Trainer trainer(net, strategy,
                          {.batch_size = 1, .steps = 9, .on_step = [&](const gw::StepReport& /*report*/) {
                             evaluator.wait();
                           }});
      trainer.add(evaluator);
      trainer.fit(twenty);
      if (strategy.world().rank() == 0) CHECK(evaluator.results().size() > 2);
      evaluator.restore_best(net.params);
      CHECK(same_on_all_ranks(strategy.world(), net.weights()));
      CHECK(net.matrix[6] == evaluator.best().value().score);
    });
  }
}

TEST_CASE("a write on one rank alone is noticed by default, and names its tensor") {
  const auto write_alone = [](Net& net, gw::AnyBackend& world) {
    if (world.rank() == 1) net.matrix[333] += 1;
  };
  SUBCASE("within 100 steps, wherever it lies in a large tensor") {
    for (const std::size_t place : {0U, 777'777U, 999'999U}) {
      gw::run_threads(2, [&](gw::AnyBackend& world) {
        Model model({3, 1'000'000});
        gw::GradientSync sync(world, model.params);
        sync.average();
        if (world.rank() == 1) model.weights(1)[place] = 1e-9f;
        model.params.rebind({1}, model.weights(1), {});
        check_error<gw::Mismatch>(
            [&] {
              for (int step = 0; step < 100; ++step) sync.average();
            },
            {R"(the weights of "t1")"});
      });
    }
  }
  SUBCASE("before a sharded update overwrites a whole tensor") {
    run_job({Kind::data_parallel}, [&](Net& net, gw::AnyStrategy& strategy) {
      take_steps(net, strategy, 5);
      if (strategy.world().rank() == 1) std::ranges::fill(net.matrix, 2);
      const Floats before = net.weights();
      check_error<gw::Mismatch>([&] { take_steps(net, strategy, 1); }, {R"(the weights of "matrix")"});
      CHECK(net.weights() == before);
    });
  }
  SUBCASE("or a single weight of a small one, in any rank's shard") {
    for (const std::size_t place : {0U, 100U, 333U, 399U}) {
      run_job({Kind::data_parallel}, [&](Net& net, gw::AnyStrategy& strategy) {
        take_steps(net, strategy, 5);
        if (strategy.world().rank() == 1) net.matrix[place] += 1;
        check_error<gw::Mismatch>([&] { take_steps(net, strategy, 1); }, {R"(the weights of "matrix")"});
      });
    }
  }
  SUBCASE("or of a large one, whatever the ranks' threads") {
    for (const std::size_t place : {0U, 333'333U, 777'777U, 1'000'002U}) {
      gw::run_threads(3, [&](gw::AnyBackend& world) {
        Model model({3, 1'000'003});
        AnyStep dp(world, model.params, gw::parse_codec("none"), plain_sgd, {.threads = world.rank() + 1});
        dp.step();
        if (world.rank() == 1) model.weights(1)[place] = 1e-9f;
        check_error<gw::Mismatch>([&] { dp.step(); }, {R"(the weights of "t1")"});
        if (world.rank() == 1) CHECK(model.weights(1)[place] == 1e-9f);
      });
    }
  }
  SUBCASE("before a save or an evaluation") {
    for (const Recipe& recipe : {Recipe{Kind::data_parallel}, Recipe{Kind::local}, Recipe{Kind::elastic}}) {
      for (const bool saves : {false, true}) {
        const Folder folder;
        run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
          gw::Trainer trainer(net, strategy, {.batch_size = 1, .steps = 4});
          trainer.fit(twenty);
          write_alone(net, strategy.world());
          check_error<gw::Mismatch>(
              [&] { saves ? gw::save(folder / "run", trainer) : void(trainer.evaluate(twenty)); },
              {R"(the weights of "matrix")"});
        });
        CHECK(names_in(folder.path()).empty());
      }
    }
  }
  SUBCASE("or, among ranks that step alone, counts as that rank's progress") {
    const std::string warnings =
        run_job(Recipe{Kind::local}.with(plain_sgd), [&](Net& net, gw::AnyStrategy& strategy) {
          const float before = net.matrix[333];
          write_alone(net, strategy.world());
          for (int step = 0; step < 3; ++step) {
            net.fill_gradient(0);
            strategy.step();
          }
          CHECK(net.matrix[333] == doctest::Approx(before + 0.5f));
        });
    CHECK(warnings.find(R"(different values to tensor "matrix")") != std::string::npos);
  }
}

TEST_CASE("a slow asynchronous worker that has loaded the same weights does not undo the others' updates") {
  const Folder folder;
  Net ones;
  ones.fill_weights(1);
  gw::save_weights(folder / "ones", ones.params);
  for (const bool broadcasts : {false, true}) {
    run_job(Recipe{Kind::server, "none", true}.with(gw::Sgd{.lr = 1}),
            [&](Net& net, gw::AnyStrategy& strategy) {
              gw::load_weights(folder / "ones", net.params);
              if (broadcasts) strategy.broadcast_weights();
              net.fill_gradient(-1);
              for (int step = 0; step < 5 && strategy.world().rank() == 0; ++step) strategy.step();
              signal(strategy.world(), 0, 1);
              if (strategy.world().rank() == 1) strategy.step();
              strategy.settle();
              CHECK(net.matrix[0] == 7);
            });
  }
}

TEST_CASE("an asynchronous worker that has stepped or pulled refuses loaded weights, and no update is lost") {
  const Folder folder;
  Net ones;
  ones.fill_weights(1);
  gw::save_weights(folder / "ones", ones.params);
  for (const bool pulls : {false, true}) {
    gw::run_threads(3, [&](gw::AnyBackend& world) {
      Net net;
      net.fill_weights(0);
      gw::ParameterServer server(world, net.params, gw::Dense{}, gw::Sgd{.lr = 1},
                                 {.asynchronous = true, .staleness = gw::Staleness::none});
      if (server.is_server()) return void(server.serve());
      const auto step = [&] {
        net.fill_gradient(-1);
        server.step();
      };
      const bool is_late = server.world().rank() == 1;
      for (int i = 0; i < 5 && !is_late; ++i) step();
      signal(server.world(), 0, 1);
      if (is_late) {
        pulls ? void(server.pull()) : step();
        const float before = net.matrix[0];
        gw::load_weights(folder / "ones", net.params);
        check_error<gw::InvalidArgument>(step, {R"(tensor "matrix")", "settle"});
        CHECK(before == (pulls ? 5 : 6));
      }
      signal(server.world(), 1, 0);
      if (!is_late) {
        server.pull();
        CHECK(net.matrix[0] == (pulls ? 5 : 6));
      }
      server.settle();
      CHECK(net.matrix[0] == 1);
    });
  }
}

TEST_CASE("what is written to a tensor that rests stays, whatever outer momentum it has") {
  run_job({Kind::local}, [](Net& net, gw::AnyStrategy& strategy) {
    take_steps(net, strategy, 6);
    net.params.rebind({1}, net.bias, {});
    net.bias[0] = 1.25f;
    take_steps(net, strategy, 6);
    CHECK(net.bias[0] == 1.25f);
  });
}
