// Each strategy under a Trainer, with checkpoints.

#include "support/strategies.hpp"

#include "support/files.hpp"

using test::Floats;
using test::of_size;
using test::served;

namespace {

/// All but the last two need the last rank as their server.
gw::AnyStrategy strategy_named(std::string_view name, gw::AnyBackend& world, gw::Parameters<>& params) {
  const gw::AnyOptimizer sgd = gw::Sgd{.lr = 0.02f, .momentum = 0.5f};
  const gw::AnyCodec lossy = gw::Quantize<4>{};
  const gw::SyncOptions sync{.clip_norm = 30, .feedback = true};
  if (name == "rounds") return test::AnyServer(world, params, gw::Dense{}, sgd, {}, sync);
  if (name == "lossy rounds") return test::AnyServer(world, params, lossy, sgd, {.pull_codec = lossy}, sync);
  if (name == "backups") return test::AnyServer(world, params, gw::Dense{}, sgd, {.backup_workers = 1}, sync);
  if (name == "asynchronous")
    return test::AnyServer(world, params, lossy, sgd,
                           {.asynchronous = true, .staleness = gw::Staleness::gap_aware}, sync);
  if (name == "lossy elastic")
    return test::AnyElastic(world, params, lossy, sgd, {.period = 3, .rho = 9, .pull_codec = lossy}, sync);
  if (name.ends_with("elastic"))
    return test::AnyElastic(world, params, lossy, sgd, {.asynchronous = name != "elastic", .period = 3},
                            sync);
  if (name == "local")
    return test::AnyLocal(world, params, lossy, sgd, gw::Sgd{.lr = 1, .momentum = 0.5f},
                          {.period = 3, .warm_up_steps = 2}, sync);
  return test::AnyStep(world, params, gw::Dense{}, sgd, sync);
}

/// Its weights approach the mean of the data at different speeds.
struct Spectrum : test::Model<> {
  Floats seen;

  Spectrum() : Model({9}) {}

  double train_batch(const Floats& values) {
    seen.insert(seen.end(), values.begin(), values.end());
    const float mean = std::reduce(values.begin(), values.end()) / static_cast<float>(values.size());
    // Under -Ofast, a division of floats is exact or not, depending on where the vectors lie.
    for (std::size_t i = 0; i < w.size(); ++i)
      g[i] = static_cast<float>(double{w[i] - mean} / static_cast<double>(i + 1));
    return evaluate_batch(values).loss;
  }
  [[nodiscard]] gw::Score evaluate_batch(const Floats& /*values*/) const { return {.loss = w[0]}; }

  double train_batch(const Floats& data, gw::Batch batch) {
    return train_batch(test::MeanModel::pick(data, batch));
  }
  [[nodiscard]] gw::Score evaluate_batch(const Floats& data, gw::Batch /*batch*/) const {
    return evaluate_batch(data);
  }
};

/// How often the ranks together have seen each of the values from 0 on.
std::vector<int> times_seen(gw::AnyBackend& world, const Spectrum& model, std::size_t values) {
  std::vector<int> times(values);
  for (const float value : model.seen) ++times.at(static_cast<std::size_t>(value));
  world.all_reduce(times);
  return times;
}

/// Checks that it sees each step once and in order, and talks at some.
struct Witness : gw::Callback {
  std::int64_t step = 0, samples = 0;

  [[nodiscard]] bool talks_at(std::int64_t at) const override { return at % 4 == 0; }
  void on_step(gw::Run& run, const gw::StepReport& report) override {
    CHECK(report.step == ++step);
    CHECK(run.position().step == step);
    samples += report.samples;
    if (talks_at(step)) CHECK(test::same_on_all_ranks(run.world(), std::vector{step}));
  }
};

const Floats fifty = test::counting(50);
const gw::TrainerOptions two_epochs{.epochs = 2, .batch_size = 2, .schedule = gw::Cosine{0.1}};

}  // namespace

TEST_CASE("under a Trainer, rounds are DataParallel, with its schedule and clipping") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        Spectrum model, reference;
        gw::AnyStrategy ps = strategy_named("rounds", world, model.params);
        if (served(ps)) return;
        gw::AnyStrategy dp = strategy_named("dense", ps.world(), reference.params);
        const auto expected = gw::Trainer(reference, dp, two_epochs).fit(fifty, fifty).back();
        const auto report = gw::Trainer(model, ps, two_epochs).fit(fifty, fifty).back();
        CHECK(model.seen == reference.seen);
        for (const char* name :
             {"validation/loss", "train/loss", "train/lr", "train/grad_norm", "train/samples", "train/steps"})
          CHECK_MESSAGE(report[name] == doctest::Approx(expected[name]), name);
        CHECK(report["train/delay/0"] == 8 * 3 + 1);
        CHECK(report["train/dropped_gradients"] == 0);
      },
      {.sizes = {4}});
}

TEST_CASE("each strategy sees every sample once an epoch, reports every step, and ends with common weights") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string name : {"asynchronous", "elastic", "asynchronous elastic", "local"}) {
          INFO(name);
          Spectrum model;
          gw::AnyStrategy strategy = strategy_named(name, world, model.params);
          if (served(strategy)) continue;
          gw::Trainer trainer(model, strategy, two_epochs);
          Witness witness;
          trainer.add(witness);
          const gw::EpochReport report = trainer.fit(fifty, fifty).back();
          gw::AnyBackend& workers = strategy.world();
          CHECK(times_seen(workers, model, 50) == std::vector(50, 2));
          CHECK(witness.step == 2 * ((24 + workers.size()) / workers.size()));
          CHECK(witness.samples == std::ssize(model.seen));
          CHECK(report.train.samples == 50);
          CHECK(report.validation.loss == doctest::Approx(model.w[0]));
          CHECK(model.w[0] > 1);
          CHECK(test::same_on_all_ranks(workers, model.w));
          CHECK(report["train/distance_to_centre/1"] > 0);
          CHECK(report["train/distance_to_mean/1"] > 0);
          std::vector<double> values;
          for (const auto& value : report.values()) values.push_back(value.second);
          CHECK(test::same_on_all_ranks(workers, values));
        }
      },
      of_size(4));
}

TEST_CASE("fast workers take over a slow one's batches, or go on without them") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string name : {"asynchronous", "asynchronous elastic", "backups"}) {
          INFO(name);
          Spectrum model;
          gw::AnyStrategy strategy = strategy_named(name, world, model.params);
          if (served(strategy)) continue;
          // Rank 0 stays in its first step until rank 1 has come to the last.
          const auto hold_up = [&](const gw::StepReport& report) {
            if (report.step == (world.rank() == 0 ? 1 : 9)) test::signal(strategy.world(), 1, 0);
          };
          gw::Trainer trainer(model, strategy, {.batch_size = 2, .on_step = hold_up});
          const gw::EpochReport report = trainer.fit(test::counting(60)).back();
          const std::vector<int> times = times_seen(strategy.world(), model, 60);
          if (world.rank() == 0) CHECK(model.seen.size() <= 16);
          CHECK((times == std::vector(60, 1)) == (name != "backups"));
          if (name == "backups") CHECK(report["train/dropped_gradients"] >= 1);
          CHECK(report["train/skipped_steps"] == 0);
        }
      },
      of_size(4));
}

TEST_CASE("streams of different lengths are read to their ends under each strategy") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string name :
             {"rounds", "backups", "asynchronous", "elastic", "asynchronous elastic", "local"}) {
          INFO(name);
          Spectrum model;
          gw::AnyStrategy strategy = strategy_named(name, world, model.params);
          if (served(strategy)) continue;
          const std::array<std::size_t, 4> lengths{3, 29, 0, 8};
          test::Trickle stream{test::counting(lengths.at(test::rank_of(world)))};
          gw::Trainer trainer(model, strategy, {.epochs = 2, .batch_size = 2});
          Witness witness;
          trainer.add(witness);
          CHECK(trainer.fit(stream).size() == 2);
          CHECK(model.seen.size() == 2 * stream.values.size());
          if (!name.starts_with("asynchronous") && name != "backups") CHECK(witness.step == 2 * 15);
          CHECK(witness.samples == std::ssize(model.seen));
          CHECK(test::same_on_all_ranks(strategy.world(), model.w));
          test::check_error<gw::InvalidArgument>([&] { trainer.fit(test::Trickle()); },
                                                 {"has no batch on any rank"});
        }
      },
      of_size(4));
}

TEST_CASE("steps short of a period reach the weights of their epoch, and a late stop ends only its own fit") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string name : {"elastic", "asynchronous elastic", "local"}) {
          INFO(name);
          Spectrum model;
          gw::AnyStrategy strategy = strategy_named(name, world, model.params);
          if (served(strategy)) continue;
          const auto brief =
              gw::Trainer(model, strategy, {.epochs = 4, .batch_size = 2, .steps_per_epoch = 1})
                  .fit(fifty, fifty);
          for (std::size_t epoch = 1; epoch < 4; ++epoch)
            CHECK(brief.at(epoch).validation.loss > brief.at(epoch - 1).validation.loss);

          bool stop = false;
          gw::Trainer trainer(
              model, strategy,
              {.epochs = 3,
               .batch_size = 2,
               .steps_per_epoch = 4,
               .stop_when = [&] { return stop; },
               .on_step = [&](const gw::StepReport& report) { stop = stop || report.step == 3; }});
          trainer.fit(fifty);
          stop = false;
          trainer.fit(fifty);
          CHECK(trainer.position().epoch == 3);
        }
      },
      of_size(4));
}

TEST_CASE("a stop is not lost when an epoch has many passes, each far shorter than a period") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const bool asynchronous : {false, true}) {
          INFO(asynchronous);
          Spectrum model;
          gw::AnyStrategy strategy = test::AnyElastic(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.02f},
                                                      {.asynchronous = asynchronous, .period = 1000});
          if (served(strategy)) continue;
          // Two workers take five steps for a pass, and the first of them asks in step 13.
          const auto stop_when = [&] { return world.rank() == 0 && model.seen.size() >= 65; };
          gw::Trainer trainer(model, strategy,
                              {.batch_size = 5, .min_steps_per_epoch = 100, .stop_when = stop_when});
          CHECK(trainer.fit(fifty).empty());
          CHECK(trainer.position().step >= 13);
          CHECK(trainer.position().step <= 15);
        }
      },
      of_size(3));
}

TEST_CASE("an elastic worker whose stream is shorter than a period still moves the centre") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string name : {"elastic", "asynchronous elastic"}) {
          Spectrum model;
          gw::AnyStrategy strategy = strategy_named(name, world, model.params);
          if (served(strategy)) continue;
          test::Trickle stream{world.rank() == 0 ? Floats(2, 9) : Floats(6)};
          const auto epochs = gw::Trainer(model, strategy, {.epochs = 2, .batch_size = 1}).fit(stream, fifty);
          CHECK_MESSAGE(epochs.at(0).validation.loss > 0, name);
        }
      },
      of_size(3));
}

TEST_CASE("a run that one worker stops is saved, and goes on with every sample once") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string name : {"asynchronous", "asynchronous elastic", "elastic", "local"}) {
          INFO(name);
          const test::Folder folder(world.rank());
          Spectrum model;
          for (const bool resumes : {false, true}) {
            gw::AnyStrategy strategy = strategy_named(name, world, model.params);
            if (served(strategy)) continue;
            const auto stop_when = [&] { return !resumes && model.seen.size() >= 6; };
            gw::Trainer trainer(model, strategy, {.batch_size = 1, .stop_when = stop_when});
            gw::Checkpoints checkpoints(folder.path());
            trainer.add(checkpoints);
            CHECK(checkpoints.resume(trainer).has_value() == resumes);
            CHECK(trainer.fit(fifty).size() == (resumes ? 1 : 0));
            CHECK(test::same_on_all_ranks(strategy.world(), std::vector{trainer.position().step}));
            if (resumes) CHECK(times_seen(strategy.world(), model, 50) == std::vector(50, 1));
          }
        }
      },
      of_size(4));
}

TEST_CASE("a synchronous run that is resumed in the middle of a period equals the unbroken one") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string name : {"rounds", "lossy rounds", "elastic", "lossy elastic", "local"}) {
          INFO(name);
          const test::Folder folder(world.rank());
          std::array<Spectrum, 2> models;
          for (const bool resumes : {false, true}) {
            Spectrum& model = models[resumes ? 1 : 0];
            gw::AnyStrategy strategy = strategy_named(name, world, model.params);
            if (served(strategy)) continue;
            gw::Trainer trainer(model, strategy, two_epochs);
            gw::Checkpoints checkpoints(folder.path(), {.every_steps = resumes ? 0 : 4, .keep = 0});
            trainer.add(checkpoints);
            if (resumes) gw::load(folder / "step-000000004", trainer);
            trainer.fit(fifty, fifty);
            if (resumes) CHECK(models[1].seen.size() < models[0].seen.size());
          }
          CHECK(test::same_bits(models[0].w, models[1].w));
        }
      },
      of_size(4));
}

TEST_CASE(
    "a checkpoint holds the common weights for any strategy, and the servers' state for any number of them") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        const test::Folder folder(world.rank());
        std::array<test::Bowl, 2> models{test::Bowl(1), test::Bowl(2)};
        for (const int servers : {2, 1}) {
          test::Bowl& model = models.at(static_cast<std::size_t>(2 - servers));
          test::AnyServer ps(world, model.params, gw::Dense{}, gw::Adam{.lr = 0.1f}, {.servers = servers});
          if (served(ps)) continue;
          if (servers == 1) gw::load(folder / "ps", ps);
          for (std::size_t step = servers == 2 ? 0 : 2; step < 4; ++step) {
            model.backward(0, step);
            ps.step();
            if (servers == 2 && step == 1) gw::save(folder / "ps", ps);
          }
        }
        if (world.rank() == 0) CHECK(test::distance(models[0].w, models[1].w) < 1e-5);

        test::Bowl model, other;
        test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.1f}, gw::Sgd{.lr = 1});
        model.backward(test::rank_of(world), 0);
        local.step();
        const Floats own = model.w;
        gw::save(folder / "local", local);
        test::check_error<gw::InvalidArgument>([&] { gw::load(folder / "ps", local); },
                                               {"optimizer", "load_weights"});
        CHECK(model.w == own);
        if (world.rank() != 0) return;
        gw::load_weights(folder / "local", other.params);
        CHECK(other.w == test::Bowl().w);
      },
      of_size(3));
}

TEST_CASE("a Trainer refuses to overlap or prefetch with servers") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        Spectrum model;
        gw::AnyStrategy ps = strategy_named("asynchronous", world, model.params);
        if (served(ps)) return;
        test::check_error<gw::InvalidArgument>([&] { gw::Trainer(model, ps, {.prefetch = 1}); },
                                               {"cannot prefetch"});
        test::check_error<gw::InvalidArgument>([&] { gw::Trainer(model, ps, {.overlap = true}).fit(fifty); },
                                               {"cannot overlap"});
      },
      of_size(2));
}
