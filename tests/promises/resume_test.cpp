// A resumed run is the unbroken run, whatever has ended, scored or saved it on the way.

#include "promises/jobs.hpp"

using namespace test;

namespace {

/// What one worker has at the end of a run.
struct Ending {
  Floats weights, statistic;
  std::map<std::string, std::vector<std::byte>> state;
  gw::NamedValues metrics;  ///< Of the last epoch, without its times.
};

bool is_time(const std::string& name) {
  return name.find("second") != std::string::npos || name.find("latency") != std::string::npos ||
         name.find("slowest") != std::string::npos;
}

enum class Break : std::uint8_t { none, step_limit, stop };

/// Trains for two epochs of seven steps, from a checkpoint in `folder` if there is one. A `kind` of break
/// ends it at the step `at`, where it is scored and saved.
std::vector<Ending> run_until(const Recipe& recipe, const Folder& folder, Break kind = Break::none,
                              int at = 0, bool clamps = false) {
  std::vector<Ending> endings(static_cast<std::size_t>(recipe.workers()));
  const Floats data = counting(7 * endings.size());
  run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
    std::int64_t step = 0;
    gw::TrainerOptions options{.epochs = 2,
                               .batch_size = 1,
                               .schedule = gw::Exponential{0.9},
                               .momentum_schedule = gw::Exponential{0.95},
                               .stop_when = [&] { return kind == Break::stop && step + 1 >= at; }};
    options.on_step = [&](const gw::StepReport& report) {
      step = report.step;
      if (clamps) net.matrix[1] = std::min(net.matrix[1], 0.25f);
      if (clamps) net.narrow[2] = gw::BFloat16(0.5f);
    };
    if (kind == Break::step_limit) options.steps = at;
    gw::Trainer trainer(net, strategy, options);
    net.forgets_in_evaluation = kind == Break::step_limit && at < 7;  // Only where no epoch ends.
    if (fs::exists(folder / "run")) gw::load(folder / "run", trainer);
    const std::vector<gw::EpochReport> reports = trainer.fit(data, data);
    if (kind != Break::none) {
      trainer.evaluate(data);
      return gw::save(folder / "run", trainer);
    }
    Ending& ending = endings[rank_of(strategy.world())];
    ending = {net.weights(), net.statistic, {}, reports.back().values()};
    strategy.visit_state([&](const gw::State& piece) {
      ending.state[std::string(piece.name) + "/" + std::string(piece.tensor)].assign(
          piece.values.bytes().begin(), piece.values.bytes().end());
    });
    std::erase_if(ending.metrics, [&](const auto& metric) {
      // A server hears of a write at a save, if that comes before the next step, and a save's bytes do not
      // count.
      const bool is_traffic = metric.first.ends_with("bytes_sent") || metric.first.ends_with("compression");
      return is_time(metric.first) || (clamps && recipe.kind == Kind::server && is_traffic);
    });
  });
  return endings;
}

void check_same(const std::vector<Ending>& resumed, const std::vector<Ending>& unbroken) {
  for (std::size_t rank = 0; rank < unbroken.size(); ++rank) {
    CHECK(same_bits(resumed[rank].weights, unbroken[rank].weights));
    CHECK(same_bits(resumed[rank].statistic, unbroken[rank].statistic));
    for (const auto& piece : unbroken[rank].state)
      CHECK_MESSAGE((resumed[rank].state.at(piece.first) == piece.second), piece.first);
    CHECK(resumed[rank].metrics.size() == unbroken[rank].metrics.size());
    for (const auto& metric : unbroken[rank].metrics) {
      const auto found = resumed[rank].metrics.find(metric.first);
      CHECK_MESSAGE((found != resumed[rank].metrics.end() && found->second == metric.second), metric.first);
    }
  }
}

/// A user's optimizer with the state of `Sgd`.
struct HeavyBall {
  float lr = 0.1f;
  static constexpr std::array state{"momentum"};

  template <class V>
  GRADWIRE_INLINE void operator()(const gw::Step& step, V& weight, V grad, V& velocity) const {
    velocity = 0.5f * velocity + grad;
    weight -= step.lr * velocity;
  }
};

}  // namespace

TEST_CASE(
    "a run that is ended, scored, saved and resumed at any step has the bits and metrics of the unbroken "
    "one") {
  for (const Recipe& plain : recipes) {
    if (plain.depends_on_timing()) continue;
    Recipe recipe = plain.is_lossy() ? plain.with(gw::NAdam{.lr = 0.03f}) : plain;
    recipe.sync.clip_norm = 10;
    const std::vector<Ending> unbroken = run_until(recipe, Folder());
    CHECK(unbroken[0].metrics.contains("train/auc"));
    for (int at = 1; at < 14; ++at) {
      INFO(recipe.name(), ", at step ", at);
      const Folder folder;
      run_until(recipe, folder, at % 4 == 0 ? Break::stop : Break::step_limit, at);
      check_same(run_until(recipe, folder), unbroken);
    }
  }
}

TEST_CASE(
    "so has one in which the user clamps weights after every step, and one whose epochs are shorter than a "
    "period") {
  for (const Recipe& recipe : recipes) {
    if (recipe.asynchronous) continue;
    Recipe slow = recipe;
    slow.period = 10;
    for (const bool clamps : {true, false}) {
      if (!clamps && !recipe.steps_alone()) continue;
      INFO(recipe.name(), ", clamps ", clamps);
      const Recipe& chosen = clamps ? recipe : slow;
      const Folder folder;
      for (const int at : {2, 7, 9, 11}) run_until(chosen, folder, Break::step_limit, at, clamps);
      check_same(run_until(chosen, folder, Break::none, 0, clamps),
                 run_until(chosen, Folder(), Break::none, 0, clamps));
    }
  }
}

TEST_CASE("a run that ends within a period is scored and saved with all its steps, also after a load") {
  for (const Recipe& recipe : recipes) {
    if (!recipe.steps_alone()) continue;
    const Folder folder;
    std::array<double, 2> losses{};
    for (const bool resumes : {false, true}) {
      run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
        gw::Trainer trainer(net, strategy, {.batch_size = 1, .steps = 2});
        if (resumes) gw::load(folder / "run", trainer);
        trainer.fit(twenty);
        CHECK(net.weights() != Net().weights());
        double& loss = losses.at(rank_of(strategy.world()));
        if (resumes) CHECK(trainer.evaluate(twenty).loss == loss);
        loss = trainer.evaluate(twenty).loss;
        gw::save(folder / "run", trainer);
        CHECK(weights_in(folder / "run") == net.weights());
        trainer.unsettle();
        CHECK(trainer.evaluate(twenty).loss == loss);
      });
    }
    run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
      gw::load(folder / "run", strategy);
      strategy.settle();
      CHECK(net.weights() == weights_in(folder / "run"));
    });
  }
}

namespace {

/// The weights after six steps. `change` gets the optimizer after the second. The run may be resumed after
/// the fourth, by a program that starts from `second`, and calls `after_load`.
template <class O>
Floats changed_run(const O& first, const std::function<void(O&)>& change, const std::optional<O>& second = {},
                   const std::function<void(O&)>& after_load = {}) {
  const Folder folder;
  Floats weights;
  const auto run = [&](const O& optimizer, int from, int to) {
    gw::run_threads(1, [&](gw::AnyBackend& world) {
      Net net;
      gw::DataParallel dp(world, net.params, gw::Dense{}, optimizer);
      if (from > 0) gw::load(folder / "run", dp);
      if (from > 0 && after_load) after_load(dp.optimizer());
      for (int step = from; step < to; ++step) {
        if (step == 2) change(dp.optimizer());
        net.backward(static_cast<float>(step));
        dp.step();
      }
      gw::save(folder / "run", dp);
      weights = net.weights();
    });
  };
  run(first, 0, second ? 4 : 6);
  if (second) run(*second, 4, 6);
  return weights;
}

}  // namespace

TEST_CASE("a setting that a run has changed is kept, and one that it has not is the resuming program's") {
  const gw::AdamW adam{.lr = 0.1f};
  const auto change = [](gw::AdamW& now) { now = {.lr = 0.1f, .betas{0.9f, 0.5f}, .eps = 0.1f}; };
  const auto leave = [](gw::AdamW& /*now*/) {};
  const auto run = changed_run<gw::AdamW>;
  CHECK(same_bits(run(adam, change, adam, {}), run(adam, change, {}, {})));
  CHECK(run(adam, change, {}, {}) != run(adam, leave, {}, {}));
  CHECK(same_bits(run(adam, leave, gw::AdamW{.eps = 0.1f}, {}),
                  run(adam, leave, adam, [](gw::AdamW& now) { now.eps = 0.1f; })));
}

TEST_CASE("a change that a checkpoint cannot keep must be made again") {
  const gw::AnyOptimizer adam = gw::Adam{.lr = 0.1f}, blunt = gw::Adam{.lr = 0.1f, .eps = 0.1f};
  const auto change = [&](gw::AnyOptimizer& now) { now = blunt; };
  const auto run = changed_run<gw::AnyOptimizer>;
  check_error<gw::InvalidArgument>([&] { run(adam, change, adam, {}); }, {"had changed a setting", "Adam"});
  CHECK(same_bits(run(adam, change, adam, change), run(adam, change, {}, {})));
  CHECK(same_bits(run(adam, change, blunt, {}), run(adam, change, {}, {})));
}

TEST_CASE("every setting of a built-in optimizer is one that checkpoints keep") {
  const auto check = []<class O>(O optimizer) {
    const gw::detail::Knobs knobs = gw::detail::knobs_of(optimizer);
    std::size_t bytes = sizeof(float) * (1U + (knobs.momentum ? 1 : 0) + (knobs.weight_decay ? 1 : 0));
    if constexpr (requires { optimizer.settings(); })
      std::apply([&](auto&... setting) { bytes += (sizeof setting + ...); }, optimizer.settings());
    CHECK_MESSAGE(sizeof optimizer - bytes < sizeof(float), gw::detail::optimizer_name<O>());
  };
  std::apply([&](auto... optimizer) { (check(optimizer), ...); },
             std::tuple<gw::Sgd, gw::Adam, gw::NAdam, gw::RmsProp, gw::Adagrad, gw::Lion, gw::Signum,
                        gw::Lamb, gw::Lars, gw::LbSgd>());
}

TEST_CASE("a checkpoint of another optimizer is refused under each strategy, and changes nothing") {
  const gw::Sgd sgd{.lr = 0.1f, .momentum = 0.5f};
  const std::array<std::pair<gw::AnyOptimizer, gw::AnyOptimizer>, 3> pairs{
      {{sgd, gw::Lars{.momentum = 0.5f}}, {gw::Adam{}, gw::AdamW{}}, {HeavyBall{}, sgd}}};
  const std::array<const char*, 3> words{R"("Sgd", and this run has "Lars")",
                                         R"("Adam", and this run has "AdamW")",
                                         R"("HeavyBall", and this run has "Sgd")"};
  for (const Recipe& recipe : recipes) {
    for (std::size_t i = 0; i < pairs.size() && !recipe.is_lossy(); ++i) {
      const Folder folder;
      run_job(recipe.with(pairs.at(i).first), [&](Net& net, gw::AnyStrategy& strategy) {
        take_steps(net, strategy, 2);
        gw::save(folder / "run", strategy);
      });
      run_job(recipe.with(pairs.at(i).second), [&](Net& net, gw::AnyStrategy& strategy) {
        check_error<gw::InvalidArgument>([&] { gw::load(folder / "run", strategy); }, {words.at(i)});
        CHECK(net.weights() == Net().weights());
      });
    }
  }
}

TEST_CASE(
    "a schedule in steps goes on from where it was, and ends at its floor, with steps of another size") {
  struct Change {
    int ranks, batch_size, accumulate;
  };
  for (const Change change : {Change{1, 4, 1}, Change{3, 1, 1}, Change{1, 1, 7}}) {
    const Folder folder;
    std::vector<double> rates;
    const auto fit = [&](int ranks, gw::TrainerOptions options) {
      options.epochs = 4;
      options.schedule = gw::WarmUp{.length = 10, .from = 0.1, .then = gw::Cosine{0.05}};
      gw::run_threads(ranks, [&](gw::AnyBackend& world) {
        gw::TrainerOptions own = options;
        if (world.rank() == 0)
          own.on_step = [&](const gw::StepReport& report) { rates.push_back(report.lr); };
        Job job(world, own, gw::Sgd{.lr = 1});
        if (fs::exists(folder / "run")) gw::load(folder / "run", job.trainer);
        job.trainer.fit(counting(50));
        gw::save(folder / "run", job.trainer);
      });
    };
    fit(1, {.batch_size = 1, .epochs_per_run = 2});
    const gw::TrainerOptions larger{
        .batch_size = change.batch_size, .epochs_per_run = 1, .accumulate = change.accumulate};
    for (int epoch = 0; epoch < 2; ++epoch) fit(change.ranks, larger);
    CHECK(rates.at(100) == doctest::Approx(0.05 + 0.95 * (1 + std::cos(std::numbers::pi * 90 / 190)) / 2));
    CHECK(std::is_sorted(rates.rbegin(), rates.rend() - 10));
    CHECK((rates.back() > 0.05 && rates.back() < 0.055));
  }
}

TEST_CASE("a callback that comes after the checkpoint with its state is refused") {
  const Folder folder;
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    gw::EarlyStopping stopping;
    Job first(world, {}), second(world, {});
    first.trainer.add(stopping);
    gw::save(folder / "run", first.trainer);
    gw::load(folder / "run", second.trainer);
    check_error<gw::InvalidArgument>([&] { second.trainer.add(stopping); }, {"Add callbacks first"});
  });
}

TEST_CASE("an epoch has the same score and metrics whether or not the run ends with it") {
  for (const Recipe& recipe : recipes) {
    if (recipe.depends_on_timing()) continue;

    std::array<gw::NamedValues, 2> first;
    for (const std::size_t epochs : {1U, 2U}) {
      run_job(recipe, [&](Net& net, gw::AnyStrategy& strategy) {
        gw::NamedValues values = gw::Trainer(net, strategy, {.epochs = epochs, .batch_size = 1})
                                     .fit(twenty, twenty)
                                     .at(0)
                                     .values();
        std::erase_if(values, [](const auto& metric) { return is_time(metric.first); });
        if (strategy.world().rank() == 0) first.at(epochs - 1) = values;
      });
    }
    CHECK_MESSAGE((first[0] == first[1]), recipe.name());
  }
}

TEST_CASE("a server with a pull codec resumes exactly on streams of unequal length") {
  const auto end_of = [](std::size_t pause_at) {
    Floats weights;
    gw::run_threads(3, [&](gw::AnyBackend& world) {
      std::size_t pause = pause_at;
      MeanModel model;
      gw::AnyStrategy strategy = Recipe{Kind::server, "fp16"}.make(world, model.params);
      if (served(strategy)) return;
      Trickle stream{counting(world.rank() == 0 ? 9 : 2, 0.3f)};
      gw::Trainer trainer(model, strategy, {.epochs = 2, .batch_size = 1, .stop_when = [&] {
                                              return model.seen.size() == pause;
                                            }});
      while (trainer.position().epoch < 2) {
        trainer.fit(stream);
        pause = 99;
      }
      if (world.rank() == 0) weights = model.w;
    });
    return weights;
  };
  CHECK(same_bits(end_of(5), end_of(99)));
}

TEST_CASE("an asynchronous server with default settings resumes on any number of workers") {
  const Folder folder;
  for (const int ranks : {3, 2, 4}) {
    gw::run_threads(ranks, [&](gw::AnyBackend& world) {
      Net net;
      gw::AnyStrategy strategy = Recipe{Kind::server, "none", true}.make(world, net.params);
      if (served(strategy)) return;
      if (ranks != 3) gw::load(folder / "run", strategy);
      CHECK(strategy.optimizer().lr == 0.125f);
      take_steps(net, strategy, 2);
      gw::save(folder / "run", strategy);
    });
  }
}

TEST_CASE("a Trainer's state has one length throughout, for a file format of the user's") {
  run_job({Kind::local}, [](Net& net, gw::AnyStrategy& strategy) {
    gw::Trainer trainer(net, strategy, {.batch_size = 1, .steps = 4});
    const std::size_t fresh = all_state(trainer).size();
    trainer.fit(twenty, twenty);
    CHECK(all_state(trainer).size() == fresh);
  });
}
