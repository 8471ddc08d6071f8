// The exchange beside backward.

#include <numeric>
#include <thread>

#include "support/codecs.hpp"
#include "support/model.hpp"

using namespace test;

namespace {

using Parallel = gw::DataParallel<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;
using Sync = gw::GradientSync<gw::AnyBackend, gw::AnyCodec>;

std::vector<std::size_t> sizes() { return {1, 3001, 0, 7, 300, 1200, 40, 2400}; }
constexpr gw::SyncOptions small_buckets{.clip_norm = 30, .bucket_bytes = 8000};

/// Two threads write the gradients, in an order of this rank's own. Until then they are NaN.
template <class Stepper>
void backward(Stepper& stepper, Model<>& model, const Floats& gradient, std::size_t seed) {
  std::vector<std::size_t> order(model.ranges.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937_64(seed));
  const auto every_other = [&](std::size_t first) {
    for (std::size_t i = first; i < order.size(); i += 2) {
      std::ranges::copy(model.ranges[order[i]].of(std::span(gradient)), model.gradient(order[i]).begin());
      if (i != 3) stepper.ready({order[i]});  // One is left to the step.
    }
  };
  std::thread second(every_other, 1);
  every_other(0);
  second.join();
}

std::size_t state_length(Parallel& dp) {
  std::size_t length = 0;
  dp.visit_state(
      [&](const gw::State& state) { length += state.name == "exp_avg" ? state.values.size() : 0; });
  return length;
}

}  // namespace

TEST_CASE("overlap gives the same bits, in any order of ready, and if only some ranks use it") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string spec :
             {"none", "quantize:4", "sign", "topk:0.1+fp16", "powersgd:2", "dgc:0.1"}) {
          INFO(spec);
          Model plain(sizes()), overlapped(sizes());
          Parallel expected(world, plain.params, gw::parse_codec(spec), gw::AdamW{}, small_buckets);
          Parallel dp(world, overlapped.params, gw::parse_codec(spec), gw::AdamW{}, small_buckets);
          for (std::size_t step = 0; step < 5; ++step) {
            const Floats gradient = gradient_of(rank_of(world), step, plain.g.size());
            const gw::StepOptions options{.samples = 2 + rank_of(world), .loss_scale = 4};
            plain.set_gradient(gradient);
            overlapped.fill_gradient(nan());
            const bool begins = step != 0 && (step != 2 || world.rank() == 0);
            if (begins) dp.begin(options);
            backward(dp, overlapped, gradient, 10 * step + rank_of(world));
            expected.optimizer().lr = dp.optimizer().lr = 0.1f / static_cast<float>(1 + step);
            const gw::StepResult result = begins ? dp.step() : dp.step(options);
            CHECK(result.applied);
            CHECK(result.grad_norm == expected.step(options).grad_norm);
            CHECK(same_bits(overlapped.w, plain.w));
          }
        }
      },
      {.sizes = {1, 3, 4}});
}

TEST_CASE("ranks on several hosts do not shard if their first step overlaps, and never stop sharding later") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::optional<bool> shard : {std::optional<bool>(), {true}, {false}}) {
          for (const bool at_once : {false, true}) {
            Model model({3 * 1600});
            Parallel dp(world, model.params, gw::Dense{}, gw::AdamW{}, {.shard = shard});
            const bool shards = shard.value_or(!at_once || world.local_size() == world.size());
            for (const bool overlaps : {at_once, true, false}) {
              if (overlaps) dp.begin();
              dp.step();
              CHECK(state_length(dp) == (shards ? 1600 : 4800));
            }
          }
        }
      },
      {.sizes = {3}});
}

TEST_CASE("16-bit weights keep their masters when sharding ends") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto train = [&](bool overlap) {
          std::vector<gw::BFloat16> w(100, gw::BFloat16(1.0f)), g(100);
          gw::Parameters params;
          params.add("w", w, g);
          Parallel dp(world, params, gw::Dense{}, gw::Sgd{.lr = 1e-3f, .momentum = 0.5f});
          for (int step = 0; step < 12; ++step) {
            std::ranges::fill(g, gw::BFloat16(0.5f));
            if (overlap && step >= 2) dp.begin();
            dp.step();
          }
          return Floats(w.begin(), w.end());
        };
        const Floats plain = train(false);
        CHECK(plain[0] < 1);
        CHECK(train(true) == plain);
      },
      {.sizes = {3}});
}

TEST_CASE("after begin, a gradient may come late or never, and a step may still be skipped") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Floats first(50, 1), second(50, 1), late(50);
        gw::Parameters params;
        const gw::Slot slot = params.add("first", first, {});
        params.add("second", second, {});
        Parallel dp(world, params, gw::TopK{1}, gw::Sgd{.lr = 1, .weight_decay = 0.5f});
        for (const bool skip : {true, false}) {
          const auto before = all_state(dp);
          dp.begin();
          std::ranges::fill(late, 4.0f);
          if (world.rank() == 1) params.rebind(slot, first, late);
          dp.ready(slot);
          CHECK(dp.step({.skip = skip && world.rank() == 0}).applied == !skip);
          CHECK((all_state(dp) == before) == skip);
          CHECK(first == Floats(50, skip ? 1 : -1.5f));
          CHECK(second == Floats(50, 1));
        }
        dp.begin({.samples = 0});
        CHECK(!dp.step().applied);
      },
      {.sizes = {2}});
}

TEST_CASE("a wrong call during a step is named, and the step goes on") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        using gw::InvalidArgument;
        Model model({10, 10});
        Parallel dp(world, model.params, gw::Dense{}, gw::Sgd{});
        dp.ready({0});
        dp.ready({0});
        dp.begin({.samples = 3, .loss_scale = 2});
        dp.ready({1});
        check_error<InvalidArgument>([&] { dp.ready({1}); }, {"twice", "\"t1\""});
        check_error<InvalidArgument>([&] { dp.ready({2}); }, {"no slot 2"});
        check_error<InvalidArgument>([&] { dp.begin(); }, {"begin was called after begin"});
        check_error<InvalidArgument>([&] { dp.broadcast_weights(); }, {"broadcast_weights was called after"});
        check_error<InvalidArgument>([&] { all_state(dp); }, {"visit_state was called after"});
        check_error<InvalidArgument>([&] { dp.step({.samples = 4}); }, {"another samples"});
        check_error<InvalidArgument>([&] { dp.step({.loss_scale = 4}); }, {"another loss_scale"});
        CHECK(dp.step({.samples = 3}).samples == 6);

        dp.begin();
        dp.optimizer().lr = 1 + static_cast<float>(world.rank());
        check_error<gw::Mismatch>([&] { dp.step(); }, {"rank 0 has lr 1", "rank 1 has lr 2"});
      },
      {.sizes = {2}});
}

TEST_CASE("a backward that throws ends the step on all ranks, without waiting for the deadline") {
  for (const bool peer_comes_later : {false, true}) {
    on_every_backend(
        [&](gw::AnyBackend& world) {
          Model model({5000, 5000});
          auto sync = std::make_unique<Sync>(world, model.params, gw::Dense{});
          if (world.rank() == 1) {
            sync->begin();
            sync->ready({1});
            if (!peer_comes_later)
              sync->ready({0});  // Then the exchange ends, and only the verdict is missing.
            std::this_thread::sleep_for(std::chrono::milliseconds(20));
            sync.reset();
          }
          if (peer_comes_later) world.barrier();
          if (world.rank() == 0)
            check_error<gw::PeerFailure>([&] { sync->average(); }, {"rank 1 destroyed its sync"});
        },
        {.sizes = {2}, .options = {.timeout = gw::Seconds(20)}, .built_in_only = true});
  }
}
