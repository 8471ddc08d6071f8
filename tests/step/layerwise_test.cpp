// Optimizers that need the norms of whole tensors, and tensors that are frozen.

#include "support/training.hpp"

using namespace test;

namespace {

/// One tensor in double.
struct Reference {
  Doubles w, m = Doubles(w.size()), v = m;

  void step(const gw::Lamb& o, const Doubles& g, double /*clip*/, int t, bool decay) {
    const double beta1 = o.betas[0], beta2 = o.betas[1];
    Doubles u(w.size());
    for (std::size_t i = 0; i < w.size(); ++i) {
      m[i] = beta1 * m[i] + (1 - beta1) * g[i];
      v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i];
      u[i] = m[i] / (1 - std::pow(beta1, t)) / (std::sqrt(v[i] / (1 - std::pow(beta2, t))) + double{o.eps}) +
             (decay ? double{o.weight_decay} * w[i] : 0);
    }
    const double norm = std::min(norm_of(w), double{o.upper_bound}),
                 ratio = norm == 0 ? 1 : norm / norm_of(u);
    for (std::size_t i = 0; i < w.size(); ++i) w[i] -= double{o.lr} * ratio * u[i];
  }

  void step(const gw::Lars& o, const Doubles& g, double clip, int /*t*/, bool decay) {
    const double below = norm_of(g) / clip + double{o.weight_decay} * norm_of(w) + double{o.eps};
    descend(o, decay && norm_of(w) > 0 ? double{o.eta} * norm_of(w) / below : 1, g, decay);
  }

  void step(const gw::LbSgd& o, const Doubles& g, double clip, int /*t*/, bool decay) {
    const double squares = std::pow(norm_of(w), 2);
    const double below =
        std::pow(norm_of(g) / clip, 2) + (decay ? double{o.weight_decay} * squares : 0) + 1e-18;
    descend(o, std::clamp(std::sqrt(squares / below), 0.01, 100.0), g, decay);
  }

  void descend(const auto& o, double ratio, const Doubles& g, bool decay) {
    for (std::size_t i = 0; i < w.size(); ++i) {
      m[i] = double{o.momentum} * m[i] +
             double{o.lr} * ratio * (g[i] + (decay ? double{o.weight_decay} * w[i] : 0));
      w[i] -= m[i];
    }
  }
};

/// A tensor that travels alone, one of zeros, and a bias.
template <gw::Optimizer O>
void check_layerwise(gw::AnyBackend& world, const O& optimizer) {
  const std::array<gw::detail::Range, 3> ranges{{{0, 700}, {700, 750}, {750, 757}}};
  Floats first = normal(757, 1);
  std::ranges::fill(ranges[1].of(std::span(first)), 0.0f);
  std::array<Floats, 2> results;
  for (const bool shard : {false, true}) {
    Floats &w = results.at(shard) = first, g(757);
    gw::Parameters params;
    for (std::size_t i = 0; i < 3; ++i)
      params.add(gw::detail::text("t", i), ranges.at(i).of(std::span(w)), ranges.at(i).of(std::span(g)),
                 {.decay = i < 2});
    AnyStep dp(world, params, gw::Dense{}, optimizer, {.clip_norm = 5, .bucket_bytes = 4096, .shard = shard});
    for (std::size_t step = 0; step < 5; ++step) {
      std::ranges::copy(gradient_of(rank_of(world), step, 757), g.begin());
      dp.step();
    }
  }
  Doubles expected;
  for (const gw::detail::Range range : ranges) {
    Reference reference{Doubles(&first[range.begin], &first[range.begin] + range.size())};
    for (std::size_t step = 0; step < 5; ++step) {
      Doubles mean = mean_gradient(size_of(world), step, 757);
      const double clip = 5 / (norm_of(mean) + 1e-6);
      for (double& x : mean) x *= clip;
      reference.step(optimizer, Doubles(&mean[range.begin], &mean[range.begin] + range.size()), clip,
                     static_cast<int>(step) + 1, range.end < 757);
    }
    expected.insert(expected.end(), reference.w.begin(), reference.w.end());
  }
  CHECK(distance(results[1], expected) < 1e-5);
  CHECK(distance(first, expected) > 1e-2);
  CHECK(same_bits(results[0], results[1]));
  CHECK(same_on_all_ranks(world, results[1]));
}

}  // namespace

TEST_CASE("Lamb, Lars and LbSgd follow their formulas, with the same bits whether sharded or not") {
  on_every_backend([](gw::AnyBackend& world) {
    check_layerwise(world, gw::Lamb{.lr = 0.02f, .eps = 1e-3f, .weight_decay = 0.1f, .upper_bound = 10});
    check_layerwise(world, gw::Lars{.momentum = 0.9f, .eta = 0.1f, .weight_decay = 0.1f});
    check_layerwise(world, gw::LbSgd{.momentum = 0.9f, .weight_decay = 0.1f});
  });
}

TEST_CASE("a frozen tensor is not sent, updated or counted, and has no state") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const char* spec : {"none", "topk:0.5"}) {
          Model plain({100}), model({100});
          Floats frozen(5000, 1), poison(5000, nan());
          model.params.add("frozen", frozen, poison, {.frozen = true});
          const gw::Slot bare = model.params.add("bare", std::span(plain.w).first(0), {}, {.frozen = true});
          AnyStep alone(world, plain.params, gw::parse_codec(spec), gw::AdamW{}),
              dp(world, model.params, gw::parse_codec(spec), gw::AdamW{});
          plain.fill_gradient(1);
          model.fill_gradient(1);
          const gw::StepResult expected = alone.step(), result = dp.step();
          CHECK((result.applied && result.grad_norm == expected.grad_norm &&
                 result.bytes_sent == expected.bytes_sent));
          CHECK((model.w == plain.w && frozen == Floats(5000, 1) && all_state(dp) == all_state(alone)));
          dp.begin();
          dp.ready(bare);
          CHECK(dp.step().applied);
        }
      },
      three_ranks);
}
