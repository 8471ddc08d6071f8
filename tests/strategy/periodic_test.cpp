// The strategies whose workers step alone for a while.

#include "support/strategies.hpp"

using test::AnyElastic;
using test::AnyLocal;
using test::Bowl;
using test::Floats;
using test::of_size;
using test::served;

namespace {

const gw::Sgd plain_average{.lr = 1};

void check_local_against_data_parallel(gw::AnyBackend& world, const gw::Sgd& optimizer,
                                       const gw::LocalOptions& options, const gw::SyncOptions& sync) {
  Bowl model(test::rank_of(world)), reference(test::rank_of(world));
  AnyLocal local(world, model.params, gw::Dense{}, optimizer, plain_average, options, sync);
  test::AnyStep dp(world, reference.params, gw::Dense{}, optimizer, sync);
  for (std::size_t step = 0; step < 5; ++step) {
    model.backward(test::rank_of(world), step);
    reference.backward(test::rank_of(world), step);
    dp.step({.samples = (world.rank() + 1) % 3});
    local.step({.samples = (world.rank() + 1) % 3});
    CHECK(test::distance(model.w, reference.w) < 1e-5);
    CHECK(test::same_on_all_ranks(world, model.w));
  }
}

}  // namespace

TEST_CASE(
    "LocalSgd with a period of 1 and plain SGD is DataParallel, and so is its warm-up with any optimizer") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        check_local_against_data_parallel(world, {.lr = 0.1f, .weight_decay = 0.1f}, {.period = 1}, {});
        check_local_against_data_parallel(world, {.lr = 0.1f, .momentum = 0.9f}, {.warm_up_steps = 5},
                                          {.clip_norm = 10});
      },
      {.sizes = {1, 4}});
}

TEST_CASE("LocalSgd is silent between averages, at which the outer optimizer moves the anchor") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({4});
        gw::LocalSgd local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1},
                           gw::Sgd{.lr = 0.7f, .momentum = 0.9f, .nesterov = true}, {.period = 3});
        const auto own = static_cast<float>(1 + 2 * world.rank());  // The mean is 2.
        double anchor = 0, velocity = 0;
        for (int step = 1; step <= 7; ++step) {
          model.fill_gradient(own);
          const gw::StepResult result = local.step({.stop = step == 4 && world.rank() == 1});
          CHECK((result.bytes_sent > 0) == (step % 3 == 0));
          CHECK(local.stopping() == (step == 6));
          if (step % 3 == 0) {
            velocity = 0.9 * velocity + 6;
            anchor -= 0.7 * (6 + 0.9 * velocity);
            CHECK(result.drift.value().to_centre == doctest::Approx(2 * 3 * own));
            CHECK(result.drift.value().to_mean == doctest::Approx(2 * 3));
          }
          local.settle();
          CHECK(model.w[3] == doctest::Approx(anchor));
          local.unsettle();
          CHECK(model.w[3] == doctest::Approx(anchor - step % 3 * double{own}));
        }
        CHECK(local.flush().bytes_sent > 0);
        CHECK(model.w[0] == doctest::Approx(anchor - 0.7 * (2 + 0.9 * (0.9 * velocity + 2))));
        CHECK(local.flush().bytes_sent == 0);
      },
      of_size(2));
}

TEST_CASE("what LocalSgd's codec drops of a delta is kept, and weights that overflow go back to the anchor") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({500});
        AnyLocal local(world, model.params, gw::TopK{0.1}, gw::Sgd{.lr = 1}, plain_average, {.period = 2});
        Floats owed(500);
        for (std::size_t step = 0; step < 6; ++step) {
          model.set_gradient(test::gradient_of(test::rank_of(world), step, 500));
          std::ranges::transform(owed, model.g, owed.begin(), std::minus());
          local.step();
        }
        std::ranges::transform(owed, model.state(local, "residual"), owed.begin(), std::plus());
        world.all_reduce(owed, gw::Op::mean);
        CHECK(test::distance(owed, model.w) < 1e-5);

        const Floats anchor = model.w;
        for (int step = 0; step < 2; ++step) {
          model.fill_gradient(world.rank() == 0 ? 3e38f : 1);
          local.step();
        }
        CHECK(model.w == anchor);
      },
      of_size(3));
}

TEST_CASE("synchronous elastic averaging follows its formula, with alpha and with rho") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const gw::ElasticOptions& options :
             {gw::ElasticOptions{.servers = 2, .period = 2}, {.servers = 2, .period = 2, .rho = 0.9}}) {
          test::Model model({40});
          AnyElastic elastic(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.5f}, options);
          if (served(elastic)) continue;
          std::array<double, 2> w{};
          double centre = 0;
          for (int step = 1; step <= 7; ++step) {
            model.fill_gradient(static_cast<float>(1 + world.rank()));
            const gw::StepResult result = elastic.step();
            w = {w[0] - 0.5, w[1] - 1};
            CHECK(result.drift.has_value() == (step % 2 == 0));
            if (result.drift) {
              CHECK(result.drift->to_centre ==
                    doctest::Approx(std::sqrt(40) * std::abs(w[test::rank_of(world)] - centre)));
              const std::array moves{0.45 * (w[0] - centre), 0.45 * (w[1] - centre)};
              w = {w[0] - moves[0], w[1] - moves[1]};
              centre += moves[0] + moves[1];
            }
            elastic.settle();
            CHECK(model.w[39] == doctest::Approx(centre));
            elastic.unsettle();
            CHECK(model.w[0] == doctest::Approx(w[test::rank_of(world)]));
          }
        }
      },
      {.sizes = {4}});
}

TEST_CASE("the centre gains just what elastic workers lose, also asynchronously and through codecs") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({3000, 7});
        AnyElastic elastic(world, model.params, gw::Quantize<4>{}, gw::Sgd{.lr = 1},
                           {.asynchronous = true, .period = 1, .pull_codec = gw::Quantize<8>{}});
        if (served(elastic)) return;
        Floats rest(model.w.size());
        for (std::size_t step = 0; step < 3 + test::rank_of(world); ++step) {
          model.set_gradient(test::gradient_of(test::rank_of(world), step, rest.size()));
          std::ranges::transform(rest, model.g, rest.begin(), std::minus());
          CHECK(elastic.step().bytes_sent < rest.size() * sizeof(float));
        }
        std::ranges::transform(rest, model.w, rest.begin(), std::minus());
        elastic.world().all_reduce(rest);
        elastic.settle();
        CHECK(test::distance(model.w, rest) < 1e-4);
        CHECK(test::distance(model.w, Floats(rest.size())) > 1);
      },
      of_size(4));
}

TEST_CASE("bad periods and pulls are refused") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        Bowl model;
        const auto refuses = [&](const gw::ElasticOptions& options, const char* words) {
          test::check_error<gw::InvalidArgument>(
              [&] { AnyElastic(world, model.params, gw::Dense{}, gw::Sgd{}, options); }, {words});
        };
        refuses({.period = 0}, "the period is 0");
        refuses({.alpha = 2}, "at most 1");
        refuses({.alpha = 1}, "rounds diverge from 1 on");
        refuses({.alpha = 0.1, .rho = 1}, "either alpha or rho");
        refuses({.pull_codec = gw::Dgc{}}, "made for gradients");
        const auto local = [&](int period) {
          AnyLocal(world, model.params, gw::Dense{}, gw::Sgd{}, plain_average, {period});
        };
        test::check_error<gw::InvalidArgument>([&] { local(0); }, {"period is 0"});
        test::check_error<gw::Mismatch>([&] { local(1 + world.rank()); }, {"disagree on the period"});
      },
      of_size(2));
}

TEST_CASE("a period's time is divided among the fragments that the model has tensors for") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    test::Model model({10});
    const test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{},
                               {.period = 30, .fragments = 6, .period_time = gw::Seconds(1)});
    CHECK(local.steps_per_timed_round() == 30);
  });
}

TEST_CASE("a rank gets its own weights back after an error in a look at the common ones") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    test::Bowl model;
    test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{}, {.period = 4, .fragments = 2});
    for (std::size_t step = 0; step < 2; ++step) {
      model.backward(0, step);
      local.step();
    }
    const std::vector<float> own = model.w;
    CHECK_THROWS_AS(local.peek([] { throw test::Quit(); }), test::Quit);
    CHECK(model.w == own);
  });
}

TEST_CASE("to show its state does not count a warm-up's steps that were not applied") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    test::Bowl model;
    test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{}, {.warm_up_steps = 5});
    model.g[0] = test::nan();
    CHECK_FALSE(local.step().applied);
    local.visit_state([](const gw::State& /*state*/) {});
    CHECK(local.steps() == 0);
  });
}

TEST_CASE("an elastic exchange does not move a tensor without a gradient that shares a codec's block") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    test::Model model({3000, 3000});
    model.params.rebind({1}, model.weights(1), {});
    AnyElastic elastic(world, model.params, gw::Sign{}, gw::Sgd{.lr = 1}, {.period = 1});
    if (served(elastic)) return;
    for (int step = 0; step < 3; ++step) {
      model.fill_gradient(1);
      elastic.step();
    }
    CHECK(std::ranges::count(model.weights(1), 0.0f) == 3000);
    elastic.settle();
    CHECK((model.w[0] < 0 && std::ranges::count(model.weights(1), 0.0f) == 3000));
  });
}
