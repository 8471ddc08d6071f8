// Workers that finish early, throw or fall silent, and servers that fail.

#include "support/files.hpp"
#include "support/strategies.hpp"

using test::AnyServer;
using test::of_size;
using test::served;

TEST_CASE("workers may finish at different times, with rounds or without") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const bool asynchronous : {false, true}) {
          test::Model model({40});
          AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1},
                       {.servers = 2, .asynchronous = asynchronous});
          if (served(ps)) continue;
          model.fill_gradient(1);
          for (int step = 0; step < (world.rank() == 0 ? 2 : 5); ++step) CHECK(ps.step().applied);
          if (world.rank() == 0) continue;
          ps.settle();
          CHECK(ps.world().size() == 2);
          CHECK(ps.world().rank() == world.rank() - 1);
          CHECK(test::same_on_all_ranks(ps.world(), model.w));
          CHECK(model.w[39] == (asynchronous ? -12 : -5));
        }
      },
      {.sizes = {5}});
}

TEST_CASE("so may elastic ones") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const bool asynchronous : {false, true}) {
          test::Model model({40});
          test::AnyElastic elastic(world, model.params, gw::parse_codec("fp16"), gw::Sgd{.lr = 1},
                                   {.asynchronous = asynchronous, .period = 1});
          if (served(elastic)) continue;
          for (int step = 0; step < (world.rank() == 0 ? 1 : 9); ++step) {
            model.fill_gradient(1);
            CHECK(elastic.step().drift.has_value());
          }
          if (world.rank() == 0) continue;
          elastic.settle();
          CHECK(elastic.world().size() == 2);
          CHECK(model.w[39] < -2);
        }
      },
      of_size(4));
}

TEST_CASE("a silent worker is dismissed when others wait for it, and learns of that") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({40});
        AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1},
                     {.servers = 2, .asynchronous = true, .silence = gw::Seconds(0.5)});
        if (served(ps)) return;
        model.fill_gradient(1);
        if (world.rank() == 0) {
          ps.step();
          ps.settle();
          CHECK(ps.world().size() == 1);
          CHECK(model.w[0] == -1);
        }
        test::signal(world, 0, 1);
        if (world.rank() == 1) test::check_error<gw::PeerFailure>([&] { ps.step(); }, {"rank 1 was"});
      },
      of_size(4));
}

TEST_CASE("a round without backup workers fails when a worker is silent, and names it") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({40});
        AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{}, {.silence = gw::Seconds(0.3)});
        if (world.rank() != 1)
          test::check_error<gw::PeerFailure>([&] { ps.is_server() ? ps.serve() : void(ps.step()); },
                                             {"too few workers", "rank 1 was dismissed"});
        test::signal(world, 0, 1);
      },
      of_size(3));
}

TEST_CASE("a server that hears of nobody gives up, and a worker whose server has failed hears why") {
  test::Worlds impatient = of_size(2);
  impatient.options.timeout = gw::Seconds(1);
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({40});
        AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{});
        if (ps.is_server())
          return test::check_error<gw::Timeout>([&] { ps.serve(); }, {"rank 1 waited in serve for rank 0"});
        test::sleep_ms(1600);
        test::check_error<gw::PeerFailure>([&] { ps.step(); }, {"rank 1 waited in serve"});
      },
      impatient);
}

TEST_CASE("no deadline runs out while a slow worker makes progress, or while all validate") {
  struct Slow : test::MeanModel {
    using MeanModel::evaluate_batch;
    [[nodiscard]] gw::Score evaluate_batch(const test::Floats& data, gw::Batch batch) const {
      test::sleep_ms(50);
      return MeanModel::evaluate_batch(data, batch);
    }
  };
  const auto rank = [](gw::Threads& world) {
    Slow model;
    gw::AnyStrategy strategy = AnyServer(world, model.params, gw::Dense{}, gw::Sgd{}, {.asynchronous = true});
    if (served(strategy)) return;
    for (int step = 0; step < 30 && world.rank() == 1; ++step) {
      test::sleep_ms(50);
      strategy.step();
    }
    strategy.settle();
    CHECK(strategy.world().size() == 2);
    CHECK(gw::Trainer(model, strategy, {.batch_size = 1}).evaluate(test::counting(60)).samples == 60);
    if (world.rank() == 0) return;
    test::sleep_ms(700);  // Nobody waits for it, so that is no silence.
    CHECK(strategy.step().applied);
  };
  gw::run_threads(3, rank, {.timeout = gw::Seconds(1.2)});
}

TEST_CASE("workers do not go on without the weights that a lost rank 0 was to broadcast") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({40});
        AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{}, {.asynchronous = true});
        if (served(ps) || world.rank() == 0) return;
        test::check_error<gw::PeerFailure>([&] { ps.broadcast_weights(); }, {"rank 0 is gone"});
      },
      of_size(3));
}

TEST_CASE("a Trainer carries on when rank 0 throws, and the next rank keeps the log and the checkpoints") {
  std::atomic<int> warnings = 0;
  const test::Folder folder;
  const test::Floats data = test::counting(60);
  const auto rank = [&](gw::Threads& world) {
    test::MeanModel model;
    gw::AnyStrategy strategy =
        AnyServer(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.1f}, {.asynchronous = true});
    if (served(strategy)) return;
    const auto quit = [&](const gw::StepReport& report) {
      if (world.rank() == 0 && report.step == 13) throw test::Quit();
    };
    gw::Trainer trainer(model, strategy, {.epochs = 3, .batch_size = 2, .on_step = quit});
    gw::JsonLinesLog log(folder / "log.jsonl", 5);
    gw::Checkpoints checkpoints(folder / "checkpoints", {.keep = 0});
    trainer.add(log);
    trainer.add(checkpoints);
    const std::vector<gw::EpochReport> reports = trainer.fit(data, data);
    CHECK(strategy.world().size() == 2);
    CHECK(reports.at(2).train.samples == 60);
    CHECK(reports.at(2).validation.samples == 60);
  };
  CHECK_THROWS_AS(
      gw::run_threads(
          4, rank,
          {.log = [&](std::string_view line) { warnings += line.find("without rank 0") != line.npos; }}),
      test::Quit);
  CHECK(warnings == 1);
  CHECK(std::ranges::count(test::text_of(folder / "log.jsonl"), '\n') == 6 + 3);
  CHECK(test::names_in(folder / "checkpoints").size() == 3);
}
