#include <atomic>
#include <set>
#include <thread>

#include "support/files.hpp"

using namespace test;

namespace {

/// Adds noise that its seed decides.
struct Noisy {
  std::thread::id caller = std::this_thread::get_id();
  mutable std::atomic<bool> on_another_thread = false;

  static std::size_t size() { return 41; }

  Floats load(gw::Batch batch, std::uint64_t seed) const {
    on_another_thread = std::this_thread::get_id() != caller;
    return normal(batch.size(), seed);
  }
};

/// Each row's state is how far it has read its sequence.
struct Recurrent : Model<> {
  std::array<std::size_t, 2> state{99, 99};
  std::size_t trained = 0, forward_only = 0;

  Recurrent() : Model({1}) {}

  void reset_state(std::size_t row) { state.at(row) = 0; }

  std::size_t read(const gw::SequenceBatch& batch) {
    std::size_t steps = 0;
    for (std::size_t i = 0; i < batch.rows.size(); ++i) {
      if (batch.rows[i].length > 0) CHECK(state.at(i) == batch.rows[i].begin);
      state.at(i) += batch.rows[i].length;
      steps += batch.rows[i].length;
    }
    return steps;
  }

  gw::Score train_batch(const gw::SequenceBatch& batch) {
    trained += read(batch);
    return {.loss = 1, .correct = batch.size()};
  }
  gw::Score evaluate_batch(const gw::SequenceBatch& batch) {
    forward_only += read(batch);
    return {.loss = batch.warm_up ? 1000.0 : 1.0};
  }
};

}  // namespace

TEST_CASE("streams of unequal length, one of them empty, train and evaluate each sample once") {
  on_every_backend([](gw::AnyBackend& world) {
    const std::size_t ranks = size_of(world), length = 5 * (ranks - rank_of(world)) - (ranks > 1 ? 5 : 0);
    const auto all = static_cast<std::int64_t>(ranks > 1 ? 5 * ranks * (ranks - 1) / 2 : 5);
    Trickle stream{Floats(length, 2)};
    Job run(world,
            {.epochs = 2, .batch_size = 2, .evaluation_batch_size = 3, .prefetch = world.rank() % 2 * 3});
    const gw::EpochReport last = run.trainer.fit(stream, stream).at(1);
    const std::int64_t steps = 2 * ((5 * std::max<std::int64_t>(1, world.size() - 1) + 1) / 2);
    CHECK((last.train.samples == all && last.validation.samples == all && last.step == steps));
    CHECK((run.model.seen.size() == 2 * length && last["train/skipped_steps"] == 0));
    CHECK(run.model.w[0] == doctest::Approx(2 - 2 * std::pow(0.9, steps)).epsilon(1e-5));
  });
}

TEST_CASE("a short stream is read again up to the minimum, and an empty one is an error") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job run(world, {.batch_size = 1, .min_steps_per_epoch = 5, .prefetch = 2});
        run.trainer.fit(Trickle{counting(2)});
        CHECK(run.model.seen == Floats{0, 1, 0, 1, 0});
        check_error<gw::InvalidArgument>([&] { run.trainer.fit(Trickle{}); }, {"stream has no batch"});
        Job unbounded(world, {.schedule = gw::Cosine{}});
        check_error<gw::InvalidArgument>([&] { unbounded.trainer.fit(Trickle{counting(2)}); },
                                         {"length of the run"});
      },
      two_ranks);
}

TEST_CASE("a stream that was stopped is wound forward to where it was") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job<> run(world, {.batch_size = 2, .accumulate = 2, .prefetch = 2, .stop_when = [&] {
                            return run.model.seen.size() == 8 && run.trainer.position().step == 1;
                          }});
        CHECK(run.trainer.fit(Trickle{counting(15)}).empty());
        CHECK(run.trainer.fit(Trickle{counting(15)}).size() == 1);
        CHECK(run.model.seen == counting(15));
      },
      two_ranks);
}

TEST_CASE("prefetching loads on another thread, and changes no batch") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        std::array<Floats, 2> seen;
        for (const bool ahead : {false, true}) {
          const Noisy data;
          Job run(world, {.epochs = 2,
                          .batch_size = 2,
                          .batch_schedule = gw::WarmUp{1, 0.5},
                          .prefetch = ahead ? 3 : 0});
          run.trainer.fit(data);
          CHECK(data.on_another_thread == ahead);
          seen.at(ahead) = run.model.seen;
        }
        CHECK(seen[0] == seen[1]);
        CHECK(std::set(seen[0].begin(), seen[0].end()).size() == seen[0].size());
      },
      two_ranks);
}

TEST_CASE("Prefetch keeps the order, stays within its depth, and throws in turn") {
  std::atomic<int> made = 0;
  const auto produce = [&]() -> std::optional<int> {
    if (made == 50) throw Quit();
    return made++;
  };
  gw::Prefetch<int> ahead(3, produce);
  for (int i = 0; i < 50; ++i) {
    CHECK(made <= i + 3);
    CHECK(ahead.next() == i);
  }
  CHECK_THROWS_AS(ahead.next(), Quit);
  const gw::Prefetch<int> abandoned(2, [] { return 1; });
}

TEST_CASE(
    "each row keeps its sequence, is reset when the next begins, and warm-up batches count for nothing") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        gw::SequenceStream stream(
            {7, 30, 0, 12, 3, 9, 8, 25, 4},
            {.stretch = 3, .rank = world.rank(), .ranks = world.size(), .warm_up_batches = 1});
        Job<Recurrent> run(world, {.epochs = 2, .batch_size = 2, .prefetch = 2});
        const gw::EpochReport report = run.trainer.fit(stream).at(1);
        std::array steps{run.model.trained, run.model.forward_only};
        world.all_reduce(steps);
        CHECK(steps == std::array<std::size_t, 2>{2 * (98 - 12), 2 * 12});
        CHECK(
            (report.train.loss == 1 && report.train.accuracy == 1 && run.trainer.evaluate(stream).loss == 1));
      },
      two_ranks);
}

TEST_CASE("a stream's schedule does not move with a resume, and another batch size starts its pass again") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto weights_with = [&](int epochs_per_run) {
          Job run(world, {.epochs = 2,
                          .batch_size = 1,
                          .schedule = gw::Cosine{},
                          .steps_per_epoch = 9,
                          .epochs_per_run = epochs_per_run});
          while (run.trainer.position().epoch < 2) run.trainer.fit(Trickle{counting(3)});
          return run.model.w;
        };
        CHECK(weights_with(1) == weights_with(2));
        Job warming(world, {.schedule = gw::WarmUp{1}, .schedule_unit = gw::Unit::epochs});
        CHECK(warming.trainer.fit(Trickle{counting(3)}).at(0)["train/lr"] == doctest::Approx(0.05));

        const Folder folder(world.rank());
        Job first(world, {.batch_size = 1, .steps = 2}), second(world, {.batch_size = 3});
        first.trainer.fit(Trickle{counting(9)});
        gw::save(folder / "run", first.trainer);
        gw::load(folder / "run", second.trainer);
        second.trainer.fit(Trickle{counting(9)});
        CHECK(second.model.seen == counting(9));
      },
      two_ranks);
}
