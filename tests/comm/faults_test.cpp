// A rank that disagrees, stalls, throws or leaves becomes an error on the others, on every backend.

#include <atomic>
#include <ctime>
#include <mutex>
#include <thread>

#include "support/worlds.hpp"

using test::check_error;
using test::Floats;
using test::on_every_backend;

namespace {

/// With this deadline, a test that passes has seen news and not a timeout, which is another error type.
const test::Worlds& three_ranks() {
  static const test::Worlds worlds{
      .sizes = {3}, .options = {.timeout = gw::Seconds(20)}, .built_in_only = true};
  return worlds;
}

/// The last rank makes the odd call. All must name both sides, and keep that error.
void check_disagreement(const test::Body& usual, const test::Body& odd, const std::string& first,
                        const std::string& last) {
  on_every_backend(
      [&](gw::AnyBackend& world) {
        const std::initializer_list<std::string> parts{"rank 0 called " + first, "rank 2 called " + last};
        check_error<gw::Mismatch>([&] { (world.rank() == 2 ? odd : usual)(world); }, parts);
        check_error<gw::Mismatch>([&] { world.barrier(); }, parts);
      },
      {.sizes = {3}});
}

template <class T>
test::Body reduce(std::size_t count, gw::Op op = gw::Op::sum) {
  return [=](gw::AnyBackend& world) { world.all_reduce(std::vector<T>(count), op); };
}

test::Body broadcast_from(int root) {
  return [=](gw::AnyBackend& world) { world.broadcast(Floats(5), root); };
}

class Warnings {
 public:
  gw::BackendOptions options(double timeout) {
    return {.timeout = gw::Seconds(timeout), .log = [this](std::string_view line) {
              const std::scoped_lock lock(mutex_);
              lines_.emplace_back(line);
            }};
  }

  int count(const std::string& part) {
    const std::scoped_lock lock(mutex_);
    const auto has_part = [&](const std::string& line) { return line.find(part) != std::string::npos; };
    return static_cast<int>(std::ranges::count_if(lines_, has_part));
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> lines_;
};

}  // namespace

TEST_CASE("ranks that pass different lengths, types, operations, roots or collectives all get an error") {
  const std::string usual = "all_reduce (sum) of 5000 float";
  check_disagreement(reduce<float>(5000), reduce<float>(0), usual, "all_reduce (sum) of 0 float");
  check_disagreement(reduce<float>(5000), reduce<int>(5000), usual, "all_reduce (sum) of 5000 int32");
  check_disagreement(reduce<float>(5000), reduce<float>(5000, gw::Op::max), usual, "all_reduce (max)");
  check_disagreement(
      reduce<float>(5000), [](gw::AnyBackend& world) { world.barrier(); }, usual, "barrier");
  check_disagreement(broadcast_from(0), broadcast_from(1), "broadcast of 5 float from rank 0",
                     "broadcast of 5 float from rank 1");
}

TEST_CASE("a message of another length is an error on both sides") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        check_error(
            [&] {
              if (world.rank() == 0) world.send(Floats(100'000), 1);
              if (world.rank() == 1) world.recv(Floats(3), 0);
              world.barrier();
            },
            {"rank 0 sent a message of 100000 float, but rank 1 expected a message of 3 float"});
      },
      three_ranks());
}

TEST_CASE("a bad argument is named, and the world goes on") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        using gw::InvalidArgument;
        Floats six(6), four(4), two(2);
        check_error<InvalidArgument>([&] { world.broadcast(six, 3); },
                                     {"broadcast", "names rank 3", "0 to 2"});
        check_error<InvalidArgument>([&] { world.send(six, -1); }, {"send", "names rank -1"});
        check_error<InvalidArgument>([&] { world.recv(six, world.rank()); }, {"recv", "names itself"});
        check_error<InvalidArgument>([&] { world.all_gather(two, four); },
                                     {"all_gather", "length 4", "input of length 2"});
        check_error<InvalidArgument>([&] { world.reduce_scatter(six, four); },
                                     {"reduce_scatter", "length 6", "output of length 4"});
        check_error<InvalidArgument>([&] { world.reduce_scatter(six, std::span(six).subspan(1, 2)); },
                                     {"overlap"});
        check_error<InvalidArgument>([&] { world.all_to_all(six, four); },
                                     {"all_to_all", "length 6", "length 4"});
        check_error<InvalidArgument>([&] { world.all_to_all(six, six); }, {"overlap"});
        check_error<InvalidArgument>([&] { static_cast<void>(world.allocate<float>(-1)); }, {"-1 elements"});
        Floats ones(1, 1);
        world.all_reduce(ones);
        CHECK(ones[0] == 3);
      },
      {.sizes = {3}});
}

TEST_CASE("a stuck rank is named in a warning, and then in an error") {
  static std::atomic<int> warnings;
  const auto log = [](std::string_view warning) {
    warnings += warning.find("in all_reduce for rank 1") != std::string_view::npos;
  };
  on_every_backend(
      [](gw::AnyBackend& world) {
        if (world.rank() == 1) return std::this_thread::sleep_for(std::chrono::milliseconds(1500));
        const int before = warnings;
        check_error([&] { world.all_reduce(Floats(5000)); }, {"waited in all_reduce for rank 1 for 0.8 s"});
        CHECK(warnings > before);
      },
      {.sizes = {3}, .options = {.timeout = gw::Seconds(0.8), .log = log}});
}

TEST_CASE("a warning names all the ranks that have not arrived, and none that has") {
  static std::atomic<int> warnings;
  const auto log = [](std::string_view warning) {
    warnings +=
        warning.find("rank 0 waited in barrier for rank 1 and rank 3 for half") != std::string_view::npos;
  };
  on_every_backend(
      [](gw::AnyBackend& world) {
        world.barrier();
        const int before = warnings;
        if (world.rank() % 2 == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1400));
        world.barrier();
        if (world.rank() == 0) CHECK(warnings == before + 1);
      },
      {.sizes = {4}, .options = {.timeout = gw::Seconds(2), .log = log}, .built_in_only = true});
  CHECK(gw::detail::list_of_ranks(std::vector(20, 5)).ends_with("rank 5, rank 5 and 4 more"));
}

TEST_CASE("ranks that wait for each other on two channels each name both calls, early and in the error") {
  static Warnings warnings;
  on_every_backend(
      [](gw::AnyBackend& world) {
        gw::AnyBackend other = world.split(0);
        const bool first = world.rank() == 0;
        const std::string zero = "rank 0 waited in barrier for rank 1 and rank 2";
        const std::string rest = " waited in all_reduce for rank 0";
        const std::string own = first ? zero : "rank " + std::to_string(world.rank()) + rest;
        const std::string theirs = first ? "rank 1 and rank 2" + rest : zero;
        const std::string early = own + ", which may be a deadlock. Meanwhile ";
        const int before = warnings.count(early);
        // The first to give up may end the others' waits with its own message, which names both calls too.
        check_error([&] { first ? world.barrier() : other.all_reduce(Floats(5)); },
                    {"in barrier", "in all_reduce", "Meanwhile"});
        CHECK(warnings.count(early) == before + 1);
        CHECK(warnings.count(first ? rest + ". Make" : early + theirs) > 0);
      },
      {.sizes = {3}, .options = warnings.options(3), .built_in_only = true});
}

TEST_CASE("a circle of waits through several ranks is named, also in recv_any") {
  static Warnings warnings;
  on_every_backend(
      [](gw::AnyBackend& world) {
        const std::string early =
            "rank 2 waited in recv for rank 0, which may be a deadlock. Meanwhile rank 0 waited in recv_any "
            "for any rank.";
        const int before = warnings.count(early);
        check_error(
            [&] {
              world.rank() == 0 ? void(world.recv_any(Floats(1)))
                                : world.recv(Floats(1), (world.rank() + 1) % 3);
            },
            {"Meanwhile"});
        if (world.rank() == 2) CHECK(warnings.count(early) == before + 1);
      },
      {.sizes = {3}, .options = warnings.options(1), .built_in_only = true});
}

TEST_CASE("ranks that wait on several channels for one at work, and then the other way round, say nothing") {
  static Warnings warnings;
  on_every_backend(
      [](gw::AnyBackend& world) {
        gw::AnyBackend other = world.split(0);
        // Each wait is long enough for the other ranks to hear of it.
        const auto work = [] { std::this_thread::sleep_for(std::chrono::milliseconds(600)); };
        if (world.rank() == 2) work();
        if (world.rank() == 2) other.send(Floats(1), 1);
        if (world.rank() == 1) other.recv(Floats(1), 2);
        world.barrier();
        if (world.rank() == 1) work();
        world.barrier();
        CHECK(warnings.count("") == 0);
      },
      {.sizes = {3}, .options = warnings.options(4), .built_in_only = true});
}

TEST_CASE("a rank that comes after the others gave up gets their error, and none of their memory") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        if (world.rank() == 0) {
          check_error<gw::Timeout>([&] { world.send(Floats(1 << 20, 1), 1); },
                                   {"rank 0 waited in send for rank 1"});
          std::this_thread::sleep_for(std::chrono::milliseconds(600));
        } else {
          std::this_thread::sleep_for(std::chrono::milliseconds(900));
          check_error<gw::PeerFailure>([&] { world.recv(Floats(1 << 20), 0); },
                                       {"rank 0 waited in send for rank 1"});
        }
      },
      {.sizes = {2}, .options = {.timeout = gw::Seconds(0.5)}, .built_in_only = true});
}

TEST_CASE("a rank that throws or returns early is named without waiting for the deadline") {
  for (const bool throws : {true, false}) {
    on_every_backend(
        [&](gw::AnyBackend& world) {
          world.barrier();
          if (world.rank() == 1 && throws) throw test::Quit();
          if (world.rank() == 1) return;
          check_error<gw::PeerFailure>([&] { world.all_reduce(Floats(5000)); },
                                       {"stopped in all_reduce because", "rank 1 "});
        },
        three_ranks());
  }
}

TEST_CASE("a late rank that ends right after its last call is no failure") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(400));
        std::array sum{1};
        world.all_reduce(sum);
        CHECK(sum[0] == 4);
      },
      {.sizes = {4}, .built_in_only = true});
}

TEST_CASE("recv_any ends when nobody is left to send") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        if (world.rank() == 0)
          check_error<gw::PeerFailure>([&] { world.recv_any(Floats(1)); }, {"recv_any", "has already"});
      },
      three_ranks());
}

TEST_CASE("on every backend, ranks that outnumber the cores sleep while they wait") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto seconds_at_work = [] {
          timespec time{};
          clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
          return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
        };
        Floats values(5000);
        world.all_reduce(values);
        std::array busy{-seconds_at_work()};
        if (world.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(500));
        world.all_reduce(values);
        busy[0] += seconds_at_work();
        world.all_reduce(busy);
        CHECK(busy[0] < 0.5);  // Ranks that spun would take that on each core.
      },
      {.sizes = {4}});
}
