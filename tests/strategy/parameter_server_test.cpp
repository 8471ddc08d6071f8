#include "support/strategies.hpp"

using test::AnyServer;
using test::Bowl;
using test::Floats;
using test::of_size;
using test::served;

namespace {

/// Steps a synchronous server and a `DataParallel` of its workers side by side.
void check_rounds(gw::AnyBackend& world, int servers, const gw::AnyOptimizer& optimizer) {
  Bowl model(test::rank_of(world)), reference(test::rank_of(world));
  const gw::SyncOptions sync{.clip_norm = 20, .local_clip_norm = 44};
  gw::Parameters<> none;
  AnyServer ps(world, world.rank() < world.size() - servers ? model.params : none, gw::Dense{}, optimizer,
               {.servers = servers}, sync);
  if (served(ps)) return;
  test::AnyStep dp(ps.world(), reference.params, gw::Dense{}, optimizer, sync);
  CHECK(model.w == reference.w);
  for (std::size_t step = 0; step < 7; ++step) {
    for (Bowl* each : {&model, &reference}) {
      each->backward(test::rank_of(world), step);
      if (step == 2 && world.rank() == 0) each->g[700] = test::nan();
      each->params.rebind({1}, each->weights(1), step == 4 ? std::span<float>() : each->gradient(1));
    }
    ps.optimizer().lr = dp.optimizer().lr *= 0.9f;
    const gw::StepOptions options{.samples = step == 5 ? 0 : (world.rank() + 1) % 3,
                                  .loss_scale = 1 + world.rank() * 0.1,
                                  .skip = step == 3 && world.rank() == 0};
    const gw::StepResult expected = dp.step(options), result = ps.step(options);
    CHECK(result.applied == expected.applied);
    CHECK(result.samples == expected.samples);
    CHECK(test::is_nan(static_cast<float>(result.grad_norm)) == (step == 2));
    if (step != 2) CHECK(result.grad_norm == doctest::Approx(expected.grad_norm));
    CHECK(test::distance(model.w, reference.w) < 1e-5);
  }
  CHECK(test::same_on_all_ranks(ps.world(), model.w));
}

/// The weights after some steps of one asynchronous worker, minus those of one rank that steps `alone`.
double distance_of_one_worker(gw::AnyBackend& world, const gw::AnyCodec& codec,
                              const gw::AnyOptimizer& optimizer, gw::Staleness staleness,
                              const gw::AnyOptimizer& alone) {
  Bowl model, reference;
  AnyServer ps(world, model.params, codec, optimizer,
               {.servers = world.size() - 1, .asynchronous = true, .staleness = staleness},
               {.clip_norm = 40});
  if (served(ps)) return 0;
  test::AnyStep dp(ps.world(), reference.params, codec, alone, {.local_clip_norm = 40});
  for (std::size_t step = 0; step < 8; ++step) {
    model.backward(0, step);
    reference.backward(0, step);
    dp.step();
    const gw::StepResult result = ps.step();
    CHECK(result.applied);
    CHECK(result.drift.value().delay == 0);
  }
  return test::distance(model.w, reference.w);
}

}  // namespace

TEST_CASE("a synchronous server that waits for all is DataParallel") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        check_rounds(world, world.size() / 2, gw::Sgd{.lr = 0.1f, .momentum = 0.9f});
      },
      {.sizes = {2, 3, 7}});
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        check_rounds(world, 2, gw::AdamW{.lr = 0.01f});
        check_rounds(world, 2, gw::Lamb{.lr = 0.01f});
      },
      of_size(4));
}

TEST_CASE("a server's threads do not change its bits") {
  const auto weights_with = [](int threads) {
    Floats weights;
    gw::run_threads(2, [&](gw::AnyBackend& world) {
      test::Model model({700'001, 5, 300'000});
      AnyServer ps(world, model.params, gw::Dense{}, gw::Lamb{}, {}, {.threads = threads});
      if (served(ps)) return;
      model.set_gradient(test::normal(model.g.size(), 1));
      CHECK(ps.step().applied);
      weights = model.w;
    });
    return weights;
  };
  CHECK(weights_with(3) == weights_with(1));
}

TEST_CASE("one asynchronous worker is plain SGD, under each staleness policy") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        using enum gw::Staleness;
        const gw::Sgd sgd{.lr = 0.1f, .momentum = 0.9f, .weight_decay = 0.01f};
        for (const gw::Staleness staleness : {none, divide_rate, dc_asgd, dc_asgd_adaptive, gap_aware})
          CHECK(distance_of_one_worker(world, gw::Dense{}, sgd, staleness, sgd) < 1e-5);
      },
      of_size(3));
}

TEST_CASE("DANA with one worker is Nesterov's momentum") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        const gw::Sgd heavy{.lr = 0.1f, .momentum = 0.9f},
            nesterov{.lr = 0.1f, .momentum = 0.9f, .nesterov = true};
        CHECK(distance_of_one_worker(world, gw::Dense{}, heavy, gw::Staleness::dana, nesterov) < 1e-5);
        const double to_heavy = distance_of_one_worker(world, gw::Dense{}, heavy, gw::Staleness::dana, heavy);
        if (world.rank() == 0) CHECK(to_heavy > 0.1);
      },
      of_size(2));
}

TEST_CASE("a push through a sparse codec, Dgc too, is what DataParallel would send") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        const gw::Sgd sgd{.lr = 0.1f, .momentum = 0.9f};
        for (const gw::AnyCodec& codec :
             {gw::AnyCodec(gw::TopK{0.1}), gw::AnyCodec(gw::Dgc{.ratio = 0.05, .warm_up_steps = 5})})
          CHECK(distance_of_one_worker(world, codec, sgd, gw::Staleness::none, sgd) < 1e-5);
      },
      of_size(2));
}

TEST_CASE("a push may be empty, and over 2,000 steps of zeros its velocity does not end as subnormals") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({50});
        AnyServer ps(world, model.params, gw::parse_codec("threshold:1e30"), gw::Sgd{.momentum = 0.9f},
                     {.asynchronous = true, .staleness = gw::Staleness::dana});
        if (served(ps)) return;
        for (int step = 0; step < 2000; ++step) {
          model.fill_gradient(step == 0 ? 1 : 0);
          ps.step();
        }
        CHECK(model.w == Floats(50));
        CHECK(test::distance(model.state(ps, "residual"), Floats(50, 10)) < 1e-4);  // 1 / (1 - momentum)
        CHECK(test::same_bits(model.state(ps, "velocity"), Floats(50)));
      },
      of_size(2));
}

TEST_CASE("compressed pushes and pulls lose nothing, and send less") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const char* spec : {"sign", "topk:0.1+fp16"}) {
          test::Model model({6000, 3, 2000});
          const gw::AnyCodec codec = gw::parse_codec(spec);
          AnyServer ps(world, model.params, codec, gw::Sgd{.lr = 1},
                       {.servers = 2, .asynchronous = true, .pull_codec = codec},
                       {.bucket_bytes = 9000, .dense_below = 10});
          if (served(ps)) continue;
          Floats owed(model.w.size());
          for (std::size_t step = 0; step < 5; ++step) {
            model.set_gradient(test::gradient_of(test::rank_of(world), step, owed.size()));
            std::ranges::transform(owed, model.g, owed.begin(), std::minus());
            const float loss_scale = std::ldexp(1.0f, 5 - static_cast<int>(step));
            for (float& value : model.g) value *= loss_scale;
            CHECK(ps.step({.loss_scale = loss_scale}).bytes_sent < 2 * sizeof(float) * owed.size() / 6);
          }
          ps.world().barrier();
          const Floats first_guess = model.w;
          for (int pull = 0; pull < 40; ++pull) ps.pull();
          const Floats last_guess = model.w;
          ps.settle();
          CHECK(test::distance(last_guess, model.w) < test::distance(first_guess, model.w) / 2);
          std::ranges::transform(owed, model.state(ps, "residual"), owed.begin(), std::plus());
          ps.world().all_reduce(owed);
          CHECK(test::distance(owed, model.w) < 1e-4);
        }
      },
      of_size(4));
}

TEST_CASE("a worker's codec adds nothing to a tensor that only others have used") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({10, 10});
        AnyServer ps(world, model.params, gw::parse_codec("sign"), gw::Sgd{.lr = 1});
        if (served(ps)) return;
        model.fill_gradient(2);
        if (world.rank() == 1) model.params.rebind({1}, model.weights(1), std::span<float>());
        ps.step();
        CHECK(model.w[19] == -1);
      },
      of_size(3));
}

TEST_CASE("a round does not wait for a backup worker, and drops its gradient") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({50});
        AnyServer ps(world, model.params, gw::TopK{0.5}, gw::Sgd{.lr = 1},
                     {.servers = 2, .backup_workers = 1});
        if (served(ps)) return;
        model.fill_gradient(static_cast<float>(1 + world.rank()));
        for (int step = 0; step < 2 && world.rank() < 2; ++step) CHECK(ps.step({.samples = 4}).samples == 8);
        test::signal(ps.world(), 0, 2);
        if (world.rank() == 2) {
          const gw::StepResult late = ps.step({.samples = 4});
          CHECK(!late.applied);
          CHECK(late.drift.value().dropped);
          CHECK(late.drift.value().delay == 2);
          CHECK(late.drift.value().to_centre ==
                doctest::Approx(test::norm_of({model.w.begin(), model.w.end()})));
          CHECK(late.drift.value().to_mean == doctest::Approx(late.drift.value().to_centre * 2 / 3));
          CHECK(model.state(ps, "residual") == Floats(50));
        }
        CHECK(test::same_on_all_ranks(ps.world(), model.w));
        CHECK(model.w[0] == -1.5f);
      },
      {.sizes = {5}});
}

TEST_CASE("an asynchronous server drops what is later than max_delay") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model model({1});
        AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1},
                     {.asynchronous = true, .max_delay = 2});
        if (served(ps)) return;
        for (const int delay : {2, 3}) {
          model.fill_gradient(world.rank() == 0 ? 1 : 100);
          for (int step = 0; step < delay && world.rank() == 0; ++step) CHECK(ps.step().applied);
          test::signal(ps.world(), 0, 1);
          if (world.rank() == 1) CHECK(ps.step().drift.value().dropped == (delay == 3));
          ps.settle();
        }
        CHECK(model.w[0] == -105);
        ps.world().barrier();
        if (world.rank() == 0) ps.publish();
        test::signal(ps.world(), 0, 1);
        if (world.rank() == 1) CHECK(ps.step().drift.value().delay == 1);
      },
      of_size(3));
}

TEST_CASE("one worker publishes weights for others to pull, and broadcast_weights reaches the servers") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        Bowl model;
        AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{}, {.servers = 2, .asynchronous = true});
        if (served(ps)) return;
        CHECK(!ps.pull());
        ps.world().barrier();
        if (world.rank() == 1) {
          std::ranges::fill(model.w, 7.0f);
          ps.publish();
        }
        ps.world().barrier();
        CHECK(ps.pull() == (world.rank() == 0));
        CHECK(model.w == Floats(Bowl::count, 7));
        std::ranges::fill(model.w, static_cast<float>(2 + world.rank()));
        ps.broadcast_weights();
        ps.settle();
        CHECK(model.w == Floats(Bowl::count, 2));
      },
      of_size(4));
}

TEST_CASE("servers keep 16-bit weights in float, leave frozen ones alone, and may outnumber the weights") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        std::vector<gw::Half> w(2, gw::Half(1.0f)), g(2, gw::Half(1.0f));
        Floats frozen{static_cast<float>(5 + world.rank())}, frozen_gradient{1};
        gw::Parameters params;
        params.add("frozen", frozen, frozen_gradient, {.frozen = true});
        params.add("w", w, g);
        AnyServer ps(world, params, gw::Dense{}, gw::Sgd{.lr = 1e-4f}, {.servers = 2});
        if (served(ps)) return;
        for (int step = 0; step < 20; ++step) ps.step();
        CHECK(static_cast<float>(w[1]) == static_cast<float>(gw::Half(0.998f)));
        CHECK(frozen[0] == 5);
      },
      of_size(4));
}

TEST_CASE("a server sums in double where the Parameters do") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        test::Model<double> model({20, 2});
        gw::ParameterServer ps(world, model.params, gw::Fp16{}, gw::Sgd{.lr = 1}, {}, {.dense_below = 3});
        if (served(ps)) return;
        model.fill_gradient(1 + 1e-12);
        ps.step();
        CHECK(model.w[0] == -1);
        CHECK(model.w[21] == -1 - 1e-12);
      },
      of_size(2));
}

TEST_CASE("settings that make no sense for servers are refused") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        Bowl model;
        const auto refuses = [&](const gw::ServerOptions& options, const char* words,
                                 const char* codec = "none") {
          test::check_error<gw::InvalidArgument>(
              [&] { AnyServer(world, model.params, gw::parse_codec(codec), gw::Sgd{}, options); }, {words});
        };
        test::check_error<gw::InvalidArgument>(
            [&] { AnyServer(world, model.params, gw::Dense{}, gw::Sgd{}, {}, {.check_every = 1}); },
            {"check_every"});
        refuses({.servers = 0}, "at least one rank to serve");
        refuses({.servers = 3}, "got 3 servers in a world of 3");
        refuses({.backup_workers = 2}, "takes 0 to 1 backup_workers");
        refuses({.asynchronous = true, .backup_workers = 1}, "waits for nobody");
        refuses({.max_delay = 1}, "only when it is asynchronous");
        refuses({.asynchronous = true, .lambda = 1}, "only with DC-ASGD");
        refuses({.silence = gw::Seconds(119)}, "silence above");
        refuses({}, "cannot use PowerSgd", "powersgd:2");
        refuses({.asynchronous = true, .staleness = gw::Staleness::dana}, "each would add momentum",
                "dgc:0.1");
        {
          AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{});
          test::check_error<gw::InvalidArgument>([&] { ps.is_server() ? void(ps.step()) : ps.serve(); },
                                                 {ps.is_server() ? "Call serve there" : "which is a worker"});
          if (!served(ps)) {
            ps.leave();
            test::check_error<gw::InvalidArgument>([&] { ps.step(); }, {"step was called after leave"});
          }
        }
        test::check_error<gw::Mismatch>(
            [&] {
              AnyServer(world, model.params, gw::Dense{}, gw::Sgd{}, {.asynchronous = world.rank() == 2});
            },
            {"disagree on asynchronous", "rank 2 has it on"});
        test::check_error<gw::Mismatch>(
            [&] {
              AnyServer(world, model.params, gw::parse_codec(world.rank() == 1 ? "topk:0.2" : "topk:0.1"),
                        gw::Sgd{});
            },
            {"topk:0.1", "topk:0.2"});
      },
      of_size(3));
}

TEST_CASE("a worker with another optimizer than the server's is an error on both") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        Bowl model;
        AnyServer ps(world, model.params, gw::Dense{},
                     gw::Sgd{.momentum = 0.5f, .nesterov = world.rank() == 0});
        test::check_error([&] { ps.is_server() ? ps.serve() : void(ps.step()); },
                          {"worker 0 has another optimizer"});
      },
      of_size(2));
}
