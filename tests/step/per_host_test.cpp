// Hosts of several ranks sum densely, and compress once.

#include <gradwire/muon.hpp>

#include "support/codecs.hpp"
#include "support/files.hpp"
#include "support/hosts.hpp"
#include "support/strategies.hpp"

using namespace test;

namespace {

using Sync = gw::GradientSync<gw::AnyBackend, gw::AnyCodec>;
using Hosts = std::vector<int>;

const Hosts two_pairs{0, 0, 1, 1}, interleaved{0, 1, 0, 1, 0, 1}, four_and_two{0, 0, 0, 0, 1, 1};

/// One tensor travels alone, one stays dense, and the rest are packed.
const std::vector<std::size_t> sizes{2000, 3, 0, 400, 97};
constexpr std::size_t count = 2500;
constexpr gw::SyncOptions options{.bucket_bytes = 16'000, .dense_below = 10};

Floats gradient(const gw::AnyBackend& world, std::size_t step) {
  return gradient_of(rank_of(world), step, count);
}

template <class S>
void take_steps(gw::AnyBackend& world, Model<>& model, S& strategy, gw::detail::Range steps) {
  for (std::size_t step = steps.begin; step < steps.end; ++step) {
    model.set_gradient(gradient(world, step));
    CHECK(strategy.step().applied);
  }
}

/// Over the ranks or the hosts that each have one.
template <class S>
Floats mean_residual(gw::AnyBackend& world, Model<>& model, S& sync, int holders) {
  Floats residual = model.state(sync, "residual");
  world.all_reduce(residual);
  for (float& value : residual) value /= static_cast<float>(holders);
  return residual;
}

}  // namespace

TEST_CASE("per host, all ranks get the same mean, and with feedback nothing is lost") {
  for (const auto& [hosts, groups] : {std::pair(two_pairs, 2), {interleaved, 2}, {four_and_two, 3}}) {
    on_machines(hosts, [holders = groups](gw::AnyBackend& world) {
      for (const std::string& spec : codecs_of_syncs()) {
        if (spec.starts_with("dgc")) continue;  // Its mean has momentum.
        INFO(spec);
        Model model(sizes);
        gw::SyncOptions with_feedback = options;
        with_feedback.feedback = true;
        Sync sync(world, model.params, gw::parse_codec(spec), with_feedback);
        Doubles owed(count);
        for (std::size_t step = 0; step < 3; ++step) {
          model.set_gradient(gradient(world, step));
          const double norm = sync.average().grad_norm;
          CHECK(same_on_all_ranks(world, model.g));
          CHECK(norm == doctest::Approx(std::sqrt(
                            std::inner_product(model.g.begin(), model.g.end(), model.g.begin(), 0.0))));
          const Doubles mean = mean_gradient(size_of(world), step, count);
          for (std::size_t i = 0; i < count; ++i) owed[i] += mean[i] - model.g[i];
        }
        CHECK(distance(mean_residual(world, model, sync, holders), owed) < 1e-4);
      }
    });
  }
}

TEST_CASE("per host, a codec that keeps all gives the dense step, with any optimizer and uneven ranks") {
  on_machines(interleaved, [](gw::AnyBackend& world) {
    for (const gw::AnyOptimizer& optimizer :
         {gw::AnyOptimizer(gw::Sgd{.lr = 0.5f, .momentum = 0.5f, .weight_decay = 0.1f}),
          gw::AnyOptimizer(gw::Lars{.lr = 1}), gw::AnyOptimizer(gw::Muon{.lr = 0.01f})}) {
      Model dense(sizes), coded(sizes);
      std::ranges::copy(normal(count, 1), dense.w.begin());
      std::ranges::copy(dense.w, coded.w.begin());
      gw::SyncOptions clipped = options;
      clipped.clip_norm = 5;
      clipped.feedback = false;
      AnyStep expected(world, dense.params, gw::Dense{}, optimizer, clipped),
          found(world, coded.params, gw::TopK{1}, optimizer, clipped);
      for (std::size_t step = 0; step < 3; ++step) {
        // The first host has no samples at first. Later one rank alone has the last tensor, and then none.
        const gw::StepOptions uneven{.samples = step == 0 && world.rank() % 2 == 0 ? 0 : 1 + world.rank(),
                                     .loss_scale = 4};
        for (Model<>* model : {&dense, &coded}) {
          model->set_gradient(gradient(world, step));
          if (step > (world.rank() == 3 ? 1U : 0U)) model->params.rebind({4}, model->weights(4), {});
        }
        CHECK(found.step(uneven).grad_norm == doctest::Approx(expected.step(uneven).grad_norm));
      }
      CHECK(distance(coded.w, dense.w) < 1e-4);
      CHECK(same_on_all_ranks(world, coded.w));
    }
  });
}

TEST_CASE("per host, the bits depend on neither sharding, threads nor overlap") {
  on_machines(two_pairs, [](gw::AnyBackend& world) {
    for (const char* spec :
         {"topk:0.1+fp16", "threshold:1", "quantize:4", "powersgd:2", "dgc:0.1:0.9", "owner-topk:0.1"}) {
      INFO(std::string(spec));
      const auto weights_with = [&](bool shards, int threads, bool overlaps) {
        Model model(sizes);
        AnyStep dp(world, model.params, gw::parse_codec(spec), gw::Adam{.lr = 0.1f},
                   {.clip_norm = 10, .bucket_bytes = 1000, .shard = shards, .threads = threads});
        for (std::size_t step = 0; step < 3; ++step) {
          if (overlaps) dp.begin();
          model.set_gradient(gradient(world, step));
          for (std::size_t slot = sizes.size(); slot-- > 1;) dp.ready({slot});
          dp.step();
        }
        return model.w;
      };
      const Floats weights = weights_with(true, 1, false);
      CHECK(same_on_all_ranks(world, weights));
      CHECK(same_bits(weights, weights_with(true, 2, true)));
      const Floats unsharded = weights_with(false, 1, world.rank() == 1);
      CHECK(same_on_all_ranks(world, unsharded));
      CHECK(same_bits(weights, unsharded));
    }
  });
}

TEST_CASE("per host, a NaN on one rank changes nothing on all, and a write on one is a mismatch on all") {
  on_machines(two_pairs, [](gw::AnyBackend& world) {
    for (const std::size_t place : {0U, 1999U, 2001U, 2499U}) {
      Model model(sizes);
      AnyStep dp(world, model.params, gw::TopK{0.1}, gw::Adam{}, options);
      take_steps(world, model, dp, {0, 1});
      const auto before = std::pair(model.w, all_state(dp));
      model.set_gradient(gradient(world, 1));
      if (world.rank() == 3) model.g[place] = nan();
      CHECK_FALSE(dp.step().applied);
      CHECK((std::pair(model.w, all_state(dp)) == before));
      model.fill_gradient(1);
      if (world.rank() == 3) model.w[place] += 1;
      check_error<gw::Mismatch>([&] { dp.step(); }, {"the weights of"});
    }
  });
}

TEST_CASE("per host, a rank that leaves in the middle of a step ends it on all") {
  on_machines(two_pairs, [](gw::AnyBackend& world) {
    Model model(sizes);
    auto dp = std::make_unique<AnyStep>(world, model.params, gw::TopK{0.1}, gw::Sgd{}, options);
    dp->begin();
    dp->ready({4});
    if (world.rank() == 2) {
      dp.reset();
    } else {
      check_error<gw::PeerFailure>([&] { dp->step(); }, {"rank 2 destroyed its sync"});
    }
    world.barrier();
  });
}

TEST_CASE("per host, 16-bit weights and gradients take the steps of one rank") {
  on_machines(two_pairs, [](gw::AnyBackend& world) {
    std::vector<gw::Half> weights(count), gradient(count);
    gw::Parameters params;
    params.add("long", std::span(weights).first(2400), std::span(gradient).first(2400));
    params.add("short", std::span(weights).last(100), std::span(gradient).last(100));
    AnyStep dp(world, params, gw::Fp16{}, gw::Sgd{.lr = 1}, options);
    std::ranges::fill(gradient, gw::Half(static_cast<float>(world.rank())));
    dp.step();
    CHECK(std::ranges::count(weights, -1.5f) == count);

    // A mean beyond the gradients' range comes later.
    Sync sync(world, params, gw::TopK{1}, options);
    std::ranges::fill(gradient, gw::Half(40'000.0f));
    sync.average({.loss_scale = 0.5});
    CHECK(std::ranges::count(gradient, 65'504.0f) == count);
    std::ranges::fill(gradient, gw::Half(0.0f));
    sync.average();
    CHECK(std::ranges::count(gradient, 80'000.0f - 65'504.0f) == count);
  });
}

TEST_CASE("per host, weights and gradients may trade places") {
  on_machines(two_pairs, [](gw::AnyBackend& world) {
    Floats first(count), second(count, 1);
    gw::Parameters params;
    params.add("w", first, second);
    AnyStep dp(world, params, gw::TopK{1}, gw::Sgd{.lr = 1}, options);
    dp.step();
    std::ranges::swap_ranges(first, second);
    std::ranges::fill(first, 2.0f);
    params.rebind({0}, second, first);
    dp.step();
    CHECK(second == Floats(count, -3));
  });
}

TEST_CASE("per host, broadcast_weights gives all hosts the same master weights") {
  on_machines(two_pairs, [](gw::AnyBackend& world) {
    std::vector<gw::Half> weights(count, gw::Half(1.0f)), gradient(count, gw::Half(1.0f));
    gw::Parameters params;
    params.add("w", weights, gradient);
    AnyStep dp(world, params, gw::TopK{1}, gw::Sgd{.lr = 1e-4f}, options);
    dp.visit_state([&](const gw::State& state) {  // Too little for 16 bits to show.
      if (state.name == "master" && world.rank() >= 2) std::ranges::fill(state.values.as<float>(), 1.0002f);
    });
    dp.broadcast_weights();
    dp.visit_state([&](const gw::State& state) {
      if (state.name == "master") CHECK(std::ranges::max(state.values.as<float>()) == 1);
    });
  });
}

TEST_CASE("on two hosts of four, a rank holds a quarter of the state") {
  on_machines({0, 0, 0, 0, 1, 1, 1, 1}, [](gw::AnyBackend& world) {
    Model model({200'704, 256, 65'536, 256, 2560, 10});
    const auto state_with = [&](bool per_host) {
      AnyStep dp(world, model.params, gw::TopK{0.01}, gw::AdamW{}, {.per_host = per_host});
      return static_cast<double>(all_state(dp).size());
    };
    CHECK(state_with(true) < 0.26 * state_with(false));
  });
}

TEST_CASE("per host, a run resumes exactly, and with its mean residual in any other layout") {
  for (const char* spec : {"dgc:0.1:0.9", "powersgd:2"}) {
    INFO(std::string(spec));
    const Folder folder;
    Floats residual, moments;
    const auto run = [&](const Hosts& hosts, int holders, bool per_host, const char* from, const char* to) {
      on_machines(hosts, [&](gw::AnyBackend& world) {
        gw::SyncOptions sync = options;
        sync.per_host = per_host;
        Model model(sizes), twin(sizes);
        AnyStep dp(world, model.params, gw::parse_codec(spec), gw::Adam{}, sync),
            resumed(world, twin.params, gw::parse_codec(spec), gw::Adam{}, sync);
        if (from != nullptr) {
          gw::load(folder / from, dp);
          CHECK(distance(mean_residual(world, model, dp, holders), residual) < 1e-5);
          const Floats own = model.state(dp, "exp_avg_sq");
          for (std::size_t i = 0; i < count; ++i) CHECK((own[i] == 0 || own[i] == moments[i]));
        }
        take_steps(world, model, dp, {0, 2});
        gw::save(folder / to, dp);
        const Floats mean = mean_residual(world, model, dp, holders);
        Floats whole = model.state(dp, "exp_avg_sq");
        world.all_reduce(whole, gw::Op::max);
        if (world.rank() == 0) residual = mean, moments = whole;
        gw::load(folder / to, resumed);
        take_steps(world, model, dp, {2, 4});
        take_steps(world, twin, resumed, {2, 4});
        CHECK(same_bits(twin.w, model.w));
        CHECK(all_state(resumed) == all_state(dp));
      });
    };
    run(interleaved, 6, false, nullptr, "a");
    run(interleaved, 2, true, "a", "b");
    run(four_and_two, 3, true, "b", "c");
    run(four_and_two, 6, false, "c", "d");
    run(two_pairs, 2, true, "d", "e");
    run({0, 1}, 2, true, "e", "f");
  }
}

TEST_CASE(
    "a host as one worker is a rank with its ranks' mean gradient, and resumes with an average under way") {
  const Folder folder;
  Floats of_hosts, of_ranks;
  const auto local_sgd = [](gw::AnyBackend& world, Model<>& model, const char* spec) {
    return AnyLocal(world, model.params, gw::parse_codec(spec), gw::Adam{.lr = 0.1f, .eps = 0.1f},
                    {.period = 3, .delay = 1, .host_as_worker = true}, options);
  };
  on_machines({0, 1, 0, 1}, [&](gw::AnyBackend& world) {
    for (const char* spec : {"two-bit", "none"}) {
      Model model(sizes), twin(sizes);
      AnyLocal local = local_sgd(world, model, spec), resumed = local_sgd(world, twin, spec);
      take_steps(world, model, local, {0, 3});
      gw::save(folder / spec, local);
      gw::load(folder / spec, resumed);
      take_steps(world, model, local, {3, 8});
      take_steps(world, twin, resumed, {3, 8});
      CHECK(same_bits(twin.w, model.w));
      if (world.rank() == 2) of_hosts = model.w;
    }
  });
  for (const Hosts& other : {Hosts{0, 0, 1, 1}, Hosts{0, 1}}) {
    on_machines(other, [&](gw::AnyBackend& world) {
      Model model(sizes);
      AnyLocal local = local_sgd(world, model, "none");
      gw::load(folder / "none", local);
      CHECK(model.state(local, "sent") == model.state(local, "local"));
    });
  }
  on_machines({0, 1}, [&](gw::AnyBackend& world) {
    Model model(sizes);
    AnyLocal local = local_sgd(world, model, "none");
    for (std::size_t step = 0; step < 8; ++step) {
      const Floats other = gradient_of(rank_of(world) + 2, step, count), own = gradient(world, step);
      std::ranges::transform(own, other, model.g.begin(), [](float a, float b) { return (a + b) / 2; });
      local.step();
    }
    if (world.rank() == 0) of_ranks = model.w;
  });
  CHECK(distance(of_hosts, of_ranks) < 1e-5);
}
