#include <numeric>

#include "support/model.hpp"

using namespace test;

namespace {

/// Predicts one number, with the loss (w - x)^2 / 2. An even x counts as right.
struct MeanModel : Model<> {
  std::size_t trained = 0;

  MeanModel() : Model({1}) {}

  double train_batch(const Floats& data, gw::Batch batch) {
    trained += batch.size();
    g[0] = 0;
    for (const std::size_t i : batch) g[0] += (w[0] - data[i]) / static_cast<float>(batch.size());
    return evaluate_batch(data, batch).loss;
  }

  [[nodiscard]] gw::Score evaluate_batch(const Floats& data, gw::Batch batch) const {
    CHECK(!batch.empty());
    double loss = 0;
    for (const std::size_t i : batch) loss += std::pow(double{w[0] - data[i]}, 2) / 2;
    const auto even =
        std::ranges::count_if(batch, [&](std::size_t i) { return std::fmod(data[i], 2.0f) == 0; });
    return {.loss = loss / static_cast<double>(batch.size()), .correct = even};
  }
};

static_assert(gw::Model<MeanModel, Floats> && !gw::Model<Model<>, Floats>);

Floats counting(std::size_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 0.0f);
  return values;
}

struct Run {
  MeanModel model;
  gw::DataParallel<gw::AnyBackend, gw::Dense, gw::Sgd> dp;
  gw::Trainer<MeanModel, decltype(dp)> trainer;

  Run(gw::AnyBackend& world, gw::TrainerOptions options)
      : dp(world, model.params, {}, {.lr = 0.1f}), trainer(model, dp, std::move(options)) {}
};

}  // namespace

TEST_CASE("validation counts each sample once, also with fewer samples than ranks") {
  on_every_backend([](gw::AnyBackend& world) {
    Run run(world, {.batch_size = 2});
    const gw::Metrics ten = run.trainer.evaluate(counting(10));
    CHECK((ten.samples == 10 && ten.accuracy == 0.5));
    CHECK(ten.loss == doctest::Approx(285.0 / 20).epsilon(1e-12));
    const gw::Metrics two = run.trainer.evaluate(Floats{1, 3});
    CHECK((two.samples == 2 && two.accuracy == 0 && two.loss == 2.5));
    CHECK(run.trainer.evaluate(Floats{}).samples == 0);
  });
}

TEST_CASE("N ranks fit as one rank with the N-fold batch does, also when some run out of samples first") {
  on_every_backend([](gw::AnyBackend& world) {
    gw::AnyBackend alone = world.split(world.rank());
    const Floats data = counting(4 * 3 * size_of(world) + 1);
    Run many(world, {.epochs = 3, .batch_size = 3, .seed = 5, .schedule = gw::Cosine{}});
    Run one(alone, {.epochs = 3, .batch_size = 3 * world.size(), .seed = 5, .schedule = gw::Cosine{}});
    const auto reports = many.trainer.fit(data, data), expected = one.trainer.fit(data, data);
    CHECK(many.model.w[0] == doctest::Approx(one.model.w[0]).epsilon(1e-5));
    CHECK(many.model.w[0] > 1);
    REQUIRE(reports.size() == 3);
    CHECK(reports[2].train_loss == doctest::Approx(expected[2].train_loss).epsilon(1e-5));
    CHECK(reports[2].validation.loss == doctest::Approx(expected[2].validation.loss).epsilon(1e-5));
    CHECK(many.model.trained == 3 * (12 + (world.rank() == 0 ? 1 : 0)));
  });
}

TEST_CASE("the schedule drives the rate, callbacks see every step, and the rate is put back") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Doubles rates;
        std::vector<std::int64_t> epochs;
        Run run(world, {.epochs = 2,
                        .batch_size = 1,
                        .schedule = gw::Cosine{},
                        .on_step = [&](const gw::StepReport& step) { rates.push_back(step.lr); },
                        .on_epoch = [&](const gw::EpochReport& epoch) { epochs.push_back(epoch.epoch); }});
        run.trainer.fit(counting(4));
        CHECK(distance(rates, Doubles{0.1, 0.05 + 0.05 * std::sqrt(0.5), 0.05,
                                      0.05 - 0.05 * std::sqrt(0.5)}) < 1e-8);
        CHECK(epochs == std::vector<std::int64_t>{1, 2});
        CHECK(run.dp.optimizer().lr == 0.1f);
      },
      {.sizes = {2}});
}

TEST_CASE("a step with a NaN is counted, and left out of the loss") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Run run(world, {.batch_size = 1, .shuffle = false});
        const gw::EpochReport report = run.trainer.fit(Floats{nan(), 5, 2, 2}).at(0);
        CHECK((report.skipped_steps == 1 && report.train_loss == 2));
      },
      {.sizes = {2}});
}

TEST_CASE("bad options, an empty set, and ranks with different data are named") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        check_error<gw::InvalidArgument>([&] { const Run run(world, {.batch_size = 0}); }, {"batch_size 0"});
        Run run(world, {});
        check_error<gw::InvalidArgument>([&] { run.trainer.fit(Floats{}); }, {"training set is empty"});
        check_error<gw::Mismatch>([&] { run.trainer.fit(counting(10 + rank_of(world))); },
                                  {"size of the data set: rank 0 has 10, rank 1 has 11"});
      },
      {.sizes = {2}});
}

TEST_CASE("a rate that a callback sets counts from the next step on") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Doubles rates;
        Run run(world,
                {.epochs = 3,
                 .on_step = [&](const gw::StepReport& step) { rates.push_back(step.lr); },
                 .on_epoch = [&](const gw::EpochReport& /*epoch*/) { run.dp.optimizer().lr *= 0.5f; }});
        run.trainer.fit(counting(4));
        CHECK(distance(rates, Doubles{0.1, 0.05, 0.025}) < 1e-8);
      },
      {.sizes = {2}});
}
