#include <thread>

#include "support/training.hpp"

using namespace test;
using doctest::Approx;

namespace {

/// Reports a metric of its own, and is slow on request.
struct Reporting : Model<> {
  bool slow = false;
  const char* name = "value";

  Reporting() : Model({1000}) {}

  double train_batch(const Floats& data, gw::Batch batch, gw::BatchContext& context) {
    if (slow) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    fill_gradient(data[batch[0]]);
    return evaluate_batch(data, batch, context).loss;
  }

  gw::Score evaluate_batch(const Floats& data, gw::Batch batch, gw::BatchContext& context) const {
    for (const std::size_t i : batch) context.metrics.add(name, data[i]);
    return {};
  }
};

}  // namespace

TEST_CASE("a Tally gives what one rank would with all samples, ROC AUC with its ties too") {
  on_every_backend([](gw::AnyBackend& world) {
    const Floats noise = normal(300, 1);
    const auto positive = [](std::size_t i) { return i % 7 < 2; };
    const auto score = [&](std::size_t i) { return std::round(2 * double{noise[i]}) + positive(i); };
    gw::Tally tally;
    double wins = 0, pairs = 0;
    for (std::size_t i = 0; i < 300; ++i) {
      for (std::size_t j = 0; j < 300; ++j) {
        if (!positive(i) || positive(j)) continue;
        wins += (score(i) > score(j)) + 0.5 * (score(i) == score(j));
        ++pairs;
      }
      if (i * i % size_of(world) != rank_of(world)) continue;  // Unevenly, and some ranks get none.
      tally.add_auc("auc", score(i), positive(i));
      tally.add_auc("all tied", 1, positive(i));
      tally.add_auc("one class", score(i), true);
      tally.add("loss", static_cast<double>(i));
      tally.count("samples");
    }
    if (world.rank() == world.size() - 1) tally.add("rare", 3, 5);
    const gw::Metrics metrics = tally.over_all_ranks(world);
    CHECK(metrics["auc"] == Approx(wins / pairs).epsilon(1e-14));
    CHECK((metrics["all tied"] == 0.5 && gw::detail::is_nan(metrics["one class"])));
    CHECK((metrics.samples == 300 && metrics.loss == 149.5 && metrics["rare"] == 3));
    tally.count("mixed");
    check_error<gw::InvalidArgument>([&] { tally.add("mixed", 1); }, {R"("mixed")"});
  });
}

TEST_CASE("in_top breaks ties toward the lower class, and a NaN is never right") {
  const Floats scores{1, 5, 3, 3, 0};
  CHECK((gw::in_top(1, scores, 1) && gw::in_top(2, scores, 2) && !gw::in_top(2, scores, 3) &&
         gw::in_top(5, scores, 4)));
  CHECK((!gw::in_top(1, Floats{nan(), 1}, 1) && !gw::in_top(5, Floats{nan(), 1}, 0)));
  check_error<gw::InvalidArgument>([&] { gw::in_top(1, scores, 5); }, {"label 5 for 5 classes"});
}

TEST_CASE("Pace leaves out the first steps, pools latencies, and takes the slowest rank's time") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        gw::Pace pace(2), brief(2);
        for (int i = 0; i < 2; ++i) pace.add(1000, 99);
        for (int i = 1; i <= 50; ++i) pace.add(10, 1e-3 * (i + 50 * world.rank()));
        const gw::NamedValues values = pace.over_all_ranks(world);
        for (const int percent : {50, 90, 95, 99})
          CHECK(values.at(gw::detail::text("latency_ms_p", percent)) == Approx(percent));
        CHECK((values.at("latency_ms_mean") == Approx(50.5) && values.at("latency_ms_max") == Approx(100)));
        CHECK(values.at("samples_per_second") == Approx(1000 / 3.775));
        CHECK(brief.over_all_ranks(world).empty());
        brief.add(5, 2);
        CHECK(brief.over_all_ranks(world).at("samples_per_second") == 5);
      },
      two_ranks);
}

TEST_CASE("an epoch reports bytes, compression, norms, the model's own metrics and the slowest rank") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job<Reporting> run(world, {.batch_size = 1, .shuffle = false}, gw::Sgd{}, "topk:0.1");
        run.model.slow = world.rank() == 1;
        const auto before = static_cast<double>(run.dp.bytes_sent());
        const gw::EpochReport report = run.trainer.fit(Floats{2, 2, nan(), 7}, Floats{1, 2, 6}).at(0);
        const double bytes = static_cast<double>(run.dp.bytes_sent()) - before;
        CHECK((report["train/value"] == 2 && report["validation/value"] == 3 && report["train/steps"] == 2));
        CHECK((report["train/bytes_sent"] == bytes && report["train/compression"] == Approx(8000 / bytes)));
        CHECK((report["train/grad_norm"] == Approx(20) && report["train/residual_norm"] == Approx(60)));
        CHECK((report["train/slowest_rank"] == 1 && report["train/slowest_rank_seconds"] >= 0.1));
        CHECK((report["train/computing_seconds"] >= 0.05 &&
               report["train/seconds"] > report["train/computing_seconds"]));
        CHECK((report["validation/samples_per_second"] > 0 && !report.train.values.contains("accuracy")));
      },
      two_ranks);
}

TEST_CASE("an epoch with no applied step, or one that is cut short, does not upset early stopping") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job<Reporting> diverged(world, {.epochs = 5}), cut(world, {.batch_size = 1, .steps = 3});
        gw::EarlyStopping on_value({"train/value"}, 2), on_loss({}, 1);
        diverged.trainer.add(on_value);
        const auto reports = diverged.trainer.fit(Floats{nan()});
        CHECK((reports.size() == 2 && gw::detail::is_nan(reports[1]["train/loss"])));
        cut.trainer.add(on_loss);
        CHECK((!cut.trainer.fit(counting(4), counting(4)).at(1).whole && !on_loss.out_of_patience()));
        cut.model.name = "accuracy";
        check_error<gw::InvalidArgument>([&] { cut.trainer.evaluate(counting(4)); },
                                         {R"(metric "accuracy", and so does)"});
      },
      two_ranks);
}
