// Means are weighted by what counted, and steps are counted alike everywhere.

#include "promises/jobs.hpp"

using namespace test;

namespace {

/// A sample is a text of so many tokens. Its loss and gradient are 1 if it is short, and otherwise 2.
struct Texts : Model<> {
  bool counts_early = false;
  std::vector<std::size_t> batch_sizes;

  Texts() : Model({1}) {}

  gw::Score train_batch(const Floats& tokens, gw::Batch batch, gw::BatchContext& context) {
    const gw::Score score = evaluate_batch(tokens, batch);
    batch_sizes.push_back(batch.size());
    if (counts_early) context.set_count(score.count.value());
    g[0] = static_cast<float>(score.loss);
    context.ready({0});
    return score;
  }

  static gw::Score evaluate_batch(const Floats& tokens, gw::Batch batch) {
    const auto count = static_cast<std::int64_t>(tokens[batch[0]]);
    return {.loss = count == 0 ? double{nan()} : 1 + static_cast<double>(count > 50),
            .correct = count / 10,
            .count = count};
  }
};

void check_weighted(const Texts& model, const gw::EpochReport& report) {
  CHECK(model.w[0] == doctest::Approx(-210.0 / 110).epsilon(1e-3));
  CHECK(report.train.loss == doctest::Approx(210.0 / 110));
  CHECK(report.validation.loss == doctest::Approx(210.0 / 110));
  CHECK(report.validation.accuracy == doctest::Approx(11.0 / 110));
}

/// The sizes of the batches of all ranks, in the order of the ranks.
std::vector<std::size_t> batches_of(std::size_t samples, int ranks, const gw::TrainerOptions& options) {
  std::vector<std::vector<std::size_t>> by_rank(static_cast<std::size_t>(ranks));
  gw::run_threads(ranks, [&](gw::AnyBackend& world) {
    Job<Texts> job(world, options);
    job.trainer.fit(Floats(samples, 1));
    by_rank[rank_of(world)] = job.model.batch_sizes;
  });
  std::vector<std::size_t> all;
  for (const auto& own : by_rank) all.insert(all.end(), own.begin(), own.end());
  return all;
}

}  // namespace

TEST_CASE(
    "gradients, losses and accuracy are weighted by the count, across ranks, under each strategy that takes "
    "a mean") {
  for (const Kind kind : {Kind::data_parallel, Kind::local, Kind::server}) {
    for (const char* codec : {"none", "fp16", "topk:1"}) {
      const Recipe recipe = Recipe{kind, codec}.with(gw::Sgd{.lr = 1});
      gw::run_threads(recipe.has_server() ? 3 : 2, [&](gw::AnyBackend& world) {
        INFO(recipe.name());
        Texts model;
        gw::AnyStrategy strategy = recipe.make(world, model.params);
        if (served(strategy)) return;
        const Floats texts{10, 100};
        const gw::EpochReport report =
            gw::Trainer(model, strategy, {.batch_size = 1}).fit(texts, texts).at(0);

        check_weighted(model, report);
        CHECK(report.train.samples == 2);
      });
    }
  }
}

TEST_CASE("so they are across accumulated batches and under overlap, and a count of 0 counts for nothing") {
  const Floats texts{0, 0, 0, 10, 0, 100};
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    Job<Texts> job(world, {.batch_size = 1, .shuffle = false, .accumulate = 3}, gw::Sgd{.lr = 1});
    check_weighted(job.model, job.trainer.fit(texts, texts).at(0));
    CHECK(job.trainer.position().step == 2);
    CHECK(job.dp.steps() == 1);
  });
  gw::run_threads(3, [&](gw::AnyBackend& world) {
    Job<Texts> job(world, {.batch_size = 1, .shuffle = false, .overlap = true}, gw::Sgd{.lr = 1});
    job.model.counts_early = true;
    check_weighted(job.model, job.trainer.fit(texts, texts).at(0));
  });
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    Job<Texts> job(world, {.batch_size = 1, .overlap = true});
    check_error<gw::InvalidArgument>([&] { job.trainer.fit(texts); }, {"context.set_count"});
  });
}

TEST_CASE("a SequenceStream counts the lengths of its rows") {
  struct Reader : Model<> {
    Reader() : Model({1}) {}
    void reset_state(std::size_t /*row*/) {}
    double train_batch(const gw::SequenceBatch& batch) { return g[0] = batch.rows[0].length > 50 ? 2 : 1; }
    gw::Score evaluate_batch(const gw::SequenceBatch& batch) { return {.loss = train_batch(batch)}; }
  };
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Job<Reader> job(world, {.batch_size = 1}, gw::Sgd{.lr = 1});
    gw::SequenceStream stream({10, 100}, {.stretch = 128, .rank = world.rank(), .ranks = 2});
    CHECK(job.trainer.fit(stream).at(0).train.loss == doctest::Approx(210.0 / 110));
    CHECK(job.model.w[0] == doctest::Approx(-210.0 / 110));
  });
}

TEST_CASE("the last samples go to as few ranks and batches as hold them, or are dropped") {
  using Sizes = std::vector<std::size_t>;
  CHECK(batches_of(71, 4, {.batch_size = 16}) == Sizes{16, 7, 16, 16, 16});
  CHECK(batches_of(81, 4, {.batch_size = 16}) == Sizes{16, 9, 16, 8, 16, 16});
  CHECK(batches_of(17, 1, {.batch_size = 16, .accumulate = 2}) == Sizes{9, 8});
  CHECK(batches_of(65, 2, {.batch_size = 16}) == Sizes{16, 16, 2, 16, 15});
  CHECK(batches_of(17, 1, {.epochs = 2, .batch_size = 16}) == Sizes{15, 2, 15, 2});
  CHECK(batches_of(65, 2, {.epochs = 2, .batch_size = 16, .drop_last = true}) == Sizes(8, 16));
  check_error<gw::InvalidArgument>([] { batches_of(31, 2, {.batch_size = 16, .drop_last = true}); },
                                   {"drop all of it"});

  const gw::Sampler sampler({.samples = 71, .batch_size = 16, .ranks = 4, .drop_last = true});
  CHECK((sampler.steps() == 1 && sampler.batch(1).empty()));
}

TEST_CASE("steps() counts applied steps, or every call where ranks step alone, through a resume") {
  for (const Recipe& recipe : recipes) {
    const Folder folder;
    const bool counts_calls = recipe.steps_alone() || recipe.asynchronous || recipe.kind == Kind::simulator;
    for (const int resumed : {0, 1}) {
      run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
        if (resumed == 1) gw::load(folder / "run", strategy);
        take_steps(net, strategy, 4);
        strategy.step({.skip = strategy.world().rank() == 0});
        CHECK(strategy.steps() == (1 + resumed) * (counts_calls ? 5 : 4));
        gw::save(folder / "run", strategy);
      });
    }
  }
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Net net;
    gw::GradientSync sync(world, net.params);
    AnyStep dp(world, net.params, gw::Dense{}, gw::Sgd{});
    sync.average();
    dp.queue_step();
    CHECK((sync.steps() == 1 && dp.steps() == 1));
  });
}

TEST_CASE("ranks that are meant to differ can say so, and so can buffers that never change") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Model model({4});
    Floats mask{1};
    model.params.add_buffer("mask", mask, {}, {.frozen = true});
    gw::GradientSync sync(world, model.params, {.check_weights = false});
    model.w[0] = mask[0] = static_cast<float>(world.rank());
    CHECK(!sync.average({.skip = true}).applied);
    model.fill_gradient(1);
    CHECK(sync.average().applied);
    CHECK(mask[0] == static_cast<float>(world.rank()));
  });
}
