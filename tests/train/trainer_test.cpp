#include "support/training.hpp"

using namespace test;

namespace {

static_assert(gw::Model<MeanModel, Floats> && gw::Model<MeanModel, Trickle> && !gw::Model<Model<>, Floats>);

using Sizes = std::vector<std::size_t>;
using Numbers = std::vector<std::int64_t>;

Numbers last_steps(const std::vector<gw::EpochReport>& reports) {
  Numbers steps;
  for (const gw::EpochReport& report : reports) steps.push_back(report.step);
  return steps;
}

/// Its buffer is estimated as the rank's number before each evaluation.
struct Normalized : MeanModel {
  Floats statistic{0};
  float estimate = 0;

  Normalized() { params.add_buffer("statistic", statistic); }
  void before_evaluation() { statistic[0] = estimate; }
};

}  // namespace

TEST_CASE("validation counts each sample once, also with fewer samples than ranks") {
  on_every_backend([](gw::AnyBackend& world) {
    Job run(world, {.batch_size = 2});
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
    const Floats data = counting(4 * 3 * size_of(world) + 2);
    Job many(world, {.epochs = 3, .batch_size = 3, .seed = 5, .schedule = gw::Cosine{}});
    Job one(alone, {.epochs = 3, .batch_size = 3 * world.size(), .seed = 5, .schedule = gw::Cosine{}});
    const auto reports = many.trainer.fit(data, data), expected = one.trainer.fit(data, data);
    CHECK(many.model.w[0] == doctest::Approx(one.model.w[0]).epsilon(1e-5));
    CHECK(many.model.w[0] > 1);
    REQUIRE(reports.size() == 3);
    CHECK(reports[2].train.loss == doctest::Approx(expected[2].train.loss).epsilon(1e-5));
    CHECK(reports[2].validation.loss == doctest::Approx(expected[2].validation.loss).epsilon(1e-5));
    CHECK(many.model.seen.size() == 3 * (12 + (world.rank() == 0 ? 2 : 0)));
    const std::span seen(one.model.seen);
    CHECK(!std::ranges::equal(seen.first(data.size()), seen.subspan(data.size(), data.size())));
  });
}

TEST_CASE("the schedule drives the rate, callbacks see every step, and the rate is put back") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Doubles rates;
        std::vector<std::int64_t> epochs;
        Job run(world, {.epochs = 2,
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
      two_ranks);
}

TEST_CASE("a step with a NaN is counted, and left out of the loss") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job run(world, {.batch_size = 1, .shuffle = false});
        const gw::EpochReport report = run.trainer.fit(Floats{nan(), 5, 2, 2}).at(0);
        CHECK((report["train/skipped_steps"] == 1 && report.train.loss == 2));
      },
      two_ranks);
}

TEST_CASE("bad options, an empty set, and ranks with different data are named") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        check_error<gw::InvalidArgument>([&] { const Job run(world, {.batch_size = 0}); },
                                         {"batch_size is 0"});
        Job run(world, {});
        check_error<gw::InvalidArgument>([&] { run.trainer.fit(Floats{}); }, {"training set is empty"});
        check_error<gw::Mismatch>([&] { run.trainer.fit(counting(10 + rank_of(world))); },
                                  {"size of the data set: rank 0 has 10, rank 1 has 11"});
      },
      two_ranks);
}

TEST_CASE("a rate that a callback sets counts from the next step on") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Doubles rates;
        Job<> run(world,
                  {.epochs = 3,
                   .on_step = [&](const gw::StepReport& step) { rates.push_back(step.lr); },
                   .on_epoch = [&](const gw::EpochReport& /*epoch*/) { run.dp.optimizer().lr *= 0.5f; }});
        run.trainer.fit(counting(4));
        CHECK(distance(rates, Doubles{0.1, 0.05, 0.025}) < 1e-8);
      },
      two_ranks);
}

TEST_CASE("accumulated batches, and overlap, take the steps of one large batch") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job large(world, {.epochs = 2, .batch_size = 6}),
            small(world, {.epochs = 2, .batch_size = 2, .accumulate = 3});
        Job overlapped(world, {.epochs = 2, .batch_size = 6, .overlap = true});
        for (auto* job : {&large, &small, &overlapped})
          CHECK(last_steps(job->trainer.fit(counting(30))) == Numbers{3, 6});
        CHECK(small.model.w[0] == doctest::Approx(large.model.w[0]).epsilon(1e-6));
        CHECK((small.model.seen == large.model.seen && std::ranges::max(small.model.batch_sizes) == 2));
        CHECK(overlapped.model.w == large.model.w);
      },
      two_ranks);
}

TEST_CASE("limits by steps, by steps per epoch and by epochs in a run, and a minimum of steps") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto steps_of = [&](gw::TrainerOptions options) {
          options.batch_size = 1;
          std::int64_t announced = 0;
          options.on_step = [&](const gw::StepReport& report) { announced = report.steps; };
          Numbers steps = last_steps(Job(world, options).trainer.fit(counting(7)));
          CHECK(announced == (steps.empty() ? 0 : steps.back()));
          return steps;
        };
        CHECK(steps_of({}) == Numbers{4});
        CHECK(steps_of({.epochs = 0}).empty());
        CHECK(steps_of({.steps = 10}) == Numbers{4, 8, 10});
        CHECK(steps_of({.epochs = 2, .steps = 10}) == Numbers{4, 8});
        CHECK(steps_of({.epochs = INT64_MAX, .steps = 8}) == Numbers{4, 8});
        CHECK(steps_of({.epochs = 2, .steps_per_epoch = 3}) == Numbers{3, 6});
        CHECK(steps_of({.epochs = 2, .min_steps_per_epoch = 9}) == Numbers{9, 18});
        CHECK(steps_of({.epochs = 3, .batch_schedule = gw::Exponential{2}}) == Numbers{4, 6, 7});

        Job whole(world, {.epochs = 3, .batch_size = 1, .schedule = gw::Cosine{}});
        Job parts(world, {.epochs = 3, .batch_size = 1, .schedule = gw::Cosine{}, .epochs_per_run = 2});
        whole.trainer.fit(counting(7));
        CHECK(last_steps(parts.trainer.fit(counting(7))) == Numbers{4, 8});
        CHECK(last_steps(parts.trainer.fit(counting(7))) == Numbers{12});
        CHECK(parts.model.w == whole.model.w);
        CHECK_MESSAGE((last_steps(whole.trainer.fit(counting(7))) == Numbers{4, 8, 12}),
                      "a finished run starts anew");
      },
      two_ranks);
}

TEST_CASE("schedules drive momentum and decay, in fractions of epochs") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const gw::Sgd sgd{.lr = 0.1f, .momentum = 0.8f, .weight_decay = 0.5f};
        Job run(world,
                {.epochs = 2,
                 .batch_size = 1,
                 .momentum_schedule = gw::Polynomial{},
                 .decay_schedule = gw::MultiStep{{1.5}, 0},
                 .schedule_unit = gw::Unit::epochs},
                sgd);
        run.trainer.fit(Floats(4, 1));
        double w = 0, velocity = 0;
        for (int step = 0; step < 4; ++step) {
          velocity = 0.8 * (1 - step / 4.0) * velocity + (w - 1) + (step < 3 ? 0.5 * w : 0);
          w -= 0.1 * velocity;
        }
        CHECK(run.model.w[0] == doctest::Approx(w).epsilon(1e-6));
        CHECK((run.dp.optimizer().momentum == 0.8f && run.dp.optimizer().weight_decay == 0.5f));
        check_error<gw::InvalidArgument>(
            [&] { const Job bad(world, {.momentum_schedule = gw::Cosine{}}, gw::Adagrad{}); },
            {"no momentum"});
      },
      two_ranks);
}

TEST_CASE("only the first replicas contribute, the rate follows their number, and no sample is lost") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Doubles rates;
        Job run(world, {.batch_size = 1,
                        .replica_schedule = gw::Switch{gw::Constant{0.25}, 0.25},
                        .replicas = 3,
                        .rate_scaling = {gw::RateScaling::linear},
                        .on_step = [&](const gw::StepReport& step) { rates.push_back(step.lr); }});
        CHECK(run.trainer.fit(counting(12)).at(0).train.samples == 12);
        CHECK(distance(rates, Doubles{0.1, 0.1, 0.1, 0.3, 0.3, 0.3}) < 1e-7);
        CHECK(run.model.seen.size() == Sizes{6, 3, 3, 0}[rank_of(world)]);
        CHECK(same_on_all_ranks(world, run.model.w));
      },
      {.sizes = {4}});
}

TEST_CASE("a stop on one rank ends the run on all, and the next fit goes on from there") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job whole(world, {.epochs = 2, .batch_size = 1});
        bool armed = world.rank() == 2;
        Job<> parts(world, {.epochs = 2, .batch_size = 1, .stop_when = [&] {
                              return armed && parts.trainer.position().step == 5;
                            }});
        whole.trainer.fit(counting(12));
        CHECK(last_steps(parts.trainer.fit(counting(12))) == Numbers{4});
        CHECK(parts.trainer.position().step == 6);
        armed = false;
        check_error<gw::InvalidArgument>([&] { parts.trainer.fit(counting(13)); },
                                         {"size of its data has changed"});
        CHECK(parts.trainer.fit(counting(12)).at(0).train.samples == 12);
        CHECK(parts.model.w == whole.model.w);
      },
      three_ranks);
}

TEST_CASE("early stopping ends all ranks in the same epoch, on a metric that rises or falls") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto epochs_with = [&](const gw::Watch& watch) {
          Job run(world, {.epochs = 20});
          gw::EarlyStopping stopping(watch, 2);
          run.trainer.add(stopping);
          return run.trainer.fit(Floats{10}, Floats{3}).size();  // w passes 1, 1.9, 2.71 and 3.44.
        };
        CHECK(epochs_with({}) == 5);
        CHECK(epochs_with({.min_delta = 1}) == 4);
        CHECK(epochs_with({"train/loss"}) == 20);
        CHECK(epochs_with({"train/grad_norm", gw::Goal::higher}) == 3);
        check_error<gw::InvalidArgument>([&] { epochs_with({"los"}); },
                                         {R"(no metric "los")", R"("validation/loss")"});
      },
      two_ranks);
  gw::BestSoFar best({});
  CHECK((!best.offer(gw::detail::not_a_number()) && best.offer(5.0) &&
         !best.offer(gw::detail::not_a_number()) && best.offer(4.0)));
}

TEST_CASE("before an evaluation the model estimates its buffers, and then ranks average them") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job<Normalized> run(world, {.batch_size = 1, .replicas = 2, .evaluation_batch_size = 100});
        run.model.estimate = static_cast<float>(world.rank());
        run.trainer.evaluate(counting(3));
        CHECK(run.model.statistic[0] == 1);
        CHECK(run.trainer.fit(counting(3), counting(200)).at(0).validation.samples == 200);
        CHECK(run.model.statistic[0] == 0.5f);
      },
      three_ranks);
}

TEST_CASE("a loss scale reaches the model and leaves the result alone, and endless overflow is an error") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job plain(world, {.batch_size = 1}),
            scaled(world, {.batch_size = 1, .loss_scale = gw::LossScaleOptions{.growth_interval = 2}});
        plain.trainer.fit(Trickle{counting(6)});
        CHECK(scaled.trainer.fit(Trickle{counting(6)}).at(0)["train/loss_scale"] == 4 * 65536);
        CHECK(scaled.model.w == plain.model.w);
        check_error<gw::InvalidArgument>([&] { scaled.trainer.fit(counting(6)); },
                                         {"must take a BatchContext"});
        check_error([&] { scaled.trainer.fit(Trickle{Floats(50, nan())}); }, {"its floor"});
      },
      two_ranks);
}
