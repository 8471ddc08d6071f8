#include "support/model.hpp"

using namespace test;

namespace {

using AnyParallel = gw::DataParallel<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;

/// Sends floats as they are, unless it is told to misbehave.
struct Unruly {
  bool throws = false;
  std::size_t extra_bytes = 0;

  static std::size_t max_bytes(std::size_t count) { return gw::Dense::max_bytes(count); }
  std::size_t encode(gw::Host& host, std::span<const float> values, std::span<std::byte> message,
                     std::uint64_t seed) const {
    if (throws) throw std::logic_error("the codec broke");
    return gw::Dense::encode(host, values, message, seed) + extra_bytes;
  }
  static void decode_add(gw::Host& host, std::span<const std::byte> message, float factor,
                         std::span<float> sums) {
    gw::Dense::decode_add(host, message, factor, sums);
  }
};

}  // namespace

TEST_CASE("ranks that disagree at construction all name both sides, and their world goes on") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const bool odd = world.rank() == 2;
        Floats a(6), b(6);
        const auto refuses = [&](const std::function<void(gw::Parameters<>&)>& add, const char* spec,
                                 gw::SyncOptions options, const std::string& words) {
          gw::Parameters params;
          params.add("first", a, {});
          add(params);
          check_error<gw::Mismatch>(
              [&] { const AnyParallel dp(world, params, gw::parse_codec(spec), gw::Sgd{}, options); },
              {words});
        };
        const auto nothing = [](gw::Parameters<>& /*params*/) {};
        refuses(
            [&](auto& p) {
              p.add(odd ? "fc2.bias" : "fc2.weight", b, {}, odd ? gw::Shape{6} : gw::Shape{2, 3});
            },
            "none", {},
            R"(disagree on parameter 1: rank 0 has "fc2.weight" [2, 3], rank 2 has "fc2.bias" [6].)");
        refuses(
            [&](auto& p) {
              if (odd) p.add("more", b, {});
            },
            "none", {}, R"(parameter 1: rank 0 has none, rank 2 has "more" [6])");
        refuses(
            [&](auto& p) {
              if (!odd) p.add_buffer("mean", b);
            },
            "none", {}, R"(buffer 0: rank 0 has "mean" [6], rank 2 has none)");
        refuses([&](auto& p) { p.add("b", b, {}, {}, {.decay = !odd}); }, "none", {},
                R"(rank 2 has "b" [6] without decay)");
        refuses(nothing, odd ? "topk:0.02" : "topk:0.01", {},
                R"(the codec: rank 0 has "topk:0.01", rank 2 has "topk:0.02")");
        refuses(nothing, odd ? "fp16" : "none", {}, R"(the codec: rank 0 has "none", rank 2 has "fp16")");
        refuses(nothing, "none", {.clip_norm = odd ? 2.0 : 1.0}, "clip_norm: rank 0 has 1, rank 2 has 2");
        refuses(nothing, "fp16", {.feedback = odd}, "feedback: rank 0 has it off, rank 2 has it on");
        world.barrier();
      },
      {.sizes = {3}});
}

TEST_CASE("optimizer settings that differ between ranks are an error before anything changes") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({10});
        model.fill_gradient(1);
        gw::DataParallel by_rate(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.5f});
        gw::DataParallel by_momentum(world, model.params, gw::Dense{},
                                     gw::Sgd{.momentum = world.rank() == 1 ? 0.8f : 0.9f});
        if (world.rank() == 1) by_rate.optimizer().lr = 0.25f;
        check_error<gw::Mismatch>([&] { by_rate.step(); }, {"rank 0 has lr 0.5, rank 1 has lr 0.25"});
        check_error<gw::Mismatch>([&] { by_momentum.step(); },
                                  {"rank 1 has that too, but computes another update"});
        gw::DataParallel by_bound(world, model.params, gw::AnyCodec(gw::Dense{}),
                                  gw::AnyOptimizer(gw::Lamb{.lower_bound = world.rank() == 1 ? 0.1f : 0.2f}));
        check_error<gw::Mismatch>([&] { by_bound.step(); }, {"computes another update"});
        CHECK(model.w == Floats(10, 0));
      },
      {.sizes = {2}});
}

TEST_CASE("a bad argument is named, and the next step works") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        using gw::InvalidArgument;
        Model model({10});
        const auto make = [&](auto codec, gw::Sgd sgd, gw::SyncOptions options) {
          const gw::DataParallel dp(world, model.params, codec, sgd, options);
        };
        check_error<InvalidArgument>([&] { make(gw::TopK{.ratio = 1.5}, {}, {}); }, {"ratio is 1.5"});
        check_error<InvalidArgument>([&] { make(gw::Dense{}, {.lr = -1}, {}); }, {"lr is -1"});
        check_error<InvalidArgument>([&] { make(gw::Dense{}, {}, {.clip_norm = -1}); }, {"clip_norm is -1"});
        check_error<InvalidArgument>([&] { make(gw::Dense{}, {}, {.bucket_bytes = 0}); },
                                     {"bucket_bytes is 0"});

        gw::DataParallel dp(world, model.params, gw::Dense{}, gw::Sgd{});
        check_error<InvalidArgument>([&] { dp.step({.samples = -3}); }, {"samples is -3"});
        check_error<InvalidArgument>([&] { dp.step({.loss_scale = 0}); }, {"loss_scale is 0"});
        dp.optimizer().lr = -0.5f;
        check_error<InvalidArgument>([&] { dp.step(); }, {"lr is -0.5"});
        dp.optimizer().lr = 0.5f;
        CHECK(dp.step().applied);

        model.params.add("tied", model.weights(0).subspan(5), {});
        check_error<InvalidArgument>([&] { dp.step(); }, {"added after the sync was made"});
        check_error<InvalidArgument>([&] { make(gw::Dense{}, {}, {}); },
                                     {R"("t0" shares memory with "tied")"});
      },
      {.sizes = {2}});
}

TEST_CASE("a codec that throws or overruns on one rank stops all, with its cause") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({10});
        gw::GradientSync throwing(world, model.params, Unruly{.throws = world.rank() == 1});
        gw::GradientSync overrunning(world, model.params, Unruly{.extra_bytes = world.rank() == 1 ? 4U : 0U});
        check_error<std::exception>([&] { throwing.average(); }, {"the codec broke"});
        check_error([&] { overrunning.average(); }, {"in 44 bytes, but its max_bytes says 40"});
      },
      {.sizes = {3}, .built_in_only = true});
}

TEST_CASE("a rank that leaves out a step is named") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({10});
        gw::DataParallel dp(world, model.params, gw::Dense{}, gw::Sgd{});
        dp.step();
        if (world.rank() == 0) check_error([&] { dp.step(); }, {"in step", "rank 1"});
      },
      {.sizes = {2}, .options = {.timeout = gw::Seconds(1)}});
}

TEST_CASE("tensors may swap their memory, and may not end up sharing it") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({10, 10});
        gw::GradientSync sync(world, model.params);
        model.params.rebind({0}, model.weights(0), model.gradient(1));
        check_error<gw::InvalidArgument>([&] { sync.average(); }, {"shares memory with"});
        model.params.rebind({1}, model.weights(1), model.gradient(0));
        CHECK(sync.average().applied);
      },
      {.sizes = {2}});
}

TEST_CASE("a chain does not call its codec when nothing is kept") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({10});
        gw::GradientSync sync(world, model.params, gw::Threshold{} | Unruly{.throws = true});
        CHECK(sync.average().applied);
      },
      {.sizes = {2}});
}

TEST_CASE("check_every names the first tensor in which a replica has drifted, before the update") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({5, 300, 7});
        const auto make = [&](int every) {
          return AnyParallel(world, model.params, gw::Dense{}, gw::Sgd{},
                             {.shard = false, .check_every = every, .check_weights = false});
        };
        check_error<gw::InvalidArgument>([&] { make(-1); }, {"check_every"});
        check_error<gw::Mismatch>([&] { make(world.rank()); }, {"check_every"});
        AnyParallel dp = make(2);
        const auto step = [&] {
          if (world.rank() == 1) dp.begin();
          model.fill_gradient(1);
          return dp.step();
        };
        for (int i = 0; i < 3; ++i) CHECK(step().applied);
        if (world.rank() == 2) model.weights(1).back() = model.weights(2).front() = 1;
        CHECK(step().applied);
        const Floats before = model.w;
        check_error<gw::Mismatch>([&] { step(); },
                                  {R"(the weights of "t1": rank 0 has hash)", "rank 2 has hash"});
        CHECK(model.w == before);
      },
      {.sizes = {3}});
}
