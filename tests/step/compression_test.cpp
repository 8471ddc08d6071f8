// Codecs that are more than a map from values to bytes, against their formulas in double.

#include <atomic>
#include <numeric>

#include "support/codecs.hpp"
#include "support/model.hpp"

using namespace test;

namespace {

using Sync = gw::GradientSync<gw::AnyBackend, gw::AnyCodec>;

constexpr std::size_t rows = 61, columns = 43;

/// A sum of `rank` outer products, each half as large as the one before.
Floats low_rank(std::size_t rank, std::uint64_t seed) {
  Floats matrix(rows * columns);
  for (std::size_t j = 0; j < rank; ++j) {
    const Floats left = normal(rows, 100 * seed + j), right = normal(columns, 50 + j);
    for (std::size_t i = 0; i < matrix.size(); ++i)
      matrix[i] += std::ldexp(left[i / columns] * right[i % columns], -static_cast<int>(j));
  }
  return matrix;
}

struct Matrix {
  Floats w = Floats(rows * columns), g = w;
  gw::Parameters<> params;

  Matrix() { params.add("t0", w, g, {rows, 1, columns}); }
  void set_gradient(const Floats& values) { std::ranges::copy(values, g.begin()); }
};

/// One rank of Deep Gradient Compression, as the paper has it.
struct PaperDgc {
  Doubles velocity, residual;

  Doubles send(const Floats& gradient, std::size_t k, double momentum, bool nesterov) {
    velocity.resize(gradient.size());
    residual.resize(gradient.size());
    Doubles sizes, sent(gradient.size());
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      const double g = gradient[i];
      velocity[i] = nesterov ? momentum * (velocity[i] + g) : momentum * velocity[i] + g;
      residual[i] += nesterov ? velocity[i] + g : velocity[i];
      sizes.push_back(std::abs(residual[i]));
    }
    std::sort(sizes.begin(), sizes.end());
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      if (std::abs(residual[i]) < sizes[sizes.size() - k]) continue;
      sent[i] = std::exchange(residual[i], 0);
      velocity[i] = 0;
    }
    return sent;
  }
};

}  // namespace

TEST_CASE("PowerSgd delivers a mean of its rank, or of a lower one, in one step and at any scale") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const auto& [rank, needed] : {std::pair{1, 1UL}, {4, 4UL}, {4, 1UL}, {6, 5UL}}) {
          for (const float size : {1.0f, 1e-30f, 1e30f}) {
            INFO("rank ", rank, " for ", needed, ", times ", size);
            Matrix model;
            Sync sync(world, model.params, gw::PowerSgd{rank});
            Floats mean = low_rank(needed, rank_of(world));
            for (float& value : mean) value *= size;
            model.set_gradient(mean);
            world.all_reduce(mean, gw::Op::mean);
            CHECK(sync.average().applied);
            CHECK(distance(model.g, mean) < 1e-3 * double{size});
            CHECK(same_on_all_ranks(world, model.g));
          }
        }
      },
      {.sizes = {1, 3}});
}

TEST_CASE("PowerSgd's warm start finds the best approximation, also after gradients of zero") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Matrix model;
        Sync sync(world, model.params, gw::PowerSgd{2}, {.feedback = false});
        CHECK(sync.average().applied);
        CHECK(distance(model.g, Floats(model.g.size())) == 0);
        Floats diagonal(model.g.size()), best = diagonal;
        for (std::size_t i = 0; i < columns; ++i) diagonal[i * (columns + 1)] = 1;
        diagonal[9 * (columns + 1)] = best[9 * (columns + 1)] = 4;
        diagonal[20 * (columns + 1)] = best[20 * (columns + 1)] = -3;
        for (int step = 0; step < 10; ++step) {
          model.set_gradient(diagonal);
          sync.average();
          if (step == 0) CHECK(distance(model.g, best) > 0.1);
        }
        CHECK(distance(model.g, best) < 1e-5);
      },
      {.sizes = {2}});
}

TEST_CASE("PowerSgd is exact during its dense steps, and warns if it has no matrix") {
  static std::atomic<int> warnings;
  const auto log = [](std::string_view line) {
    warnings += line.find("no matrix") != std::string_view::npos;
  };
  on_every_backend(
      [](gw::AnyBackend& world) {
        Matrix model;
        Sync sync(world, model.params, gw::PowerSgd{.rank = 1, .dense_steps = 2});
        for (std::size_t step = 0; step < 3; ++step) {
          model.set_gradient(gradient_of(rank_of(world), step, model.g.size()));
          sync.average();
          CHECK((distance(model.g, mean_gradient(size_of(world), step, model.g.size())) < 1e-6) ==
                (step < 2));
        }
        const int before = warnings;
        world.barrier();
        Model flat({1001});
        const Sync dense(world, flat.params, gw::PowerSgd{});
        CHECK(warnings > before);
      },
      {.sizes = {2}, .options = {.log = log}});
}

TEST_CASE("Dgc follows the paper through its warm-up") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const bool nesterov : {false, true}) {
          constexpr std::size_t count = 1000;
          constexpr std::array<std::size_t, 6> kept{465, 216, 100, 47, 22, 10};
          Model model({count});
          Sync sync(world, model.params,
                    gw::Dgc{.ratio = 0.01, .momentum = 0.5f, .nesterov = nesterov, .warm_up_steps = 10});
          std::vector<PaperDgc> ranks(size_of(world));
          for (std::size_t step = 0; step < 14; ++step) {
            Doubles mean(count);
            for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
              const Doubles sent = ranks[rank].send(gradient_of(rank, step, count),
                                                    kept[std::min(step / 2, 5UL)], 0.5, nesterov);
              for (std::size_t i = 0; i < count; ++i) mean[i] += sent[i] / static_cast<double>(ranks.size());
            }
            model.set_gradient(gradient_of(rank_of(world), step, count));
            const float loss_scale = std::ldexp(1.0f, 14 - static_cast<int>(step));
            for (float& value : model.g) value *= loss_scale;
            sync.average({.loss_scale = loss_scale});
            CHECK(distance(model.g, mean) < 1e-4);
          }
        }
      },
      {.sizes = {1, 4}});
}

TEST_CASE("under Dgc, momentum is applied once, also to dense tensors and to weight decay") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const bool nesterov : {false, true}) {
          const gw::AnyOptimizer sgd =
              gw::Sgd{.lr = 0.1f, .momentum = 0.9f, .weight_decay = 0.1f, .nesterov = nesterov};
          Model plain({300, 7}), corrected({300, 7});
          gw::DataParallel expected(world, plain.params, gw::AnyCodec(gw::Dense{}), sgd);
          gw::DataParallel dp(world, corrected.params, gw::AnyCodec(gw::Dgc{.nesterov = nesterov}), sgd,
                              {.dense_below = 301});
          for (std::size_t step = 0; step < 6; ++step) {
            plain.set_gradient(gradient_of(rank_of(world), step, 307));
            corrected.set_gradient(plain.g);
            expected.step({.samples = 1 + world.rank(), .loss_scale = 2});
            dp.step({.samples = 1 + world.rank(), .loss_scale = 2});
          }
          CHECK(distance(corrected.w, plain.w) < 1e-5);
        }
        Model model({10});
        check_error<gw::InvalidArgument>([&] { Sync(world, model.params, gw::Dgc{}, {.feedback = false}); },
                                         {"Dgc", "cannot be turned off"});
      },
      {.sizes = {3}});
}

TEST_CASE("a tensor without a gradient adds nothing to the norm, though Sign has no zero") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({8, 248});
        model.params.rebind({1}, model.weights(1), {});
        Sync sync(world, model.params, gw::Sign{});
        std::ranges::fill(model.gradient(0), 1.0f);
        const double norm = sync.average().grad_norm;
        CHECK(norm == doctest::Approx(norm_of({model.g.begin(), model.g.end()})));
      },
      {.sizes = {2}});
}

TEST_CASE("tensors below dense_below travel whole") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model model({99, 100});
        Sync sync(world, model.params, gw::TopK{0.01}, {.dense_below = 100});
        model.fill_gradient(1);
        sync.average();
        CHECK(std::ranges::count(model.gradient(0), 1.0f) == 99);
        CHECK(std::ranges::count(model.gradient(1), 1.0f) == 1);
      },
      {.sizes = {2}});
}

TEST_CASE("at any density, a sparse mean is that of what the ranks selected, and sends no more than Dense") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const std::size_t ranks = size_of(world), count = 300'007;  // More than one chunk.
        std::vector<Floats> gradients;
        for (std::size_t rank = 0; rank < ranks; ++rank) gradients.push_back(gradient_of(rank, 0, count));
        for (const float tau : {0.0f, 0.3f, 1.0f, 1.7f, 3.0f}) {
          INFO(tau);
          Model model({count});
          Sync sync(world, model.params, gw::Threshold{tau});
          model.set_gradient(gradients[rank_of(world)]);
          const std::uint64_t bytes = sync.average().bytes_sent;
          Doubles mean(count);
          for (const Floats& gradient : gradients) {
            for (std::size_t i = 0; i < count; ++i)
              mean[i] += std::abs(gradient[i]) >= tau ? double{gradient[i]} / static_cast<double>(ranks) : 0;
          }
          CHECK(distance(model.g, mean) < 1e-6);
          CHECK(same_on_all_ranks(world, model.g));
          CHECK(bytes <= (8 * count / ranks + 400) * (ranks - 1));
        }
      },
      {.sizes = {2, 7}, .over_tcp = false});
}

TEST_CASE("a block codec gives the same bits whether its chunks overlap on the way or not") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto mean = [](gw::AnyBackend& ranks) {
          Model model({1'700'000});  // More chunks than travel at once.
          Sync sync(ranks, model.params, gw::Sign{});
          const Floats pattern = gradient_of(rank_of(ranks), 0, 1009);
          for (std::size_t i = 0; i < model.g.size(); ++i) model.g[i] = pattern[i % pattern.size()];
          sync.average();
          return model.g;
        };
        Floats by_threads;
        gw::run_threads(2, [&](gw::AnyBackend& threads) {
          const Floats own = mean(threads);
          if (threads.rank() == 0) by_threads = own;
        });
        CHECK(same_bits(mean(world), by_threads));
      },
      {.sizes = {2}});
}

namespace {

/// `Dgc` without its warm-up, from what the manual offers a user's selector. It does not say what it keeps.
struct OwnDgc {
  gw::TopK top{0.01};

  [[nodiscard]] static gw::MomentumCorrection momentum_correction() { return {.momentum = 0.5f}; }
  [[nodiscard]] static OwnDgc at_step(std::int64_t step) { return {{step < 2 ? 0.1 : 0.01}}; }
  [[nodiscard]] std::size_t max_kept(std::size_t count) const { return top.max_kept(count); }
  std::size_t select(gw::Host& host, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    return top.select(host, values, indices, kept);
  }
};

/// Sends the mean of a matrix's rows.
struct MeanRow : gw::Bf16 {
  static constexpr bool feedback = true;
  static constexpr std::size_t rounds = 1;

  static std::size_t factor_length(gw::MatrixShape shape, std::size_t /*round*/) { return shape.columns; }
  static void find_factor(gw::Host& /*host*/, gw::MatrixShape shape, std::size_t /*round*/,
                          std::span<float> matrix, gw::Factors factors) {
    std::ranges::fill(factors[0], 0.0f);
    for (std::size_t i = 0; i < matrix.size(); ++i)
      factors[0][i % shape.columns] += matrix[i] / static_cast<float>(shape.rows);
  }
  static void expand(gw::Host& /*host*/, gw::MatrixShape shape, gw::Factors factors,
                     std::size_t /*first_row*/, std::span<float> some) {
    for (std::size_t i = 0; i < some.size(); ++i) some[i] = factors[0][i % shape.columns];
  }
};

}  // namespace

TEST_CASE("a user's selector gets momentum correction and a warm-up, as Dgc does") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    Model model({1000});
    Sync sync(world, model.params, OwnDgc{} | gw::Dense{});
    PaperDgc paper;
    for (std::size_t step = 0; step < 5; ++step) {
      model.set_gradient(gradient_of(0, step, 1000));
      sync.average();
      CHECK(distance(model.g, paper.send(gradient_of(0, step, 1000), step < 2 ? 100 : 10, 0.5, false)) <
            1e-4);
    }
  });
}

TEST_CASE("a user's codec for matrices has its factors averaged, and feedback keeps the rest") {
  gw::run_threads(3, [](gw::AnyBackend& world) {
    Matrix model;
    Sync sync(world, model.params, MeanRow{});
    model.set_gradient(gradient_of(rank_of(world), 0, rows * columns));
    sync.average();
    const Doubles mean = mean_gradient(3, 0, rows * columns);
    Doubles expected(mean.size());
    for (std::size_t i = 0; i < mean.size(); ++i) {
      for (std::size_t row = 0; row < rows; ++row) expected[i] += mean[row * columns + i % columns] / rows;
    }
    CHECK(distance(model.g, expected) < 1e-5);
    Floats all = model.g;
    sync.visit_state([&](const gw::State& state) {
      if (state.name == "residual")
        std::ranges::transform(all, state.values.as<float>(), all.begin(), std::plus());
    });
    CHECK(distance(all, gradient_of(rank_of(world), 0, rows * columns)) < 1e-5);
  });
}

namespace {

/// Keeps the first values, though it derives from a selector of the largest.
struct First : gw::TopK {
  std::size_t select(gw::Host& /*host*/, std::span<const float> values, std::span<std::uint32_t> indices,
                     std::span<float> kept) const {
    std::iota(indices.begin(), indices.end(), 0U);
    std::ranges::copy(values.first(kept.size()), kept.begin());
    return max_kept(values.size());
  }
};

struct StillDense : gw::Dense {};

}  // namespace

TEST_CASE("a codec that derives from a built-in one is used as it is") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Model model({3, 5});
    Floats apart(5, 2);
    model.params.rebind({1}, model.weights(1), apart);
    model.fill_gradient(1);
    gw::GradientSync(world, model.params, StillDense{}).average();
    CHECK((apart == Floats(5, 2) && model.g[0] == 1));
    gw::GradientSync(world, model.params, First{{0.25}}).average();
    CHECK((apart == Floats(5, 0) && model.g[1] == 1 && model.g[2] == 0));
  });
}

TEST_CASE("a selector that derives from a built-in one keeps its own select in second place of a chain") {
  const auto check = [](const auto& codec) {
    gw::run_threads(2, [&](gw::AnyBackend& world) {
      Model model({8});
      std::iota(model.g.begin(), model.g.end(), 1.0f);
      gw::GradientSync(world, model.params, codec).average();
      CHECK(Floats(model.g.begin(), model.g.end()) == Floats{0, 0, 0, 0, 5, 6, 0, 0});
    });
  };
  check(gw::TopK{0.5} | First{{0.5}});
  check(gw::AnyCodec(gw::Threshold{5} | First{{0.5}}));
}

TEST_CASE("a sparse mean is right when one rank's message is much longer than the others'") {
  gw::run_threads(8, [](gw::AnyBackend& world) {
    Model model({1'000'000});
    Sync sync(world, model.params, gw::Threshold{0.5f} | gw::Quantize<2>{});
    for (std::size_t i = 0; i < model.g.size() && world.rank() == 0; i += 1000) model.g[i] = 8;
    sync.average();
    CHECK((std::ranges::count(model.g, 1.0f) == 1000 && std::ranges::count(model.g, 0.0f) == 999'000));
  });
}

TEST_CASE("what a sparse message says of a tensor without a gradient is not in the norm") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Model model({100, 100'000});
    model.params.rebind({1}, model.weights(1), {});
    Sync sync(world, model.params, gw::TopK{0.01} | gw::Sign{});
    std::ranges::fill(model.gradient(0), 1.0f);
    const double norm = sync.average().grad_norm;
    CHECK(norm == doctest::Approx(norm_of({model.g.begin(), model.g.end()})));
  });
}
