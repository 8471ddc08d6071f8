// Features of the loop and of the strategies, while members come and go.

#include "swarm/expedition.hpp"

using test::Expedition;
using test::Member;
using test::Members;
namespace fs = std::filesystem;

TEST_CASE("members stay in step when only one of them writes to its weights") {
  test::for_all_strategies([](Expedition& run) {
    if (!run.local) return;
    run.writer = 1;
    run.samples = 6000;
    run.members.found(3, run.work(), {.timeout = 10});
    run.await_size(3);
    run.to_leave = 0;
    run.await_size(2);
    run.hurries = true;
    run.members.finish();
    CHECK(run.counts_without(-1) == std::vector<int>(run.samples, 1));
  });
}

TEST_CASE("a newcomer ends with the founders' epochs_per_run") {
  const test::Folder root;
  Expedition run{std::nullopt, 3000, 1000, false, false, &root, 10, 100};
  run.members.found(1, run.work(), {.timeout = 10});
  run.await_size(1);
  run.members.start(run.work(), {.timeout = 10});
  run.await_size(2);
  run.hurries = true;
  run.members.finish();
  CHECK(run.step == 1000);
}

TEST_CASE("a resumed swarm keeps a best checkpoint that only its second member's folder has") {
  const test::Folder root;
  const auto fit = [&](float rate, int epochs) {
    Members members;
    members.found(2, [&](gw::AnyBackend& world, Member& member) {
      test::MeanModel model;
      gw::AnyStrategy strategy(test::AnyStep(world, model.params, gw::Dense{}, gw::Sgd{}));
      gw::Trainer trainer(model, strategy, {.epochs = epochs, .batch_size = 1});
      gw::Checkpoints checkpoints(root / std::to_string(member.number), {.best = gw::Watch{}});
      trainer.add(checkpoints);
      checkpoints.resume(trainer);
      strategy.optimizer().lr = rate;
      trainer.fit(test::Floats(2, 1), test::Floats(2, 1));
    });
    members.finish();
    return test::text_of(root / "1/best/model.safetensors");
  };
  const std::string best = fit(0.5f, 1);
  fs::remove_all(root / "0/best");
  CHECK(fit(3, 2) == best);
}

TEST_CASE("an Evaluator's best outlives the oldest member, who dies while it scores the final weights") {
  Members members;
  members.found(
      3,
      [](gw::AnyBackend& world, Member& member) {
        test::MeanModel model, twin;
        gw::AnyStrategy strategy(test::AnyStep(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.1f}));
        gw::Trainer trainer(model, strategy, {.epochs = 2, .batch_size = 1});
        std::atomic<bool> ends = false;
        gw::Evaluator evaluator(twin.params, [&] {
          if (ends && member.number == 0) member.fate.is_cut = true;
          return -double{twin.w[0]};
        });
        struct Herald : gw::Callback {
          std::atomic<bool>* ends;
          explicit Herald(std::atomic<bool>& flag) : ends(&flag) {}
          void on_end(gw::Run& /*run*/) override { *ends = true; }
        } herald(ends);
        trainer.add(herald);
        trainer.add(evaluator);
        trainer.fit(test::Floats(12, 1));
        CHECK(evaluator.best().value().step == 1);
      },
      {.timeout = 4});
  members.finish();
}

namespace {

/// The first snapshot is the best. The oldest of three members goes long before the only epoch ends.
void check_best_without_oldest(Expedition& run, bool dies) {
  std::array<gw::Evaluator::Result, 3> best;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::MeanModel model, twin;
    const gw::AnyOptimizer sgd = gw::Sgd{.lr = 0.01f};
    gw::AnyStrategy strategy =
        run.local ? gw::AnyStrategy(test::AnyLocal(world, model.params, gw::Dense{}, sgd, *run.local))
                  : gw::AnyStrategy(test::AnyStep(world, model.params, gw::Dense{}, sgd));
    gw::Evaluator evaluator(twin.params, [&] {
      test::sleep_ms(1 + 5 * member.number);
      return -double{twin.w[0]};
    });
    gw::Evaluator::Result& own = best.at(static_cast<std::size_t>(member.number));
    bool goes = false;
    const auto leaves = [&] {
      test::sleep_ms(2);
      return goes && !dies;
    };
    const auto on_step = [&](const gw::StepReport& report) {
      if (member.number != 0 || report.step != 18) return;
      evaluator.wait();
      own = evaluator.best().value();
      goes = true;
      member.fate.is_cut = dies;
    };
    gw::Trainer trainer(model, strategy, {.batch_size = 1, .leave_when = leaves, .on_step = on_step});
    trainer.add(evaluator);
    trainer.fit(test::Floats(300, 1));
    if (goes) return;
    own = evaluator.best().value();
    evaluator.restore_best(model.params);
    CHECK(-double{model.w[0]} == own.score);
  };
  run.members.found(3, work, {.timeout = 4});
  run.members.finish();
  CHECK((best[0].step > 0 && best[0].step < 18));
  for (const gw::Evaluator::Result& each : best) {
    CHECK(each.step == best[0].step);
    CHECK(each.score == best[0].score);
  }
}

}  // namespace

TEST_CASE("an Evaluator's best outlives the oldest member, who leaves or dies within an epoch") {
  for (const bool dies : {false, true})
    test::for_all_strategies([&](Expedition& run) { check_best_without_oldest(run, dies); });
}

TEST_CASE(
    "a newcomer joins a warm-up whose weights are clamped, and its save before its first step does nothing") {
  const test::Folder root;
  Members members;
  std::atomic<int> steps = 0;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::Bowl model;
    test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{}, {.warm_up_steps = 1'000'000});
    const gw::Checkpoints checkpoints(root / std::to_string(member.number));
    if (member.number == 1) {
      checkpoints.save(local, local.steps());
      CHECK(checkpoints.list().empty());
    }
    for (int own = 0; !local.stopping(); ++own, ++steps) {
      model.backward(0, 0);
      local.step({.stop = members.stops(member.number == 1 && own == 200)});
      for (float& weight : model.w) weight = std::min(weight, 0.0f);
    }
    checkpoints.save(local, local.steps());
    CHECK(checkpoints.list().size() == 1);
  };
  members.found(1, work, {.timeout = 10});
  test::wait_until([&] { return steps > 1; });
  members.start(work, {.timeout = 10});
  members.finish();
}

TEST_CASE("a newcomer's stop ends the run for all, also when an average is always under way") {
  Members members;
  std::atomic<bool> has_begun = false;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::MeanModel model;
    gw::AnyStrategy strategy(
        test::AnyLocal(world, model.params, gw::Dense{}, gw::Sgd{}, {.period = 2, .delay = 2}));
    const auto stops = [&] {
      has_begun = true;
      return members.stops(member.number == 1);
    };
    gw::Trainer(model, strategy, {.epochs = 1'000'000, .batch_size = 1, .stop_when = stops})
        .fit(test::counting(1000));
    CHECK(world.size() == 2);
    world.barrier();
  };
  members.found(1, work, {.timeout = 10});
  test::wait_until([&] { return has_begun.load(); });
  members.start(work, {.timeout = 10});
  members.finish();
}
