// LocalSgd with a delay and with fragments, and the pieces of SparseLoCo.

#include "support/files.hpp"
#include "support/strategies.hpp"

using test::AnyLocal;
using test::Doubles;
using test::Floats;
using test::of_size;

namespace {

constexpr gw::Sgd inner{.lr = 0.125f}, nesterov{.lr = 0.75f, .momentum = 0.5f, .nesterov = true},
    plain_average{.lr = 1};

/// Streaming DiLoCo on one tensor of a `Bowl`, for all ranks, in double.
struct PlainFragment {
  gw::detail::Range range;
  std::size_t turn;  ///< The step of each period after which it leaves.
  Doubles anchor, velocity = Doubles(anchor.size());
  std::vector<Doubles> own{3, anchor}, way{3, Doubles(anchor.size())};

  void step(std::size_t number, std::size_t period, std::size_t delay) {
    for (std::size_t rank = 0; rank < own.size(); ++rank) {
      const Floats noise = test::gradient_of(rank, number, test::Bowl::count);
      for (std::size_t i = 0; i < anchor.size(); ++i)
        own[rank][i] -= (own[rank][i] + double{noise[range.begin + i]}) / 8;
    }
    const auto is_due = [&](std::size_t steps_ago) {
      return number > steps_ago && (number - steps_ago) % period == turn % period;
    };
    if (delay > 0 && is_due(delay)) land();
    if (is_due(0)) launch();
    if (delay == 0 && is_due(0)) land();
  }

  /// Rank r has r + 1 samples in each step.
  void launch() {
    for (std::size_t i = 0; i < anchor.size(); ++i) {
      const double delta = anchor[i] - (own[0][i] + 2 * own[1][i] + 3 * own[2][i]) / 6;
      velocity[i] = velocity[i] / 2 + delta;
      anchor[i] -= 0.75 * (delta + velocity[i] / 2);
      for (std::size_t rank = 0; rank < own.size(); ++rank) way[rank][i] = anchor[i] - own[rank][i];
    }
  }

  void land() {
    for (std::size_t rank = 0; rank < own.size(); ++rank)
      std::ranges::transform(own[rank], way[rank], own[rank].begin(), std::plus());
  }
};

/// Takes the 4 largest of each 64 out of a residual, and 3 of its last 40.
void send_largest(Doubles& residual, Doubles& sums, Doubles& senders) {
  for (std::size_t first = 0; first < residual.size(); first += 64) {
    const auto run = gw::detail::Range{first, residual.size()}.chunk(0, 64).of(std::span(residual));
    for (std::size_t sent = 0; sent < (run.size() == 64 ? 4 : 3); ++sent) {
      double& largest = *std::ranges::max_element(run, {}, [](double x) { return std::abs(x); });
      const auto at = static_cast<std::size_t>(&largest - residual.data());
      sums[at] += std::exchange(largest, 0);
      ++senders[at];
    }
  }
}

template <class T>
std::vector<T> part(const std::vector<T>& all, gw::detail::Range range) {
  return {&all[range.begin], &all[range.begin] + range.size()};
}

}  // namespace

TEST_CASE("a delayed average keeps the steps taken meanwhile, and fragments take turns, the largest first") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const auto& [fragments, delay] :
             {std::pair<std::size_t, std::size_t>{1, 2}, {1, 7}, {3, 0}, {3, 1}, {3, 2}}) {
          INFO(fragments, " fragments, delay ", delay);
          test::Bowl model;
          AnyLocal local(world, model.params, gw::Dense{}, inner, nesterov,
                         {.period = 7, .delay = delay, .fragments = fragments});
          std::vector<PlainFragment> plain;
          for (const auto& [tensor, turn] : {std::pair<std::size_t, std::size_t>{0, 2}, {3, 4}, {1, 7}}) {
            const Floats start = part(model.w, model.ranges[tensor]);
            plain.push_back({model.ranges[tensor], fragments == 1 ? 7 : turn, {start.begin(), start.end()}});
          }
          for (std::size_t step = 1; step <= 23; ++step) {
            model.backward(test::rank_of(world), step);
            local.step({.samples = world.rank() + 1});
            for (PlainFragment& each : plain) {
              each.step(step, 7, delay);
              CHECK(test::distance(part(model.w, each.range), each.own[test::rank_of(world)]) < 1e-5);
            }
          }
          local.settle();
          for (const PlainFragment& each : plain)
            CHECK(test::distance(part(model.w, each.range), each.anchor) < 1e-5);
          CHECK(local.flush().applied);
          CHECK(test::same_on_all_ranks(world, model.w));
          CHECK(local.flush().bytes_sent == 0);
        }
      },
      {.sizes = {3}, .built_in_only = true});
}

TEST_CASE("no step waits for another rank until its average is due") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Bowl model;
        AnyLocal local(world, model.params, gw::TwoBit{}, inner, nesterov, {.period = 4, .delay = 3});
        if (world.rank() == 1) test::signal(world, 0, 1);
        for (std::size_t step = 1; step <= 7; ++step) {
          if (step == 7 && world.rank() == 0) test::signal(world, 0, 1);
          model.backward(test::rank_of(world), step);
          const gw::StepResult result = local.step({.stop = step == 2 && world.rank() == 1});
          CHECK((result.bytes_sent > 0) == (step == 7));
          CHECK(result.drift.has_value() == (step == 7));
          CHECK(local.stopping() == (step == 7));
          local.outer_optimizer().lr = static_cast<float>(step) / 8;
        }
        for (std::size_t step = 8; step <= 9; ++step) local.step();  // It ends with an average under way.
      },
      of_size(2));
}

TEST_CASE("fragments send the bytes of one average between them") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    const auto bytes_by_step = [&](int fragments) {
      test::Model model(std::vector<std::size_t>(8, 20'000));
      AnyLocal local(world, model.params, gw::Quantize<4>{}, inner, nesterov,
                     {.period = 4, .fragments = fragments});
      Doubles bytes;
      for (int step = 0; step < 4; ++step) bytes.push_back(static_cast<double>(local.step().bytes_sent));
      return bytes;
    };
    const double whole = bytes_by_step(1).back();
    CHECK(test::distance(bytes_by_step(4), Doubles(4, whole / 4)) < 0.02 * whole / 4);
  });
}

TEST_CASE(
    "a delayed average of weights that overflow takes all ranks back to the anchor, with what was written "
    "since") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({30, 20});
        AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1}, plain_average,
                       {.period = 4, .delay = 1, .fragments = 2});
        for (int step = 1; step <= 3; ++step) {
          model.fill_gradient(world.rank() == 0 && step < 3 ? 3e38f : 1);
          if (step == 3) model.w[4] = 8;
          CHECK(local.step().applied == (step != 3));
        }
        Floats expected(50);
        expected[4] = 8;
        CHECK(model.w == expected);
      },
      of_size(2));
}

TEST_CASE("an average that is under way lands after a resume with other ranks, fragments and delay") {
  const test::Folder folder;
  gw::run_threads(2, [&](gw::AnyBackend& world) {
    test::Model model({30, 20});
    AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1}, gw::Sgd{.lr = 2},
                   {.period = 4, .delay = 2, .fragments = 2});
    for (int step = 0; step < 3; ++step) {
      model.fill_gradient(static_cast<float>(1 + 2 * world.rank()));
      local.step();
    }
    gw::save(folder / "run", local);
  });
  gw::run_threads(3, [&](gw::AnyBackend& world) {
    test::Model model({30, 20});
    AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1}, gw::Sgd{.lr = 2}, {.period = 9});
    gw::load(folder / "run", local);
    local.step();
    CHECK(model.w[0] == -2 * 4 - 2);  // Two steps through the outer optimizer, and one that was kept.
    CHECK(model.w[49] == -6);
    local.flush();
    CHECK(model.w[0] == doctest::Approx(-12));
    CHECK(model.w[49] == doctest::Approx(-12));

    gw::load(folder / "run", local);
    local.broadcast_weights();  // It drops that average.
    model.fill_gradient(1);
    local.step();
    local.flush();
    CHECK(model.w[0] == doctest::Approx(-6 - 2));
  });
}

TEST_CASE(
    "weights that each rank scales after every step are still averaged under a delay, also through a "
    "resume") {
  const test::Folder folder;
  const auto run = [&](int first, int end) {
    gw::run_threads(2,
                    [&](gw::AnyBackend& world) {
                      test::Model model({4});
                      AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1}, plain_average,
                                     {.period = 4, .delay = 1});
                      if (first > 0) gw::load(folder / "run", local);
                      for (int step = first; step < end; ++step) {
                        model.fill_gradient(step > 0 ? 0 : static_cast<float>(-8 - 16 * world.rank()));
                        local.step();
                        model.w[0] *= 1 - 0x1p-12f;
                      }
                      if (first == 0) gw::save(folder / "run", local);
                      if (end == 9) CHECK(model.w[0] == doctest::Approx(16).epsilon(0.01));
                    },
                    {.log = [](std::string_view /*line*/) {}});
  };
  run(0, 9);
  run(0, 6);
  run(6, 9);
}

TEST_CASE("a run saves when only one rank has written to a weight") {
  for (const int delay : {0, 2}) {
    const test::Folder folder;
    gw::run_threads(2,
                    [&](gw::AnyBackend& world) {
                      test::Model model({4});
                      AnyLocal local(world, model.params, gw::Dense{}, inner, plain_average,
                                     {.period = 3, .delay = delay});
                      for (int step = 0; step < 6; ++step) {
                        local.step();
                        if (world.rank() == 1) model.w[0] = static_cast<float>(step + 1);
                        gw::save(folder / "run", local);
                      }
                      gw::load(folder / "run", local);
                      CHECK((model.w[0] == 6) == (world.rank() == 1));
                    },
                    {.log = [](std::string_view /*line*/) {}});
  }
}

TEST_CASE("a rank that fails while an average is under way is an error on the others when it is due") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Bowl model;
        AnyLocal local(world, model.params, gw::Dense{}, inner, nesterov, {.period = 2, .delay = 2});
        if (world.rank() == 1) throw test::Quit();
        for (int step = 0; step < 3; ++step) local.step();
        test::check_error<gw::PeerFailure>([&] { local.step(); }, {"rank 1"});
        test::check_error<gw::PeerFailure>([&] { test::all_state(local); }, {"rank 1"});
      },
      of_size(2));
}

TEST_CASE("a period that is too short for its fragments and delay is refused") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    test::Bowl model;
    const auto make = [&](const gw::LocalOptions& options) {
      AnyLocal(world, model.params, gw::Dense{}, inner, nesterov, options);
    };
    test::check_error<gw::InvalidArgument>([&] { make({.period = 8, .delay = 3, .fragments = 3}); },
                                           {"too short for 3 fragments"});
    test::check_error<gw::InvalidArgument>([&] { make({.period = 2, .fragments = 3}); }, {"too short"});
    test::check_error<gw::InvalidArgument>([&] { make({.delay = -1}); }, {"delay is -1"});
    test::check_error<gw::Mismatch>([&] { make({.delay = world.rank()}); }, {"disagree on the delay"});
  });
}

TEST_CASE("DiLoCo fits its fragments to the model, and its delay to the period") {
  const auto local = [](std::size_t weights, const gw::DiLoCoOptions& options) {
    const gw::Buffer<float> untouched = gw::Host().allocate<float>(weights);
    gw::Parameters params;
    params.add("w", untouched.span(), {});
    const gw::LocalOptions fitted = options.local(params.tensors());
    return std::array<std::int64_t, 3>{fitted.period, fitted.delay, fitted.fragments};
  };
  using Counts = std::array<std::int64_t, 3>;
  CHECK(local(1000, {}) == Counts{30, 3, 1});
  CHECK(local(13'000'000, {}) == Counts{30, 3, 3});
  CHECK(local(40'000'000, {}) == Counts{30, 3, 6});
  CHECK(local(40'000'000, {.delay = 12}) == Counts{30, 12, 2});
  CHECK(local(40'000'000, {.period = 2}) == Counts{2, 2, 1});
  CHECK(local(1000, {.fragments = 15}) == Counts{30, 2, 15});
}

TEST_CASE("selection by tile, a residual that decays and a mean over senders are SparseLoCo") {
  constexpr std::size_t count = 1000;
  test::on_every_backend([](gw::AnyBackend& world) {
    const std::size_t ranks = test::size_of(world);
    test::Model model({count});
    AnyLocal local(world, model.params, gw::TileTopK{1.0 / 16, 64}, gw::Sgd{.lr = 1}, plain_average,
                   {.period = 1}, {.residual_decay = 0.75f, .mean_over_senders = true});
    Doubles anchor(count);
    std::vector<Doubles> residuals(ranks, anchor);
    for (std::size_t step = 0; step < 4; ++step) {
      Doubles sums(count), senders(count);
      for (std::size_t rank = 0; rank < ranks; ++rank) {
        const Floats delta = test::gradient_of(rank, step, count);
        Doubles& e = residuals[rank];
        for (std::size_t i = 0; i < count; ++i) e[i] = 0.75 * e[i] + double{delta[i]};
        send_largest(e, sums, senders);
      }
      for (std::size_t i = 0; i < count; ++i) anchor[i] -= sums[i] / std::max(senders[i], 1.0);
      model.set_gradient(test::gradient_of(test::rank_of(world), step, count));
      local.step();
      CHECK(test::distance(model.w, anchor) < 1e-5);
    }
    CHECK(test::same_on_all_ranks(world, model.w));
  });
}

TEST_CASE("a residual decays once for each exchange of its tensor, also with fragments and with a server") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    const gw::SyncOptions halves{.residual_decay = 0.5f};
    const auto check = [](gw::AnyStrategy strategy, test::Model<>& model, int steps, float left) {
      if (test::served(strategy)) return;
      for (int step = 0; step < steps; ++step) {
        model.fill_gradient(step == 0 ? 8 : 0);
        strategy.step();
      }
      CHECK(model.state(strategy, "residual") == Floats(50, left));
    };
    test::Model local({30, 20}), remote({30, 20});
    check(AnyLocal(world, local.params, gw::Threshold{100}, gw::Sgd{.lr = 1}, plain_average,
                   {.period = 2, .fragments = 2}, halves),
          local, 4, 2);
    check(test::AnyServer(world, remote.params, gw::Threshold{100}, gw::Sgd{.lr = 1}, {}, halves), remote, 3,
          1);
  });
}

TEST_CASE("a server corrects for the lag of a sparse codec as DataParallel does") {
  Floats by_server, by_rank;
  const auto train = [](gw::AnyStrategy strategy, test::Bowl& model, Floats& weights) {
    if (test::served(strategy)) return;
    for (std::size_t step = 0; step < 5; ++step) {
      model.backward(0, step);
      strategy.step();
    }
    weights = model.w;
  };
  for (const gw::AnyCodec& codec : {gw::AnyCodec(gw::TopK{0.02}), gw::AnyCodec(gw::Threshold{2})}) {
    gw::run_threads(2, [&](gw::AnyBackend& world) {
      test::Bowl remote, local;
      train(test::AnyServer(world, remote.params, codec, gw::Adam{.lr = 0.1f}), remote, by_server);
      gw::AnyBackend alone = world.split(world.rank());
      if (world.rank() == 0)
        train(test::AnyStep(alone, local.params, codec, gw::Adam{.lr = 0.1f}), local, by_rank);
    });
    CHECK(test::distance(by_server, by_rank) < 1e-6);
  }
}

TEST_CASE("a decay without a residual, and a mean over senders without a selection, are refused") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    test::Bowl model;
    const auto refuses = [&](const char* spec, const gw::SyncOptions& sync, const char* words) {
      test::check_error<gw::InvalidArgument>(
          [&] { test::AnyStep(world, model.params, gw::parse_codec(spec), inner, sync); }, {words});
    };
    refuses("topk:0.1", {.residual_decay = 1.5f}, "from 0 to 1");
    refuses("quantize:4", {.residual_decay = 0.5f}, "needs a codec with feedback");
    refuses("two-bit", {.mean_over_senders = true}, "needs a codec that selects");
    test::check_error<gw::InvalidArgument>(
        [&] { test::AnyServer(world, model.params, gw::TopK{}, inner, {}, {.mean_over_senders = true}); },
        {"mean_over_senders"});
    test::check_error<gw::InvalidArgument>(
        [&] { test::AnyElastic(world, model.params, gw::TopK{}, inner, {}, {.residual_decay = 0.5f}); },
        {"no residual"});
  });
}
