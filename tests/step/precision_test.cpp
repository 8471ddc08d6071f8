// Accumulation, clipping and loss scaling, alone and together.

#include "support/training.hpp"

using namespace test;

namespace {

const gw::StepResult good{.applied = true}, skipped{};
const gw::StepResult overflow{.grad_norm = gw::detail::not_a_number()};

}  // namespace

TEST_CASE("a dynamic loss scale halves on an overflow, doubles after a quiet spell, and fails at its floor") {
  gw::LossScale scale({.initial = 8, .growth_interval = 2, .floor = 2});
  Doubles values;
  for (const gw::StepResult& result : {good, overflow, good, skipped, good, overflow, overflow}) {
    scale.update(result);
    values.push_back(scale.value());
  }
  CHECK(values == Doubles{8, 4, 4, 4, 8, 4, 2});
  check_error([&] { scale.update(overflow); }, {"loss scale at 2, its floor"});

  gw::LossScale fixed({.initial = 128, .dynamic = false}), huge({.initial = 0x1p127, .growth_interval = 1});
  fixed.update(overflow);
  huge.update(good);
  CHECK((fixed.value() == 128 && huge.value() == 0x1p127));
  check_error<gw::InvalidArgument>([] { const gw::LossScale bad({.initial = 0}); },
                                   {"initial loss scale is 0"});
}

TEST_CASE("an Accumulator weighs batches by their samples, and keeps gradients that have gone") {
  Floats w(3), kept(1), passing(1);
  std::vector<gw::Half> half(1);
  gw::Parameters params;
  params.add("kept", std::span(w).first(1), kept);
  params.add("half", std::span(w).subspan(1, 1), half);
  const gw::Slot slot = params.add("passing", std::span(w).last(1), passing);
  {
    gw::Accumulator accumulator(params);
    kept[0] = passing[0] = 8;
    half[0] = gw::Half(60000);
    accumulator.add(3);
    kept[0] = 4;
    params.rebind(slot, std::span(w).last(1), {});
    accumulator.add(1);
    kept[0] = nan();
    accumulator.add(0);
    CHECK(accumulator.finish() == 4);
    CHECK((kept[0] == 7 && float{half[0]} == 60000 && params[slot].gradient.as<float>()[0] == 6));
    accumulator.add(2);
    CHECK((accumulator.finish() == 2 && params[slot].gradient.empty()));
  }
  Model<double> wide({1});
  gw::Accumulator accumulator(wide.params);
  for (const double gradient : {1 + 0x1p-40, 1.0}) {
    wide.fill_gradient(gradient);
    accumulator.add(1);
  }
  accumulator.finish();
  CHECK(wide.g[0] == 1 + 0x1p-41);
}

TEST_CASE(
    "accumulation, a changing loss scale, fp16 gradients, local clipping and feedback lose nothing "
    "together") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        constexpr std::size_t count = 200;
        const double limit = 12;  // Rank 0's gradient stays below it, and the others' do not.
        const auto batch_gradient = [](std::size_t rank, std::size_t batch) {
          Floats gradient = gradient_of(rank, batch, count);
          for (float& x : gradient) x = std::round(4 * x) * static_cast<float>(1 + rank) / 4;
          return gradient;
        };
        Model model({count});
        std::vector<gw::Half> narrow(count);
        model.params.rebind({0}, model.w, narrow);
        AnyStep dp(world, model.params, gw::parse_codec("topk:0.1"), gw::Sgd{.lr = 1},
                   {.local_clip_norm = limit});
        gw::Accumulator accumulator(model.params);
        gw::LossScale scale({.initial = 16384, .growth_interval = 2});
        Doubles expected(count);
        int applied = 0;
        for (std::size_t step = 0; step < 12; ++step) {
          for (std::size_t batch = 0; batch < 2; ++batch) {
            std::ranges::transform(batch_gradient(rank_of(world), 2 * step + batch), narrow.begin(),
                                   [&](float x) { return gw::Half(x * static_cast<float>(scale.value())); });
            accumulator.add(1 + 2 * batch);
          }
          const gw::StepResult result =
              dp.step({.samples = accumulator.finish(), .loss_scale = scale.value()});
          scale.update(result);
          applied += result.applied;
          for (std::size_t rank = 0; rank < 3 && result.applied; ++rank) {
            const Floats first = batch_gradient(rank, 2 * step), second = batch_gradient(rank, 2 * step + 1);
            Doubles own(count);
            for (std::size_t i = 0; i < count; ++i) own[i] = double{first[i] + 3 * second[i]} / 4;
            const double clip = std::min(1.0, limit / (norm_of(own) + 1e-6));
            for (std::size_t i = 0; i < count; ++i) expected[i] += clip * own[i] / 3;
          }
        }
        Floats all = model.state(dp, "residual");
        world.all_reduce(all, gw::Op::mean);
        for (std::size_t i = 0; i < count; ++i) all[i] -= model.w[i];
        CHECK(distance(all, expected) < 1e-4);
        CHECK((applied > 5 && applied < 11));
        check_error<gw::InvalidArgument>([&] { dp.begin(); }, {"local_clip_norm"});
      },
      three_ranks);
}

TEST_CASE("one rank's wish to stop reaches all with the step, which goes ahead") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({3});
        AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
        for (const bool overlap : {false, true}) {
          for (const bool stop : {true, false}) {
            if (overlap) dp.begin();
            CHECK(dp.step({.stop = stop && world.rank() == 1}).applied);
            CHECK(dp.stopping() == stop);
          }
        }
      },
      three_ranks);
}

TEST_CASE("floating buffers are averaged over the ranks that contribute, and constants keep their bits") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({1});
        Floats statistics{0, 0.1f, 1e-30f};
        std::vector<gw::BFloat16> narrow(1);
        std::array<int, 1> counter{};
        model.params.add_buffer("statistics", statistics);
        model.params.add_buffer("narrow", narrow);
        model.params.add_buffer("counter", counter);
        AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
        for (const int contributors : {3, 2}) {
          counter[0] = world.rank();
          narrow[0] = gw::BFloat16(statistics[0] = static_cast<float>(world.rank()));
          gw::average_buffers(dp, world.rank() < contributors);
          const float mean = contributors == 3 ? 1 : 0.5f;
          CHECK((statistics == Floats{mean, 0.1f, 1e-30f} && float{narrow[0]} == mean &&
                 counter[0] == world.rank()));
        }
      },
      three_ranks);
}

namespace {

/// Takes steps with a gradient of -1 from weights of `start`, and returns the weights.
template <class E>
Floats steps_without_masters(gw::AnyBackend& world, float start, float lr, int steps,
                             gw::SyncOptions options = {}, gw::Host host = {}) {
  std::vector<E> weights(40'003, E(start)), gradient(weights.size());
  gw::Parameters params(std::move(host));
  params.add("w", weights, gradient);
  options.master_weights = false;
  AnyStep dp(world, params, gw::Dense{}, gw::Sgd{.lr = lr}, options);
  for (int step = 0; step < steps; ++step) {
    std::ranges::fill(gradient, E(-1.0f));
    dp.step();
  }
  dp.visit_state([](const gw::State& state) { CHECK(state.name != "master"); });
  return {weights.begin(), weights.end()};
}

double mean_of(const Floats& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

TEST_CASE("without master weights, an update is rounded to one of its neighbours, and is right on average") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    const auto check = [&]<class E>(E /*type*/, float start, float spacing) {
      INFO("from ", start);
      const Floats once = steps_without_masters<E>(world, start, spacing / 8, 1);
      CHECK(std::ranges::count(once, start) + std::ranges::count(once, start + spacing) == std::ssize(once));
      CHECK((mean_of(once) - start) / spacing == doctest::Approx(0.125).epsilon(0.006));
      CHECK((mean_of(steps_without_masters<E>(world, start, spacing / 8, 16)) - start) / spacing ==
            doctest::Approx(2).epsilon(0.01));
      CHECK(steps_without_masters<E>(world, start, 0, 2) == Floats(once.size(), start));
    };
    check(gw::BFloat16(), 1, 0x1p-7f);
    check(gw::BFloat16(), -3, 0x1p-6f);
    check(gw::Half(), 1, 0x1p-10f);
    check(gw::Half(), -0x1p-19f, 0x1p-24f);
  });
}

TEST_CASE("those draws depend on neither ranks, sharding, threads nor instructions") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    gw::AnyBackend alone = world.split(world.rank());
    const Floats expected =
        steps_without_masters<gw::BFloat16>(alone, 1, 0x1p-9f, 3, {}, gw::Host(gw::Isa::portable));
    CHECK(steps_without_masters<gw::BFloat16>(world, 1, 0x1p-9f, 3) == expected);
    CHECK(steps_without_masters<gw::BFloat16>(world, 1, 0x1p-9f, 3, {.shard = false, .threads = 2}) ==
          expected);
  });
}

TEST_CASE(
    "skip_if sees the mean's norm before anything changes, and one rank's word skips the step for all") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    for (const char* spec : {"none", "topk:0.5"}) {
      Model model({4});
      Doubles seen;
      const auto is_spike = [&](double norm) {
        seen.push_back(norm);
        return norm > 10;
      };
      AnyStep dp(world, model.params, gw::parse_codec(spec), gw::Adam{});
      if (world.rank() == 1) dp.skip_if(is_spike);
      model.set_gradient({3, 4, 0, 0});
      CHECK(dp.step().applied);
      const auto before = std::pair(model.w, all_state(dp));
      model.set_gradient({30, 40, 0, 0});
      const gw::StepResult spike = dp.step();
      CHECK((!spike.applied && spike.grad_norm == 50 && dp.steps() == 1));
      CHECK((std::pair(model.w, all_state(dp)) == before));
      model.fill_gradient(nan());
      dp.step();
      if (world.rank() == 1) CHECK(seen == Doubles{5, 50});
    }
  });
}
