// The promises, on seeded random shapes, codec chains and awkward values.

#include <limits>

#include "support/awkward.hpp"
#include "support/model.hpp"

using namespace test;

namespace {

constexpr float largest_value = std::numeric_limits<float>::max();

/// All ranks draw the same.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  std::vector<std::size_t> sizes() {
    std::vector<std::size_t> list{1 + below(40)};
    for (std::size_t more = below(5); more > 0; --more)
      list.push_back(one_of<std::size_t>({0, 1, below(10), 20 * below(60), 255 + below(3), below(3000)}));
    return list;
  }

  std::string spec() {
    if (below(8) == 0) return gw::detail::text("powersgd:", 1 + below(3));
    std::string chain;
    for (std::size_t selectors = below(3); selectors > 0; --selectors)
      chain +=
          one_of({"topk:0.001+", "topk:0.3+", "topk:1+", "threshold:0+", "threshold:1+", "threshold:1e30+"});
    return chain + one_of({"none", "fp16", "bf16", "quantize:8", "quantize:4", "quantize:2", "sign"});
  }

  /// Its largest magnitude is 0 or `peak`.
  Floats gradient(std::size_t count, float peak) {
    const std::map<std::string, Floats> inputs = awkward_inputs(count);
    Floats values = std::next(inputs.begin(), static_cast<int>(below(inputs.size())))->second;
    std::ranges::rotate(values, values.begin() + static_cast<int>(below(2) * below(count)));
    const double largest = distance(values, Floats(count));
    for (float& value : values)
      value = largest == 0 ? 0 : static_cast<float>(double{value} / largest * double{peak});
    return values;
  }

 private:
  std::mt19937_64 random_;
};

void check_promises(gw::AnyBackend& world, std::uint64_t seed) {
  Dice dice(seed);
  Model model(dice.sizes());
  const std::size_t count = model.g.size();
  const std::string spec = dice.spec();
  const float peak = dice.one_of({1e-42f, 1e-37f, 1e-20f, 1.0f, 3.0f, 7e4f, 1e20f, 1e34f, largest_value});
  INFO("seed ", seed, ", ", spec, ", values up to ", peak);
  gw::GradientSync sync(world, model.params, gw::parse_codec(spec),
                        {.seed = seed, .bucket_bytes = dice.one_of({1, 5000, 1 << 20}), .feedback = true});

  Doubles owed(count);
  for (int step = 0; step < 3; ++step) {
    Doubles mean(count);
    for (int rank = 0; rank < world.size(); ++rank) {
      const Floats gradient = dice.gradient(count, peak);
      if (rank == world.rank()) model.set_gradient(gradient);
      for (std::size_t i = 0; i < count; ++i) mean[i] += double{gradient[i]} / world.size();
    }
    const std::vector<std::byte> before = all_state(sync);
    const bool applied = sync.average().applied;
    CHECK(same_on_all_ranks(world, model.g));
    CHECK(same_on_all_ranks(world, std::vector<int>{applied}));
    CHECK((applied || peak == largest_value));  // Only then can float itself overflow.
    if (!applied) CHECK(all_state(sync) == before);
    for (std::size_t i = 0; i < count && applied; ++i) owed[i] += mean[i] - double{model.g[i]};
  }
  const Floats own = model.state(sync, "residual");
  Doubles residual(own.begin(), own.end());
  world.all_reduce(residual, gw::Op::mean);
  // Below the smallest normal float, values may be flushed to zero.
  CHECK(distance(residual, owed) <= 1e-5 * double{peak} + 2e-37);
}

}  // namespace

TEST_CASE("on random cases, ranks get the same bits, finite stays finite, and nothing is lost") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (std::uint64_t seed = 0; seed < 25; ++seed) check_promises(world, 1000 * size_of(world) + seed);
      },
      {.built_in_only = true, .over_tcp = false});
}

TEST_CASE("so it is on many more" * doctest::test_suite("soak")) {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (std::uint64_t seed = 25; seed < 500; ++seed) check_promises(world, 1000 * size_of(world) + seed);
      },
      {.sizes = {1, 2, 3, 4, 5, 6, 7}, .built_in_only = true, .over_tcp = false});
}

TEST_CASE(
    "all ranks skip a step of PowerSgd whose residual overflows, though their votes have left by then") {
  const auto rank = [](gw::AnyBackend& world) {
    Model model({400});
    gw::GradientSync sync(world, model.params, gw::PowerSgd{.rank = 1}, {.dense_below = 0});
    const auto check_skipped = [&] {
      const std::vector<std::byte> before = all_state(sync);
      CHECK_FALSE(sync.average().applied);
      CHECK(all_state(sync) == before);
      model.fill_gradient(0);
    };
    // The first elements cancel. The factors have a value in their place, and so one rank's residual
    // overflows.
    model.g[0] = std::array{largest_value, -largest_value, 0.0f}[rank_of(world)];
    model.g[1] = model.g[20] = model.g[21] = 1e36f;
    check_skipped();

    // Every 320th step takes the mean of the residuals, and here their sum overflows.
    for (int step = 1; step < 320; ++step) CHECK(sync.average().applied);
    for (std::size_t row = 0; row < 20; ++row) model.g[21 * row] = 1.3e38f;
    check_skipped();
    CHECK(sync.average().applied);
  };
  on_every_backend(rank, {.sizes = {3}, .built_in_only = true});
}
