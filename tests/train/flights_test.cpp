// On a link with delay, every transfer that a rank waits for costs time. These tests count the transfers.

#include "support/faulty_backend.hpp"
#include "support/files.hpp"
#include "support/strategies.hpp"

using namespace test;

namespace {

/// A model with `count` tensors, buffers and metrics.
struct Wide : Model<> {
  Floats statistics;

  explicit Wide(std::size_t count) : Model(std::vector<std::size_t>(count, 1)), statistics(count) {
    for (std::size_t i = 0; i < count; ++i)
      params.add_buffer(gw::detail::text("b", i), std::span(&statistics[i], 1));
  }

  double train_batch(const Floats& data, gw::Batch batch, gw::BatchContext& context) {
    fill_gradient(1);
    return evaluate_batch(data, batch, context).loss;
  }

  gw::Score evaluate_batch(const Floats& /*data*/, gw::Batch /*batch*/, gw::BatchContext& context) const {
    for (std::size_t i = 0; i < w.size(); ++i) context.metrics.add(gw::detail::text("m", i), 1);
    return {};
  }
};

}  // namespace

TEST_CASE("a Trainer's own messages do not grow with tensors, buffers, metrics or batches") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        // A strategy has a channel of its own, so the world's messages are the loop's.
        const auto messages_of_a_fit = [&](std::size_t count) {
          Wide model(count), twin(count);
          AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
          gw::Trainer trainer(model, dp, {.batch_size = 1});
          gw::Evaluator evaluator(twin.params, [] { return 1.0; });
          trainer.add(evaluator);
          const Floats data = counting(2 * count);
          const std::uint64_t before = world.messages_sent();
          trainer.fit(data, data);
          return world.messages_sent() - before;
        };
        const std::uint64_t few = messages_of_a_fit(2);
        CHECK(messages_of_a_fit(30) == few);
        CHECK(few <= 16);
      },
      of_size(2));
}

TEST_CASE("a step's record costs one message to each rank, however many logs there are") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        const auto messages_of_a_fit = [&](int every_steps) {
          Job job(world, {.batch_size = 1});
          gw::CsvLog csv(folder / "csv", every_steps);
          gw::JsonLinesLog json(folder / "json", every_steps);
          job.trainer.add(csv);
          job.trainer.add(json);
          const std::uint64_t before = world.messages_sent();
          job.trainer.fit(counting(20));
          return world.messages_sent() - before;
        };
        CHECK(messages_of_a_fit(1) == messages_of_a_fit(0) + 10);
      },
      of_size(2));
}

TEST_CASE("reading the servers' state takes no more transfers for more tensors") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto transfers_of_a_visit = [&](std::size_t count) {
          Saboteur counter;
          gw::AnyBackend counted = faulty_backend(world, counter);
          Wide model(count);
          AnyServer ps(counted, model.params, gw::Dense{}, gw::Sgd{.momentum = 0.9f});
          if (served(ps)) return 0;
          const int before = counter.transfers;
          all_state(ps);
          return counter.transfers - before;
        };
        const int few = transfers_of_a_visit(2);
        CHECK(transfers_of_a_visit(30) == few);
      },
      of_size(2));
}

TEST_CASE("a save and a load send no more messages for more tensors") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        const auto messages_of_a_resume = [&](std::size_t count) {
          Wide model(count);
          AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{.momentum = 0.9f});
          const std::uint64_t before = world.messages_sent();
          gw::save(folder / "saved", dp);
          gw::load(folder / "saved", dp);
          return world.messages_sent() - before;
        };
        const std::uint64_t few = messages_of_a_resume(2);
        CHECK(messages_of_a_resume(30) == few);
      },
      of_size(2));
}

TEST_CASE("a checkpoint that takes several messages keeps every rank's values") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        Model<> model({3, 1'100'001, 5});
        AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
        const Floats weights = counting(model.w.size());
        const Floats values = counting(2'200'003, static_cast<float>(world.rank()));
        Floats own = values;
        std::ranges::copy(weights, model.w.begin());
        gw::save(folder / "saved", dp, gw::UserState().add("own", own));
        std::ranges::fill(model.w, 0.0f);
        std::ranges::fill(own, 0.0f);
        gw::load(folder / "saved", dp, gw::UserState().add("own", own));
        CHECK(same_bits(model.w, weights));
        CHECK(same_bits(own, values));
      },
      of_size(3));
}
