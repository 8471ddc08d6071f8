#include "support/codecs.hpp"
#include "support/model.hpp"

using namespace test;

namespace {

using AnyParallel = gw::DataParallel<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;
static_assert(gw::Strategy<AnyParallel>);

const std::vector<std::size_t>& sizes() {
  static const std::vector<std::size_t> list{1, 3001, 0, 7, 100, 1200};
  return list;
}
constexpr gw::SyncOptions small_buckets{.bucket_bytes = 8000};
constexpr gw::Sgd momentum_sgd{.lr = 0.1f, .momentum = 0.9f};

/// Ten steps on the loss |w - x|^2 / 2, for seven samples x per step, of which this rank takes its share.
template <class T, class O>
std::vector<T> fit(gw::AnyBackend& world, const O& optimizer) {
  Model<T> model(sizes());
  gw::DataParallel dp(world, model.params, gw::Dense{}, optimizer, {.clip_norm = 20, .bucket_bytes = 8000});
  for (std::size_t step = 0; step < 10; ++step) {
    const gw::detail::Range share = gw::detail::Partition{7, world.size()}[world.rank()];
    model.fill_gradient(0);
    for (std::size_t sample = share.begin; sample < share.end; ++sample) {
      const Floats x = gradient_of(sample, step, model.g.size());
      for (std::size_t i = 0; i < x.size(); ++i)
        model.g[i] += (model.w[i] - static_cast<T>(x[i])) / static_cast<T>(share.size());
    }
    CHECK(dp.step({.samples = share.size()}).applied);
  }
  return model.w;
}

}  // namespace

TEST_CASE(
    "under top-k, Adam keeps only the momentum that feedback has not given, and shortens steps that lag "
    "more") {
  struct Case {
    double ratio;
    gw::SyncOptions sync;
    float beta, rate;
  };
  gw::run_threads(2, [](gw::AnyBackend& world) {
    for (const Case& each : {Case{1, {}, 0.9f, 1},
                             {0.5, {}, 8.0f / 9, 1},
                             {1.0 / 160, {}, 0, 0.5f},
                             {1.0 / 160, {.correct_lag = false}, 0.9f, 1},
                             {1.0 / 160, {.feedback = false}, 0.9f, 1},
                             {1.0 / 160, {.dense_below = 9999}, 0.9f, 1},
                             {0.5, {.residual_decay = 0.5f}, 26.0f / 29, 1}}) {
      INFO(each.ratio, ", beta ", each.beta);
      test::Model ours({3200}), plain({3200});
      gw::SyncOptions untold = each.sync;
      untold.correct_lag = false;
      AnyParallel corrected(world, ours.params, gw::TopK{each.ratio}, gw::Adam{.lr = 0.125f}, each.sync);
      AnyParallel by_hand(world, plain.params, gw::TopK{each.ratio},
                          gw::Adam{.lr = 0.125f * each.rate, .betas = {each.beta, 0.999f}}, untold);
      for (std::size_t step = 0; step < 5; ++step) {
        for (auto* model : {&ours, &plain})
          model->set_gradient(test::gradient_of(test::rank_of(world), step, 3200));
        corrected.step();
        by_hand.step();
      }
      CHECK(test::distance(ours.w, plain.w) < 1e-4);
    }
  });
}

TEST_CASE("under a threshold, Adam goes by the share that the ranks have sent in that step") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    test::Model model({3200});
    AnyParallel dp(world, model.params, gw::Threshold{1}, gw::Adam{.lr = 1});
    model.fill_gradient(0);
    std::fill_n(model.g.begin(), world.rank() == 0 ? 10 : 30, 4.0f);
    const float before = model.w[0];
    dp.step();
    CHECK(model.w[0] - before == doctest::Approx(-0.5));  // The fourth root of 10 times 40 / 6400.
  });
}

TEST_CASE("N ranks with Dense match one rank with the N-fold batch") {
  on_every_backend([](gw::AnyBackend& world) {
    gw::AnyBackend alone = world.split(world.rank());
    const gw::AdamW adamw{.lr = 0.01f, .eps = 1e-3f};
    CHECK(distance(fit<float>(world, momentum_sgd), fit<float>(alone, momentum_sgd)) < 1e-6);
    CHECK(distance(fit<float>(world, adamw), fit<float>(alone, adamw)) < 2e-6);
    CHECK(distance(fit<double>(world, momentum_sgd), fit<double>(alone, momentum_sgd)) < 1e-14);
  });
}

TEST_CASE("a step equals averaging and then updating, and no rank drifts") {
  on_every_backend([](gw::AnyBackend& world) {
    for (const std::string& spec : codecs_of_syncs()) {
      INFO(spec);
      const double momentum = spec.starts_with("dgc") ? 0 : 0.9;  // Its mean has that already.
      Model fused(sizes()), split(sizes());
      AnyParallel dp(world, fused.params, gw::parse_codec(spec), momentum_sgd, small_buckets);
      gw::GradientSync sync(world, split.params, gw::parse_codec(spec), small_buckets);
      Doubles w(fused.w.size()), velocity = w;
      for (std::size_t step = 0; step < 3; ++step) {
        for (Model<>* model : {&fused, &split})
          model->set_gradient(gradient_of(rank_of(world), step, w.size()));
        CHECK(dp.step().grad_norm == sync.average().grad_norm);
        for (std::size_t i = 0; i < w.size(); ++i) {
          velocity[i] = momentum * velocity[i] + double{split.g[i]};
          w[i] -= 0.1 * velocity[i];
        }
      }
      CHECK(distance(fused.w, w) < 2e-6);
      CHECK(same_on_all_ranks(world, fused.w));
    }
  });
}

TEST_CASE("construction and broadcast_weights copy rank 0's weights and buffers") {
  on_every_backend([](gw::AnyBackend& world) {
    Model model({20'000, 3});
    std::vector<std::int64_t> counter(1);
    model.params.add_buffer("batches", counter);
    const auto scramble = [&](std::size_t round) {
      std::ranges::copy(gradient_of(rank_of(world), round, 20'003), model.w.begin());
      counter[0] = 7 + world.rank();
    };
    scramble(0);
    gw::DataParallel dp(world, model.params, gw::Dense{}, gw::Sgd{});
    CHECK((model.w == gradient_of(0, 0, 20'003) && counter[0] == 7));
    scramble(1);
    dp.broadcast_weights();
    CHECK((model.w == gradient_of(0, 1, 20'003) && counter[0] == 7));
  });
}

TEST_CASE("clipping with a sharded update uses the norm of the whole mean") {
  on_every_backend([](gw::AnyBackend& world) {
    Model model(sizes());
    gw::DataParallel dp(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1},
                        {.clip_norm = 1, .bucket_bytes = 8000});
    Doubles expected = mean_gradient(size_of(world), 0, model.g.size());
    const double norm = norm_of(expected);
    for (double& value : expected) value /= -norm;
    model.set_gradient(gradient_of(rank_of(world), 0, model.g.size()));
    CHECK(dp.step().grad_norm == doctest::Approx(norm).epsilon(1e-6));
    CHECK(distance(model.w, expected) < 1e-7);
  });
}

TEST_CASE("each dense moment is kept by just one rank") {
  on_every_backend([](gw::AnyBackend& world) {
    Model model(sizes());
    gw::DataParallel dp(world, model.params, gw::Dense{}, momentum_sgd, small_buckets);
    model.fill_gradient(1);
    dp.step();
    Floats momentum = model.state(dp, "momentum");
    world.all_reduce(momentum);
    CHECK(distance(momentum, Floats(momentum.size(), 1)) < 1e-6);
  });
}

TEST_CASE("steps that are not applied leave no trace in the run") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string& spec : codecs_of_syncs()) {
          INFO(spec);
          Model smooth(sizes()), bumpy(sizes());
          AnyParallel first(world, smooth.params, gw::parse_codec(spec), gw::AdamW{}, small_buckets);
          AnyParallel second(world, bumpy.params, gw::parse_codec(spec), gw::AdamW{}, small_buckets);
          for (std::size_t step = 0; step < 3; ++step) {
            bumpy.fill_gradient(1);
            if (world.rank() == 1) bumpy.g[1000 * step] = nan();
            CHECK(!second.step().applied);
            CHECK(!second.step({.skip = world.rank() == 0}).applied);
            CHECK(!second.step({.samples = 0}).applied);
            for (Model<>* model : {&smooth, &bumpy})
              model->set_gradient(gradient_of(rank_of(world), step, model->g.size()));
            CHECK((first.step().applied && second.step().applied));
          }
          CHECK(same_bits(smooth.w, bumpy.w));
          CHECK(all_state(first) == all_state(second));
        }
      },
      {.sizes = {3}});
}

TEST_CASE("a missing gradient counts as zeros, and a tensor with none on any rank sits the step out") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string& spec : codecs_of_syncs()) {
          INFO(spec);
          const std::vector<std::size_t> with_matrices{1, 3001, 0, 7, 400, 1200};
          Model missing(with_matrices), zeros(with_matrices);
          AnyParallel first(world, missing.params, gw::parse_codec(spec), gw::AdamW{}, small_buckets);
          AnyParallel second(world, zeros.params, gw::parse_codec(spec), gw::AdamW{}, small_buckets);
          for (Model<>* model : {&missing, &zeros})
            model->set_gradient(gradient_of(rank_of(world), 0, model->g.size()));
          const std::size_t lacking = std::array{1UL, 4UL, 5UL}[rank_of(world)];
          missing.params.rebind({lacking}, missing.weights(lacking), {});
          std::ranges::fill(zeros.gradient(lacking), 0.0f);
          CHECK((first.step().applied && second.step().applied));
          CHECK(same_bits(missing.w, zeros.w));

          // A bucket of its own, and a member of a shared one.
          for (const std::size_t i : {1UL, 4UL}) missing.params.rebind({i}, missing.weights(i), {});
          const auto snapshot = [&](std::size_t i) {
            Floats values;
            for (const Floats& all :
                 {missing.w, missing.state(first, "residual"), missing.state(first, "velocity"),
                  missing.state(first, "basis"), missing.state(first, "exp_avg")}) {
              std::ranges::copy(missing.ranges[i].of(std::span(all)), std::back_inserter(values));
            }
            return values;
          };
          const std::array before{snapshot(1), snapshot(4), snapshot(5)};
          missing.fill_gradient(3);
          CHECK(first.step().applied);
          CHECK((snapshot(1) == before[0] && snapshot(4) == before[1] && snapshot(5) != before[2]));
          first.visit_state([](const gw::State& state) {
            if (state.name == "step" && !state.tensor.empty() && state.tensor != "t2") {
              CHECK(state.values.as<std::int64_t>()[0] ==
                    (state.tensor == "t1" || state.tensor == "t4" ? 1 : 2));
            }
          });
        }
      },
      {.sizes = {3}});
}

TEST_CASE("settings change between steps, and tensors have their own") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Floats big(100, 1), big_grad(100), bias(2, 1), bias_grad(2);
        gw::Parameters params;
        params.add("big", big, big_grad);
        params.add("bias", bias, bias_grad, {}, {.lr_scale = 2, .decay = false, .compress = false});
        gw::DataParallel dp(world, params, gw::Threshold{.tau = 10}, gw::Sgd{.lr = 0.25f, .weight_decay = 1});
        bias_grad = {1, 1};
        dp.step();
        CHECK((big[0] == 0.75f && bias[0] == 0.5f));
        dp.optimizer().lr = 0.5f;
        dp.optimizer().momentum = 0.5f;
        for (int step = 0; step < 2; ++step) {
          bias_grad[0] = bias_grad[1] = 1;
          dp.step();
        }
        CHECK(bias[1] == 0.5f - 1 - 1.5f);
      },
      {.sizes = {1, 2}});
}

TEST_CASE("16-bit tensors mix with floats, and master weights add up what they could not") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const char* spec : {"none", "fp16", "topk:1"}) {
          std::vector<gw::BFloat16> big(1000, gw::BFloat16(1));
          std::vector<gw::Half> big_grad(1000), small(9, gw::Half(1));
          Floats small_grad(9);
          gw::Parameters params;
          params.add("big", big, big_grad);
          params.add("small", small, small_grad);
          AnyParallel dp(world, params, gw::parse_codec(spec), gw::Sgd{.lr = 0x1p-13f}, small_buckets);
          const auto run = [&] {
            for (int step = 0; step < 64; ++step) {
              std::ranges::fill(big_grad, gw::Half(1024));
              std::ranges::fill(small_grad, 1024.0f);
              dp.step({.loss_scale = 1024});
            }
          };
          run();
          CHECK((distance(big, Floats(1000, 1 - 0x1p-7f)) == 0 &&
                 distance(small, Floats(9, 1 - 0x1p-7f)) == 0));
          std::ranges::fill(big, gw::BFloat16(0.5f));
          dp.broadcast_weights();
          run();
          CHECK(distance(big, Floats(1000, 0.5f - 0x1p-7f)) == 0);
        }
      },
      {.sizes = {1, 3}});
}

TEST_CASE("doubles go through codecs too") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const char* spec : {"fp16", "topk:1"}) {
          Model<double> model(sizes());
          gw::DataParallel dp(world, model.params, gw::parse_codec(spec), gw::Sgd{.lr = 1}, small_buckets);
          model.set_gradient(gradient_of(rank_of(world), 0, model.g.size()));
          dp.step();
          for (double& value : model.w) value = -value;
          CHECK(distance(model.w, mean_gradient(3, 0, model.w.size())) < 0.005);
        }
      },
      {.sizes = {3}});
}

TEST_CASE("ranks on different instruction sets settle on one, say so, and do not drift" *
          doctest::skip(gw::best_isa() == gw::Isa::portable)) {
  static std::atomic<int> warnings;
  on_every_backend(
      [](gw::AnyBackend& world) {
        const int before = warnings;
        Model model(sizes(), gw::Host(world.rank() == 1 ? gw::Isa::portable : gw::best_isa()));
        AnyParallel dp(world, model.params, gw::Fp16{}, gw::AdamW{});
        for (std::size_t step = 0; step < 5; ++step) {
          model.set_gradient(gradient_of(rank_of(world), step, model.g.size()));
          dp.step();
        }
        CHECK(same_on_all_ranks(world, model.w));
        if (world.rank() == 0) CHECK(warnings == before + 1);
      },
      {.sizes = {2}, .options = {.log = [](std::string_view words) {
                       warnings += words.ends_with("because rank 1 runs portable.");
                     }}});
}

TEST_CASE("gradients that lie apart give the weights of those that lie end to end") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model flat({30, 50, 21}), reversed({30, 50, 21});
        flat.set_gradient(gradient_of(rank_of(world), 0, 101));
        for (std::size_t i = 0; i < 3; ++i) {
          const auto place = std::span(reversed.g).subspan(101 - flat.ranges[i].end, flat.ranges[i].size());
          std::ranges::copy(flat.gradient(i), place.begin());
          reversed.params.rebind({i}, reversed.weights(i), place);
        }
        for (Model<>* model : {&flat, &reversed})
          gw::DataParallel(world, model->params, gw::parse_codec("none"), gw::AnyOptimizer(gw::Sgd{})).step();
        CHECK(flat.w != Floats(101));
        CHECK(same_bits(flat.w, reversed.w));
      },
      {.sizes = {3}});
}
