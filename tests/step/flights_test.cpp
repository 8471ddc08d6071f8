// Flights, the one-way trips that something must wait for, counted with logical clocks and no timing.

#include <deque>

#include "support/model.hpp"
#include "support/strategies.hpp"
#include "support/strict_transport.hpp"

using namespace test;

namespace {

/// A message arrives one tick after it is sent, and nothing else takes time.
class ClockedTransport : public StrictTransport {
 public:
  struct Network : StrictTransport::Network {
    std::map<std::array<int, 3>, std::deque<int>> sent_at;  // By channel, sender and receiver.
  };

  ClockedTransport(Network& network, int rank, int size)
      : StrictTransport(network, rank, size), network_(&network) {}

  void transfer(int channel, std::span<const gw::Send> sends, std::span<const gw::Receive> receives,
                gw::Deadline& deadline) {
    std::unique_lock lock(network_->mutex);
    for (const gw::Send& send : sends) network_->sent_at[{channel, rank(), send.peer}].push_back(clock);
    lock.unlock();
    StrictTransport::transfer(channel, sends, receives, deadline);
    lock.lock();
    for (const gw::Receive& receive : receives) {
      std::deque<int>& times = network_->sent_at[{channel, receive.peer, rank()}];
      clock = std::max(clock, times.front() + 1);
      times.pop_front();
    }
  }

  int clock = 0;

 private:
  Network* network_;
};

struct ClockedWorld {
  gw::AnyBackend& world;
  gw::Threads& threads;
  ClockedTransport& transport;

  /// Of the rank that ends last, when all begin together.
  int flights_of(const std::function<void()>& work) const {
    threads.barrier();
    transport.clock = 0;
    work();
    std::array flights{transport.clock};
    threads.all_reduce(flights, gw::Op::max);
    return flights[0];
  }
};

void on_clocked_hosts(int ranks, const std::function<void(const ClockedWorld&)>& body) {
  namespace detail = gw::detail;
  ClockedTransport::Network network;
  gw::run_threads(ranks, [&](gw::Threads& threads) {
    ClockedTransport transport(network, threads.rank(), ranks);
    gw::AnyBackend world(detail::Channel::of_world(
        std::make_shared<detail::TransportLink<ClockedTransport>>(transport),
        std::make_unique<detail::Route>(), detail::WaitPolicy({.timeout = gw::Seconds(60)})));
    body({world, threads, transport});
  });
}

/// Each tensor is a bucket of its own.
const gw::SyncOptions small_buckets{.bucket_bytes = 4000};

Model<> model_of(std::size_t tensors) { return Model<>(std::vector<std::size_t>(tensors, 2000)); }

}  // namespace

TEST_CASE("a step takes a fixed number of flights, whatever its tensors and its ranks") {
  struct Budget {
    const char* spec;
    int to_average, to_step;
  };
  for (const int ranks : {2, 4}) {
    on_clocked_hosts(ranks, [&](const ClockedWorld& clocked) {
      const int low_rank = ranks == 2 ? 3 : 4;  // Of these small matrices, one factor needs a single round.
      for (const Budget budget : {Budget{"topk:0.01+fp16", 2, 2},
                                  {"dgc:0.01:0", 2, 2},
                                  {"threshold:3", 3, 3},
                                  {"quantize:4", 3, 3},
                                  {"sign", 3, 3},
                                  {"none", 3, 4},
                                  {"powersgd:4", low_rank, low_rank}}) {
        for (const std::size_t tensors : {1U, 161U}) {
          INFO(std::string(budget.spec), " with ", tensors, " tensors on ", ranks, " ranks");
          Model model = model_of(tensors);
          gw::GradientSync sync(clocked.world, model.params, gw::parse_codec(budget.spec), small_buckets);
          gw::DataParallel dp(clocked.world, model.params, gw::parse_codec(budget.spec),
                              gw::AnyOptimizer(gw::AdamW{}), small_buckets);
          model.set_gradient(gradient_of(rank_of(clocked.world), 0, model.g.size()));
          sync.average();  // The first step learns how long messages of varying size are.
          dp.step();
          CHECK(clocked.flights_of([&] { sync.average(); }) == budget.to_average);
          CHECK(clocked.flights_of([&] { dp.step(); }) == budget.to_step);

          // Ranks must then also learn whether any of them has a gradient for this tensor.
          model.params.rebind({0}, model.weights(0), {});
          if (tensors > 1) CHECK(clocked.flights_of([&] { dp.step(); }) == budget.to_step + 1);
        }
      }
    });
  }
}

TEST_CASE("an average of LocalSgd takes no more flights than a step") {
  on_clocked_hosts(4, [](const ClockedWorld& clocked) {
    Model model = model_of(3);
    AnyLocal local(clocked.world, model.params, gw::parse_codec("two-bit"), gw::Sgd{}, {.period = 1});
    model.fill_gradient(1);
    CHECK(clocked.flights_of([&] { local.step(); }) == 3);
  });
}

TEST_CASE("a sparse step that sums by owner takes no more flights for more buckets") {
  on_clocked_hosts(7, [](const ClockedWorld& clocked) {
    for (const std::size_t tensors : {1U, 20U}) {
      Model model = model_of(tensors);
      gw::GradientSync sync(clocked.world, model.params, gw::parse_codec("topk:0.5"), small_buckets);
      model.set_gradient(gradient_of(rank_of(clocked.world), 0, model.g.size()));
      CHECK(clocked.flights_of([&] { sync.average(); }) == 5);
    }
  });
}

TEST_CASE("a sync starts in a fixed number of flights, and sends no weights that are equal already") {
  on_clocked_hosts(3, [](const ClockedWorld& clocked) {
    for (const bool equal : {true, false}) {
      Model model = model_of(161);
      model.w.back() = equal ? 1 : static_cast<float>(1 + clocked.world.rank());
      std::optional<gw::GradientSync<gw::AnyBackend, gw::AnyCodec>> sync;
      CHECK(clocked.flights_of([&] { sync.emplace(clocked.world, model.params, gw::Dense{}); }) ==
            (equal ? 3 : 4));
      CHECK(model.w.back() == 1);
      if (clocked.world.rank() == 0) CHECK((sync->bytes_sent() < 1000) == equal);
    }
  });
}

TEST_CASE("the chunks of a collective share their flights") {
  on_clocked_hosts(4, [](const ClockedWorld& clocked) {
    Floats data(1'500'000, 1);
    CHECK(clocked.flights_of([&] { clocked.world.all_reduce(data); }) == 3);
    CHECK(clocked.flights_of([&] { clocked.world.broadcast(data, 1); }) == 3);
    gw::Ring ring(clocked.world);
    CHECK(clocked.flights_of([&] { ring.all_reduce(data); }) == 1 + 2 * 3);
    CHECK(std::ranges::count(data, 16.0f) == std::ssize(data));
  });
}
