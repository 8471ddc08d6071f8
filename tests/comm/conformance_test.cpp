// What every backend does, at 1, 2, 3, 4 and 7 ranks.

#include <numeric>

#include "support/worlds.hpp"

using test::on_every_backend;
using test::rank_of;
using test::size_of;
using Ints = std::vector<int>;

namespace {

constexpr std::array<std::size_t, 6> counts{0, 1, 3, 97, 1024, 10'007};
constexpr std::array ops{gw::Op::sum, gw::Op::mean, gw::Op::min, gw::Op::max};

/// Small whole numbers, whose sums every type holds exactly.
template <class T>
double sample(std::size_t rank, std::size_t i) {
  return static_cast<double>((i * 7 + rank * 5 + i / 11) % 17) - (std::is_unsigned_v<T> ? 0 : 8);
}

template <class T>
T from_double(double x) {
  return static_cast<T>(static_cast<std::conditional_t<gw::detail::Float16<T>, float, double>>(x));
}

template <class T>
std::vector<T> samples(std::size_t rank, std::size_t count) {
  std::vector<T> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = from_double<T>(sample<T>(rank, i));
  return values;
}

template <class T>
std::vector<T> reduced(gw::Op op, std::size_t ranks, std::size_t first, std::size_t count) {
  std::vector<T> results(count);
  for (std::size_t i = 0; i < count; ++i) {
    double result = sample<T>(0, first + i);
    for (std::size_t rank = 1; rank < ranks; ++rank) {
      const double x = sample<T>(rank, first + i);
      result =
          op == gw::Op::min ? std::min(result, x) : (op == gw::Op::max ? std::max(result, x) : result + x);
    }
    results[i] = from_double<T>(op == gw::Op::mean ? result / static_cast<double>(ranks) : result);
  }
  return results;
}

template <class T>
void check_reductions(gw::AnyBackend& world) {
  INFO(gw::detail::name_of(gw::detail::dtype_of<T>()));
  const double tolerance = test::has_subnormals ? 0 : 1e-6;  // -ffast-math divides by a reciprocal.
  for (const gw::Op op : ops) {
    for (const std::size_t count : counts) {
      INFO(gw::detail::name_of(op), " of ", count);
      std::vector<T> data = samples<T>(rank_of(world), count);
      world.all_reduce(std::span{data}, op);
      CHECK(test::distance(data, reduced<T>(op, size_of(world), 0, count)) <= tolerance);

      const std::vector<T> in = samples<T>(rank_of(world), count * size_of(world));
      world.reduce_scatter(in, data, op);
      CHECK(test::distance(data, reduced<T>(op, size_of(world), count * rank_of(world), count)) <= tolerance);
    }
  }
}

Ints numbered(std::size_t first, std::size_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), static_cast<int>(first));
  return values;
}

}  // namespace

TEST_CASE("ranks are numbered, and on one host local numbers are the same" *
          doctest::test_suite("one host")) {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Ints all(size_of(world));
        world.all_gather(Ints{world.rank()}, all);
        CHECK(all == numbered(0, size_of(world)));
        CHECK(world.local_rank() == world.rank());
        CHECK(world.local_size() == world.size());
      },
      {.built_in_only = true, .over_tcp = false});
}

TEST_CASE("all_reduce and reduce_scatter are right for every type, operation and count") {
  on_every_backend([](gw::AnyBackend& world) {
    check_reductions<float>(world);
    check_reductions<double>(world);
    check_reductions<gw::Half>(world);
    check_reductions<gw::BFloat16>(world);
    check_reductions<std::int8_t>(world);
    check_reductions<std::uint16_t>(world);
    check_reductions<std::int32_t>(world);
    check_reductions<std::uint64_t>(world);
  });
}

TEST_CASE("narrow types do not overflow on the way to a mean, and integer sums wrap") {
  on_every_backend([](gw::AnyBackend& world) {
    std::vector<gw::Half> halves(50, gw::Half(60'000));
    std::vector<std::int8_t> bytes(50, 100), wrapped = bytes;
    std::vector<std::int64_t> longs(50, std::numeric_limits<std::int64_t>::min());
    world.all_reduce(halves, gw::Op::mean);
    world.all_reduce(bytes, gw::Op::mean);
    world.all_reduce(longs, gw::Op::mean);
    world.all_reduce(wrapped);
    CHECK(float{halves[49]} == 60'000);
    CHECK(bytes[49] == 100);
    CHECK(longs[49] == std::numeric_limits<std::int64_t>::min());
    CHECK(wrapped[49] == static_cast<std::int8_t>(100 * world.size()));
  });
}

TEST_CASE("a NaN on any rank reaches all") {
  on_every_backend([](gw::AnyBackend& world) {
    for (const gw::Op op : ops) {
      test::Floats values(size_of(world) * 40, 1);
      for (std::size_t i = rank_of(world); i < values.size(); i += size_of(world)) values[i] = test::nan();
      world.all_reduce(values, op);
      CHECK(std::ranges::all_of(values, test::is_nan));
    }
  });
}

TEST_CASE("sums have the same bits on every rank and every time, over many chunks and at an odd address") {
  on_every_backend([](gw::AnyBackend& world) {
    const test::Floats own = test::normal(600'011, rank_of(world));
    test::Floats first = own, second = own;
    world.all_reduce(std::span(first).subspan(1));
    world.all_reduce(std::span(second).subspan(1));
    CHECK(test::same_bits(first, second));
    CHECK(first[0] == own[0]);
    first[0] = 0;
    CHECK(test::same_on_all_ranks(world, first));

    std::vector<std::uint8_t> bytes(2001, 3);
    world.all_reduce(std::span(bytes).subspan(1));
    CHECK(std::ranges::count(bytes.begin() + 1, bytes.end(), 3 * world.size()) == 2000);
  });
}

TEST_CASE("broadcast, all_gather and all_to_all put each part in its place") {
  on_every_backend([](gw::AnyBackend& world) {
    const std::size_t rank = rank_of(world), size = size_of(world);
    for (const std::size_t count : counts) {
      for (int root = 0; root < world.size(); ++root) {
        Ints data = numbered(rank * count, count);
        world.broadcast(data, root);
        CHECK(data == numbered(static_cast<std::size_t>(root) * count, count));
      }
      Ints all(count * size);
      world.all_gather(numbered(rank * count, count), all);
      CHECK(all == numbered(0, count * size));

      Ints expected;
      for (std::size_t from = 0; from < size; ++from)
        std::ranges::copy(numbered((from * size + rank) * count, count), std::back_inserter(expected));
      world.all_to_all(numbered(rank * size * count, size * count), all);
      CHECK(all == expected);
    }
  });
}

TEST_CASE("reduce_scatter and all_gather work in place") {
  on_every_backend([](gw::AnyBackend& world) {
    std::vector<double> data = samples<double>(rank_of(world), 1000 * size_of(world));
    const auto own = std::span(data).subspan(1000 * rank_of(world), 1000);
    world.reduce_scatter(data, own);
    world.all_gather(own, data);
    CHECK(data == reduced<double>(gw::Op::sum, size_of(world), 0, data.size()));
  });
}

TEST_CASE("messages between two ranks keep their order") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const int next = (world.rank() + 1) % world.size(),
                  previous = (world.rank() + world.size() - 1) % world.size();
        for (std::size_t i = 0; i < 30; ++i) {
          const std::size_t count = counts[i % counts.size()];
          Ints got(count);
          if (world.rank() == 0) world.send(numbered(i, count), next);
          world.recv(got, previous);
          CHECK(got == numbered(i + static_cast<std::size_t>(previous), count));
          if (world.rank() > 0) world.send(numbered(i + rank_of(world), count), next);
        }
      },
      {.sizes = {2, 3, 4, 7}});
}

TEST_CASE("recv_any takes each sender's messages in order, and none from a collective") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Ints next(size_of(world));
        for (int i = 0; i < 20 * (world.rank() == 0 ? world.size() - 1 : 1); ++i) {
          std::array message{world.rank(), i};
          if (world.rank() > 0) {
            world.send(message, 0);
          } else {
            const int from = world.recv_any(message);
            CHECK(message == std::array{from, next[static_cast<std::size_t>(from)]++});
          }
        }
        world.barrier();
      },
      {.sizes = {2, 3, 4, 7}, .built_in_only = true});
}

TEST_CASE("nobody leaves a barrier before everybody has come") {
  on_every_backend([](gw::AnyBackend& world) {
    const auto now = [] { return std::array{std::chrono::steady_clock::now().time_since_epoch().count()}; };
    std::this_thread::sleep_for(std::chrono::milliseconds(3 * world.rank()));
    auto last_arrival = now();
    world.barrier();
    const auto departure = now();
    world.all_reduce(last_arrival, gw::Op::max);
    CHECK(departure >= last_arrival);
  });
}

TEST_CASE("split makes worlds that work beside each other and their parent") {
  on_every_backend([](gw::AnyBackend& world) {
    gw::AnyBackend half = world.split(world.rank() % 2, -world.rank());
    Ints expected;
    for (int rank = world.size() - 1; rank >= 0; --rank) {
      if (rank % 2 == world.rank() % 2) expected.push_back(rank);
    }
    Ints members(size_of(half));
    half.all_gather(Ints{world.rank()}, members);
    CHECK(members == expected);
    if (world.rank() % 2 == 0) half.split(0).barrier();  // The two halves now differ in channels used.
    Ints ones(2000, 1);
    world.split(0).all_reduce(ones);
    CHECK(ones == Ints(2000, world.size()));
  });
}

TEST_CASE("allocate gives zeros that collectives take") {
  on_every_backend([](gw::AnyBackend& world) {
    auto buffer = world.allocate<float>(5000);
    CHECK(std::ranges::count(buffer, 0.0f) == 5000);
    buffer[4999] = 1;
    world.all_reduce(std::span{buffer});
    CHECK(buffer[4999] == static_cast<float>(world.size()));
  });
}

TEST_CASE("an all_reduce sends 2 m (N - 1) / N bytes, and a header to each rank" *
          doctest::test_suite("one host")) {
  on_every_backend([](gw::AnyBackend& world) {
    test::Floats data(16 * 84 * 10);
    const std::uint64_t before = world.bytes_sent();
    world.all_reduce(data);
    CHECK(world.bytes_sent() - before == (size_of(world) - 1) * (2 * 4 * data.size() / size_of(world) + 64));
  });
}

TEST_CASE("two ranks each send 64 MB in every algorithm") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        constexpr std::size_t count = 16 << 20;
        const int other = 1 - world.rank();
        Ints two(2 * count, world.rank() + 1), spare(2 * count), one(count);
        world.all_to_all(two, spare);
        CHECK((spare.front() == 1 && spare.back() == 2));
        world.reduce_scatter(two, one);
        CHECK(std::ranges::count(one, 3) == count);
        world.all_gather(one, spare);
        world.all_reduce(spare);
        CHECK(std::ranges::count(spare, 6) == 2 * count);
        if (world.rank() == 0) world.send(std::span(two).first(count), other);
        world.recv(one, other);
        if (world.rank() == 1) world.send(std::span(two).first(count), other);
        CHECK(std::ranges::count(one, other + 1) == count);
        world.broadcast(one, 1);
        CHECK(std::ranges::count(one, 1) == count);
      },
      {.sizes = {2}});
}

TEST_CASE("more than 2^31 elements" * doctest::test_suite("huge")) {
  on_every_backend(
      [](gw::AnyBackend& world) {
        constexpr std::size_t count = (std::size_t{1} << 31U) + 1001;
        auto data = world.allocate<std::uint8_t>(count);
        const std::array<std::size_t, 5> places{0, count / 2, count - 1002, count - 1001, count - 1};
        for (const std::size_t place : places) data[place] = static_cast<std::uint8_t>(1 + world.rank());
        world.all_reduce(data);
        for (const std::size_t place : places) CHECK(data[place] == 3);
        data[count - 2] = static_cast<std::uint8_t>(7 * world.rank());
        world.broadcast(data, 1);
        CHECK(data[count - 2] == 7);
        data[count - 1] = static_cast<std::uint8_t>(9 * world.rank());
        world.rank() == 1 ? world.send(data, 0) : world.recv(data, 1);
        CHECK(data[count - 1] == 9);
      },
      {.sizes = {2}});
}

TEST_CASE("a meeting in two halves keeps its notes through other calls, and may be left unfinished") {
  on_every_backend([](gw::AnyBackend& world) {
    gw::detail::Channel& channel = world.channel();
    const auto start = [&](int note) {
      channel.run("a test", [&] { channel.start_meeting(gw::detail::Call("a test"), note + world.rank()); });
    };
    start(100);
    start(200);
    std::array ones{1};
    world.all_reduce(ones);
    CHECK(ones[0] == world.size());
    channel.run("a test", [&] { channel.finish_meeting(); });
    for (int rank = 0; rank < world.size(); ++rank) CHECK(channel.note_of<int>(rank) == 200 + rank);
    start(300);
    world.barrier();
  });
}
