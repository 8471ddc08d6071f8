// What ranks send, counted and compared with the formulas.

#include <atomic>
#include <gradwire/comm/host_route.hpp>
#include <thread>

#include "../../bench/perf/traffic.hpp"
#include "support/model.hpp"
#include "support/strict_transport.hpp"

using namespace test;

namespace {

using Sync = gw::GradientSync<gw::AnyBackend, gw::AnyCodec>;

/// Counts what it sends to ranks of other hosts.
struct MeteredTransport : StrictTransport {
  MeteredTransport(Network& network, int rank, std::vector<int> host_of)
      : StrictTransport(network, rank, static_cast<int>(host_of.size())), hosts(std::move(host_of)) {}

  void transfer(int channel, std::span<const gw::Send> sends, std::span<const gw::Receive> receives,
                gw::Deadline& deadline) {
    StrictTransport::transfer(channel, sends, receives, deadline);
    for (const gw::Send& send : sends) {
      if (hosts[static_cast<std::size_t>(send.peer)] != hosts[static_cast<std::size_t>(rank())])
        crossed += send.bytes.size();
    }
  }

  std::vector<int> hosts;
  std::atomic<std::size_t> crossed = 0;
};

void on_hosts(const std::vector<int>& hosts,
              const std::function<void(gw::AnyBackend&, MeteredTransport&)>& body) {
  namespace detail = gw::detail;
  StrictTransport::Network network;
  gw::run_threads(hosts.size(), [&](gw::Threads& threads) {
    MeteredTransport transport(network, threads.rank(), hosts);
    gw::AnyBackend world(detail::Channel::of_world(
        std::make_shared<detail::TransportLink<MeteredTransport>>(transport),
        std::make_unique<detail::HostRoute>(hosts), detail::WaitPolicy({.timeout = gw::Seconds(60)})));
    body(world, transport);
  });
}

}  // namespace

TEST_CASE("from 2 to 64 ranks, bytes and messages follow each exchange's formula") {
  constexpr std::size_t side = 512, count = side * side;
  for (const int ranks : {2, 4, 8, 16, 64}) {
    gw::run_threads(ranks, [&](gw::Threads& threads) {
      gw::AnyBackend& world = threads;
      const perf::TrafficModel model(size_of(world), gw::detail::Reach::process);
      const Floats gradient = gradient_of(rank_of(world), 0, count);
      Floats w(count), g(count);
      gw::Parameters params;
      params.add("w", w, g, {side, side});
      double dense_bytes = 0;
      for (const std::string spec : {"none", "fp16", "quantize:4", "sign", "powersgd:2", "topk:0.001+fp16",
                                     "topk:0.2", "owner-topk:0.01"}) {
        INFO(spec, " on ", ranks, " ranks");
        const gw::AnyCodec codec = gw::parse_codec(spec);
        Sync sync(world, params, codec);
        std::ranges::copy(gradient, g.begin());
        const std::uint64_t bytes_before = sync.bytes_sent(), messages_before = sync.messages_sent();
        const std::uint64_t bytes = sync.average().bytes_sent;
        CHECK(sync.bytes_sent() == bytes_before + bytes);
        Doubles counted{static_cast<double>(bytes),
                        static_cast<double>(sync.messages_sent() - messages_before)};
        world.all_reduce(counted, gw::Op::mean);

        const bool sparse = spec.starts_with("topk");
        const std::size_t kept = gw::TopK{spec == "topk:0.2" ? 0.2 : 0.001}.max_kept(count);
        const perf::Traffic formula =
            model.control() + model.bucket(codec, side, kept, codec.max_bytes(count));
        CHECK(counted[0] == doctest::Approx(formula.bytes).epsilon(sparse ? 0.01 : 1e-9));
        CHECK(counted[1] == doctest::Approx(formula.messages).epsilon(1e-9));
        if (spec == "none") dense_bytes = counted[0];
        CHECK(counted[0] <= dense_bytes + 80 * ranks);
      }
      CHECK(dense_bytes == doctest::Approx((8.0 * count / ranks + 80) * (ranks - 1)));
    });
  }
}

TEST_CASE("each byte crosses the network once per host, however ranks are spread") {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 2, 2}, {0, 1, 0, 1, 0, 1}, {0, 1, 1, 1, 4, 4, 1}}) {
    on_hosts(hosts, [&](gw::AnyBackend& world, MeteredTransport& transport) {
      const std::size_t count = 1'000'003, others = std::set(hosts.begin(), hosts.end()).size() - 1;
      std::vector<std::uint32_t> data(count), expected(count);
      for (std::uint32_t i = 0; i < count; ++i) {
        data[i] = i * static_cast<std::uint32_t>(1 + world.rank());
        expected[i] = i * static_cast<std::uint32_t>(world.size() * (world.size() + 1) / 2);
      }
      world.barrier();
      const std::size_t meeting = transport.crossed.exchange(0);
      world.all_reduce(data);
      CHECK((data == expected));
      std::vector<std::size_t> crossed{transport.crossed - meeting};
      world.all_reduce(crossed);
      CHECK(crossed[0] == 2 * others * 4 * count);

      Model model({5000});
      Sync sync(world, model.params, gw::Dense{});
      model.fill_gradient(static_cast<float>(world.rank()));
      sync.average({.samples = world.rank()});  // The sum of r^2 over that of r.
      CHECK(distance(model.g, Doubles(5000, (2.0 * world.size() - 1) / 3)) < 1e-5);
    });
  }
}

TEST_CASE("after begin, a bucket leaves once it and those before it are ready, and no sooner") {
  on_hosts({0, 1}, [](gw::AnyBackend& world, MeteredTransport& transport) {
    constexpr std::size_t bucket = 20'000;
    Model model({5000, 5000, 5000});
    Sync sync(world, model.params, gw::Dense{}, {.bucket_bytes = bucket});
    const auto buckets_sent = [&](std::size_t expected) {
      for (int polls = 0; transport.crossed < expected * bucket && polls < 30'000; ++polls)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      return transport.crossed / bucket;
    };
    transport.crossed = 0;
    sync.begin();
    sync.ready({1});
    CHECK(buckets_sent(0) == 0);
    sync.ready({2});
    CHECK(buckets_sent(2) == 2);
    CHECK(sync.average().applied);
    CHECK(buckets_sent(3) == 3);
  });
}

TEST_CASE("hosts of different sizes keep their rounds in one order when more is sent than may be in flight") {
  on_hosts({0, 0, 2}, [](gw::AnyBackend& world, MeteredTransport& /*transport*/) {
    for (const gw::AnyCodec& codec : {gw::AnyCodec(gw::PowerSgd{.dense_steps = 1}), gw::AnyCodec(gw::Dense{}),
                                      gw::AnyCodec(gw::Bf16{})}) {
      Model model(std::vector<std::size_t>(16, 262'140));
      Sync sync(world, model.params, codec, {.bucket_bytes = 1 << 20});
      for (std::size_t i = 0; i < 16; ++i)
        std::ranges::fill(model.gradient(i), static_cast<float>(3 * i * rank_of(world)));
      sync.average();
      for (std::size_t i = 0; i < 16; ++i)
        CHECK(distance(Floats(model.gradient(i).begin(), model.gradient(i).end()),
                       Floats(262'140, static_cast<float>(3 * i))) < 1e-4);
    }
  });
}

TEST_CASE("top 1% by owner sends 40 times fewer bytes than dense, also on 64 ranks") {
  for (const int ranks : {2, 64}) {
    gw::run_threads(ranks, [](gw::AnyBackend& world) {
      test::Model model({200'704, 256, 65'536, 256, 2560, 10});
      const auto bytes_of = [&](const gw::AnyCodec& codec) {
        gw::GradientSync sync(world, model.params, codec);
        model.set_gradient(test::gradient_of(test::rank_of(world), 0, model.g.size()));
        return sync.average().bytes_sent;
      };
      const std::uint64_t dense = bytes_of(gw::Dense{});
      CHECK(40 * bytes_of(gw::TopK{.ratio = 0.01, .by_owner = true}) <= dense);
    });
  }
}

TEST_CASE("a selection by owner is refused where it cannot be one") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    test::Model model({100});
    test::check_error<gw::InvalidArgument>([] { gw::parse_codec("owner-topk:0.1+threshold:1"); },
                                           {"fixed size"});
    test::check_error<gw::InvalidArgument>(
        [&] {
          gw::GradientSync(world, model.params, gw::parse_codec("owner-topk:0.1"),
                           {.mean_over_senders = true});
        },
        {"by_owner"});
  });
}
