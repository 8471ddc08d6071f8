#include <algorithm>
#include <gradwire/comm/threads.hpp>
#include <gradwire/train/sampler.hpp>

#include "support/checks.hpp"

using Indices = std::vector<std::size_t>;

namespace {

/// One epoch's indices, step by step and rank by rank.
Indices epoch_order(gw::SamplerOptions options, int epoch) {
  std::vector<gw::Sampler> samplers;
  for (options.rank = 0; options.rank < options.ranks; ++options.rank)
    samplers.emplace_back(options).start_epoch(epoch);
  Indices order;
  for (std::int64_t step = 0; step < samplers[0].steps(); ++step) {
    for (const gw::Sampler& sampler : samplers) {
      CHECK(std::ssize(sampler.batch(step)) <= options.batch_size);
      std::ranges::copy(sampler.batch(step), std::back_inserter(order));
    }
  }
  return order;
}

}  // namespace

TEST_CASE("an epoch has each sample once, in the order that one rank with the N-fold batch has") {
  for (const std::size_t samples : {0UL, 2UL, 10UL, 97UL}) {
    for (const int ranks : {1, 2, 3, 4, 7}) {
      Indices order = epoch_order({.samples = samples, .batch_size = 3, .ranks = ranks}, 1);
      CHECK(order == epoch_order({.samples = samples, .batch_size = 3 * ranks}, 1));
      std::ranges::sort(order);
      CHECK(order == epoch_order({.samples = samples, .shuffle = false}, 1));
      CHECK(order.size() == samples);
      CHECK(std::ranges::adjacent_find(order) == order.end());
    }
  }
}

TEST_CASE("from a batch size of 3 on, no batch has just one sample") {
  for (std::size_t samples = 2; samples < 50; ++samples) {
    for (const int ranks : {1, 2, 3}) {
      for (int rank = 0; rank < ranks; ++rank) {
        const gw::Sampler sampler({.samples = samples, .batch_size = 3, .rank = rank, .ranks = ranks});
        for (std::int64_t step = 0; step < sampler.steps(); ++step) CHECK(sampler.batch(step).size() != 1);
      }
    }
  }
}

TEST_CASE("the order changes with the epoch and the seed") {
  CHECK(epoch_order({.samples = 50}, 0) != epoch_order({.samples = 50}, 1));
  CHECK(epoch_order({.samples = 50}, 1) != epoch_order({.samples = 50, .seed = 1}, 0));
  CHECK(epoch_order({.samples = 50}, 0) != epoch_order({.samples = 50, .seed = 1}, 0));
}

TEST_CASE("every sample is as likely as any other to come first") {
  std::array<int, 5> first{};
  gw::Sampler sampler({.samples = 5});
  for (int epoch = 0; epoch < 5000; ++epoch) {
    sampler.start_epoch(epoch);
    ++first.at(sampler.batch(0)[0]);
  }
  for (const int count : first) CHECK(std::abs(count - 1000) < 120);
}

TEST_CASE("a bad option is named") {
  test::check_error<gw::InvalidArgument>([] { const gw::Sampler sampler({.batch_size = 0}); },
                                         {"batch_size is 0"});
  test::check_error<gw::InvalidArgument>([] { const gw::Sampler sampler({.rank = 2, .ranks = 2}); },
                                         {"rank 2 of 2"});
}

TEST_CASE("each pass deals the sequences in another order") {
  gw::SequenceStream stream(std::vector<std::size_t>(20, 1), {});
  const auto order_of = [&](int pass) {
    std::vector<std::size_t> order;
    for (stream.restart(pass); const auto batch = stream.next(1);) order.push_back(batch->rows[0].sequence);
    return order;
  };
  CHECK(order_of(0) == order_of(0));
  CHECK(order_of(0) != order_of(1));
}

TEST_CASE("a Sampler takes its place from a world") {
  gw::run_threads(3, [](gw::Threads& world) {
    const gw::Sampler sampler(world, {.samples = 6, .batch_size = 2, .shuffle = false});
    const std::size_t first = sampler.batch(0).front();
    CHECK(first == 2 * world.rank());
    CHECK(world.all_reduce(first) == 6);
    CHECK(world.all_reduce(first, gw::Op::max) == 4);
  });
}
