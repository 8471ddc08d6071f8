// A program of its own, because it replaces operator new.

#include <gradwire/muon.hpp>

#include "support/allocations.hpp"
#include "support/codecs.hpp"
#include "support/hosts.hpp"
#include "support/model.hpp"
#include "support/strategies.hpp"
#include "swarm/members.hpp"

TEST_CASE("after the first step, no step allocates") {
  const test::Body body = [](gw::AnyBackend& world) {
    for (const std::string& spec : test::codecs_of_syncs()) {
      const std::size_t at_start = test::allocations;
      test::Model model({70'000, 5, 3000});
      gw::DataParallel dp(world, model.params, gw::parse_codec(spec), gw::AnyOptimizer(gw::AdamW{}),
                          {.clip_norm = 1, .bucket_bytes = 200'000});
      gw::GradientSync sync(world, model.params, gw::parse_codec(spec));
      CHECK(test::allocations > at_start);
      for (std::size_t step = 0; step < 4; ++step) {
        // Growing gradients make sparse messages grow.
        model.set_gradient(test::normal(model.g.size(), step, 0.2f * static_cast<float>(step)));
        const std::size_t before = test::allocations;
        sync.average();
        dp.step({.samples = step + 1});
        dp.begin();
        dp.ready({0});
        dp.step();
        const std::size_t made = test::allocations - before;
        if (step > 0) CHECK_MESSAGE(made == 0, spec);
      }
    }
  };
  test::on_every_backend(body, {.sizes = {1, 3}, .built_in_only = true});
  test::on_machines({0, 0, 1, 1}, body);
}

namespace {

gw::AnyStrategy strategy_of_kind(int kind, gw::AnyBackend& world, gw::Parameters<>& params,
                                 const gw::AnyCodec& codec) {
  const gw::AnyOptimizer adam = gw::Adam{};
  const gw::ServerOptions demanding{
      .asynchronous = true, .staleness = gw::Staleness::gap_aware, .pull_codec = codec};
  if (kind == 0) return test::AnyServer(world, params, codec, adam, {.servers = 2});
  if (kind == 1) return test::AnyServer(world, params, codec, adam, demanding);
  if (kind == 2) return test::AnyLocal(world, params, codec, adam, adam, {.period = 2});
  if (kind == 5)
    return test::AnyLocal(world, params, codec, adam, adam, {.period = 4, .delay = 1, .fragments = 2});
  if (kind == 6) return test::AnyStep(world, params, codec, gw::Muon{});
  return test::AnyElastic(world, params, codec, adam, {.asynchronous = kind == 3, .period = 2});
}

/// What all threads allocate while each worker makes 100 steps as fast as it can, after a few to warm up.
std::size_t allocations_in_steady_steps(gw::AnyStrategy& strategy, test::Bowl& model) {
  const auto make_steps = [&](std::size_t steps) {
    for (std::size_t step = 0; step < steps; ++step) {
      std::ranges::copy(model.w, model.g.begin());
      strategy.step();
    }
    strategy.world().barrier();
    const std::size_t count = test::allocations_of_all_threads;
    strategy.world().barrier();
    return count;
  };
  const std::size_t before = make_steps(8);
  return make_steps(100) - before;
}

}  // namespace

TEST_CASE("no steady step of the other strategies allocates, on a worker or on a server") {
  for (const char* spec : {"none", "topk:0.1+fp16"}) {
    for (int kind = 0; kind < 7; ++kind) {
      std::size_t made = 1;
      gw::run_threads(4, [&](gw::AnyBackend& world) {
        test::Bowl model;
        gw::AnyStrategy strategy = strategy_of_kind(kind, world, model.params, gw::parse_codec(spec));
        if (test::served(strategy)) return;
        const std::size_t count = allocations_in_steady_steps(strategy, model);
        if (world.rank() == 0) made = count;
      });
      CHECK_MESSAGE(made == 0, std::string(spec), ", strategy ", kind);
    }
  }
}

TEST_CASE("a server holds its shard, its optimizer's state and one message for each worker") {
  constexpr std::size_t workers = 3, shard = 500'000, adam_states = 2;
  std::size_t bytes = 0;
  gw::run_threads(workers + 2, [&](gw::AnyBackend& world) {
    test::Model model({2 * shard});
    const std::size_t before = test::allocated_bytes;
    test::AnyServer server(world, model.params, gw::Dense{}, gw::Adam{},
                           {.servers = 2, .asynchronous = true});
    for (int step = 0; step < 20 && !server.is_server(); ++step) server.step();
    if (test::served(server) && test::rank_of(world) == workers) bytes = test::allocated_bytes - before;
  });
  const double shards = static_cast<double>(bytes) / (shard * sizeof(float));
  // The mailboxes of a channel count for whichever thread opens it first.
  CHECK(std::floor(shards) == 1 + adam_states + workers);
}

TEST_CASE("nor does a step of a swarm") {
  test::Members members;
  members.found(2, [](gw::AnyBackend& world, test::Member& /*member*/) {
    test::Model model({70'000, 5, 3000});
    test::AnyStep dp(world, model.params, gw::TopK{.ratio = 0.01}, gw::AdamW{});
    for (int step = 0; step < 30; ++step) {
      model.fill_gradient(1);
      const std::size_t before = test::allocations;
      dp.step();
      const std::size_t made = test::allocations - before;
      if (step > 2) CHECK(made == 0);
    }
    world.barrier();  // Or the first to end would leave within the other's last step.
  });
  members.finish();
}

TEST_CASE("with bf16 tensors, a step holds no float copy of the gradients") {
  constexpr std::size_t tensors = 8, each = 1'000'000;
  struct Budget {
    const char* spec;
    bool local;
    double bytes_per_weight;
  };
  // Master weights and Adam's moments take 12 bytes, a residual 8, and an anchor with its momentum 8.
  for (const Budget budget : {Budget{"none", false, 6},
                              {"quantize:8", false, 12},
                              {"topk:0.01+fp16", false, 20},
                              {"none", true, 20}}) {
    gw::run_threads(2, [&](gw::AnyBackend& world) {
      std::vector<gw::BFloat16> w(tensors * each), g(w.size());
      gw::Parameters params;
      for (std::size_t i = 0; i < tensors; ++i)
        params.add(std::to_string(i), std::span(w).subspan(i * each, each),
                   std::span(g).subspan(i * each, each));
      const std::size_t before = test::allocated_bytes;
      const gw::SyncOptions options{.broadcast = false,
                                    .threads = 1};  // The first hash takes memory for a while.
      const gw::AnyCodec codec = gw::parse_codec(budget.spec);
      const gw::AnyOptimizer adam = gw::AdamW{}, outer = gw::Sgd{.momentum = 0.9f};
      gw::AnyStrategy strategy =
          budget.local
              ? gw::AnyStrategy(test::AnyLocal(world, params, codec, adam, outer, {.period = 1}, options))
              : test::AnyStep(world, params, codec, adam, options);
      CHECK(strategy.step().applied);
      const double held = static_cast<double>(test::allocated_bytes - before) / static_cast<double>(w.size());
      CHECK_MESSAGE(held < budget.bytes_per_weight + 1, std::string(budget.spec));
    });
  }
}
