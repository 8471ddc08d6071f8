// Each kind of fault, in each transfer of a short run of each strategy: no hang, and no wrong result.

#include <iostream>

#include "support/faulty_backend.hpp"
#include "support/strategies.hpp"

using namespace test;

namespace {

constexpr int ranks = 4, steps = 3;

struct Recipe {
  const char* name;
  bool repeats;  ///< Its weights do not depend on timing.
  gw::AnyStrategy (*make)(gw::AnyBackend&, gw::Parameters<>&);
  bool overlaps = false;
};

constexpr gw::Sgd sgd{.lr = 0.25f, .momentum = 0.5f};

gw::AnyStrategy data_parallel(gw::AnyBackend& world, gw::Parameters<>& params, const char* codec) {
  return AnyStep(world, params, gw::parse_codec(codec), sgd, {.bucket_bytes = 4000});
}

template <bool Asynchronous>
gw::AnyStrategy server(gw::AnyBackend& world, gw::Parameters<>& params) {
  return AnyServer(world, params, gw::Dense{}, sgd, {.servers = 2, .asynchronous = Asynchronous});
}

template <bool Asynchronous>
gw::AnyStrategy elastic(gw::AnyBackend& world, gw::Parameters<>& params) {
  return AnyElastic(world, params, gw::Dense{}, sgd, {.asynchronous = Asynchronous, .period = 2});
}

using World = gw::AnyBackend&;
using Params = gw::Parameters<>&;

constexpr std::array<Recipe, 10> recipes{
    {{"dense", true, [](World world, Params params) { return data_parallel(world, params, "none"); }},
     {"blocks", true, [](World world, Params params) { return data_parallel(world, params, "quantize:8"); }},
     {"sparse, with overlap", true,
      [](World world, Params params) { return data_parallel(world, params, "topk:0.3"); }, true},
     {"low rank", true,
      [](World world, Params params) { return data_parallel(world, params, "powersgd:2"); }},
     {"local SGD", true,
      [](World world, Params params) -> gw::AnyStrategy {
        return AnyLocal(world, params, gw::Fp16{}, sgd, gw::Sgd{.lr = 1}, {.period = 2, .warm_up_steps = 1});
      }},
     {"DiLoCo, delayed and in fragments", true,
      [](World world, Params params) -> gw::AnyStrategy {
        return AnyLocal(world, params, gw::TwoBit{}, sgd, sgd, {.period = 2, .delay = 1, .fragments = 2});
      }},
     {"server", true, server<false>},
     {"asynchronous server", false, server<true>},
     {"elastic", true, elastic<false>},
     {"asynchronous elastic", false, elastic<true>}}};

/// What one rank saw.
struct Outcome {
  std::vector<Floats> weights;  ///< After each call that returned.
  std::string error;
};

/// Whatever the timing, every weight stays this multiple of the first: powers of two change no rounding.
float multiple(std::size_t i) { return static_cast<float>(1U << (i % 7)); }

Outcome train(const Recipe& recipe, gw::AnyBackend& world, Saboteur& saboteur) {
  Outcome outcome;
  Model model({2000, 3, 600});
  gw::AnyBackend faulty = faulty_backend(world, saboteur);
  try {
    gw::AnyStrategy strategy = recipe.make(faulty, model.params);
    if (served(strategy)) return outcome;
    for (std::size_t step = 0; step < steps; ++step) {
      if (recipe.overlaps) strategy.begin();
      const Floats noise = gradient_of(rank_of(world), step, model.g.size());
      for (std::size_t i = 0; i < noise.size(); ++i)
        model.g[i] = recipe.repeats ? noise[i] : noise[0] * multiple(i);
      strategy.step();
      outcome.weights.push_back(model.w);
    }
    strategy.flush();
    strategy.settle();
    outcome.weights.push_back(model.w);
  } catch (const gw::Error& error) {
    outcome.error = error.what();
  }
  return outcome;
}

bool is_right(const Recipe& recipe, const Floats& weights, const Floats& undisturbed) {
  if (recipe.repeats) return same_bits(weights, undisturbed);
  Floats wanted(weights.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i] = weights[0] * multiple(i);
  return distance(weights, wanted) == 0;
}

/// Returns whether the fault happened, on the rank that it is for.
bool try_fault(const Recipe& recipe, gw::AnyBackend& world, const Outcome& undisturbed, Fault fault,
               int victim, int transfer) {
  INFO(std::string(recipe.name), ", fault ", static_cast<int>(fault), " in transfer ", transfer, " of rank ",
       victim);
  const bool harmless = fault == Fault::delay || fault == Fault::reorder;
  Saboteur saboteur{world.rank() == victim ? fault : Fault::none, transfer,
                    gw::Seconds(harmless ? 60 : 0.04)};
  const Outcome outcome = train(recipe, world, saboteur);
  INFO(outcome.error);
  for (std::size_t call = 0; call < outcome.weights.size(); ++call)
    CHECK_MESSAGE(is_right(recipe, outcome.weights[call], undisturbed.weights.at(call)), "call ", call);
  if (harmless) CHECK(outcome.error.empty());
  CHECK(outcome.error.find("disagree") == std::string::npos);
  return saboteur.has_struck();
}

/// Every `stride`-th transfer of every rank gets each of `faults`. A rank that hangs makes the others miss
/// the deadline of `world`. Returns how many happened.
int sweep(gw::AnyBackend& world, std::initializer_list<Fault> faults, int stride) {
  std::array struck{0};
  int trial = 0;
  for (const Recipe& recipe : recipes) {
    Saboteur idle;
    const Outcome undisturbed = train(recipe, world, idle);
    CHECK(undisturbed.error.empty());
    std::array<int, ranks> transfers{};
    world.all_gather(std::array{idle.transfers.load()}, transfers);
    for (const Fault fault : faults) {
      for (int victim = 0; victim < ranks; ++victim) {
        for (int transfer = 0; transfer < transfers.at(static_cast<std::size_t>(victim)); ++transfer) {
          if (trial++ % stride == 0)
            struck[0] += try_fault(recipe, world, undisturbed, fault, victim, transfer);
        }
      }
    }
  }
  world.all_reduce(struck);
  return struck[0];
}

}  // namespace

TEST_CASE("a sample of injected faults ends in errors or right results") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        CHECK(sweep(world, {Fault::delay, Fault::reorder, Fault::stall, Fault::failure}, 199) > 10);
      },
      {.sizes = {ranks}, .built_in_only = true});
}

TEST_CASE("so does a fault in every transfer" * doctest::test_suite("soak")) {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const int faults = sweep(world, {Fault::delay, Fault::reorder, Fault::stall, Fault::failure}, 1);
        CHECK(faults >= 1000);
        if (world.rank() == 0) std::cout << faults << " faults were injected\n" << std::flush;
      },
      of_size(ranks));
}
