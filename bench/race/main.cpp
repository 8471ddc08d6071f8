// Races gradwire against its peers on two MPI ranks, and prints a JSON object for each result. See
// bench/race_all, which runs it.

#include <unistd.h>

#include <array>
#include <fstream>
#include <gradwire/mpi.hpp>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "racers.hpp"

using namespace race;

namespace {

constexpr std::size_t floats = 25'000'000;

constexpr int rounds = 9;
constexpr std::array codecs{"none", "fp16",           "quantize:8", "quantize:4",
                            "sign", "topk:0.01+fp16", "dgc:0.001",  "powersgd:4"};

class Races {
 public:
  Races(gw::AnyBackend& world, std::string interface) : world_(world), interface_(std::move(interface)) {}

  void host() {
    ByHand peer(world_, floats);
    Ours own(world_, {floats}, gw::Dense{});
    Ours shared(world_, {.count = floats, .shared = true}, gw::Dense{});
    Ours many(world_, {floats, 5000}, gw::Dense{});
    const auto ms = time({peer.allreduce_then_adamw(), own.racer(), shared.racer(), many.racer()});
    report("dense", ms[1], ms[0]);
    report("dense, allocate", ms[2], ms[0]);
    report("dense, 5000 tensors", ms[3], ms[1]);
    threads(peer);
  }

  void all_reduce() {
    for (const std::size_t bytes : {1UL << 10U, 4UL << 10U, 16UL << 10U, 64UL << 10U, 256UL << 10U,
                                    1UL << 20U, 4UL << 20U, 16UL << 20U, 100UL << 20U}) {
      std::vector<float> data(bytes / sizeof(float));
      const std::size_t repeats = std::clamp<std::size_t>((16 << 20) / bytes, 1, 1000);
      const auto peer = [&] {
        MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                      MPI_COMM_WORLD);
      };
      const auto ms =
          medians(world_, 3 * rounds,
                  {{repeated(repeats, peer)}, {repeated(repeats, [&] { world_.all_reduce(data); })}});
      const auto each = static_cast<double>(repeats);
      report("all_reduce", ms[1] / each, ms[0] / each, {{"bytes", bytes}});
    }
  }

  void link() {
    ByHand peer(world_, floats);
    for (const std::string spec : codecs) {
      Ours ours(world_, layout_for(spec, floats), gw::parse_codec(spec));
      const auto ms = time({peer.allreduce_then_adamw(), ours.racer()});
      ours.model.backward();
      const std::uint64_t before = bytes_on_link();
      const std::uint64_t sent = ours.step.step().bytes_sent;
      report(spec, ms[1], ms[0], {{"bytes_sent", sent}, {"link_bytes", bytes_on_link() - before}});
    }
  }

  /// Backward sleeps for as long as a step takes, and releases 25 tensors at an even pace.
  void overlap() {
    static constexpr std::size_t tensors = 25;
    Ours off(world_, {floats, tensors}, gw::Dense{});
    Ours on(world_, {floats, tensors}, gw::Dense{});
    const gw::Seconds backward(time({off.racer()})[0] / 1000);
    const auto racer = [&](Ours<gw::Dense>& ours, bool overlapped) {
      const auto run = [&ours, overlapped, backward] {
        const auto start = std::chrono::steady_clock::now();
        if (overlapped) ours.step.begin();
        for (std::size_t done = 1; done <= tensors; ++done) {
          std::this_thread::sleep_until(start + backward * done / tensors);
          ours.step.ready({tensors - done});
        }
        ours.step.step();
      };
      return Racer{run, ours.racer().prepare};
    };
    const auto ms = time({racer(off, false), racer(on, true)});
    report("overlap", ms[1], ms[0]);
  }

  void one_rank() {
    on_rank_0([&] {
      gw::run_threads(1, [&](gw::AnyBackend& alone) {
        for (const std::size_t count : {10'000UL, 100'000UL, 1'000'000UL, floats}) {
          ByHand peer(alone, count);
          Ours ours(alone, {count}, gw::Dense{});
          const auto by_hand = [&] {
            if (hand_written_norm(peer.model.gradient) < 1e30)
              hand_written_adamw(peer.model.weights, peer.model.gradient, peer.m, peer.v);
          };
          const std::size_t repeats = std::max<std::size_t>(1, 5'000'000 / count);
          peer.model.backward();
          ours.model.backward();
          const auto ms = medians(alone, 5 * rounds,
                                  {{repeated(repeats, by_hand)}, {repeated(repeats, ours.racer().run)}});
          const auto each = static_cast<double>(repeats);
          report("one rank", ms[1] / each, ms[0] / each, {{"count", count}});
        }
      });
    });
  }

  /// Memory is what is resident beyond weights and gradients, after the steps.
  void scale() {
    for (const std::string spec : codecs) {
      for (const std::size_t count : {floats, 10 * floats}) {
        const double before = resident_bytes();
        Ours ours(world_, layout_for(spec, count), gw::parse_codec(spec));
        const double ms = medians(world_, 3, {ours.racer()})[0];
        const auto model = static_cast<double>(count * sizeof(float));
        print({{"work", spec},
               {"count", count},
               {"ms", ms},
               {"models", (resident_bytes() - before) / model - 2}});
      }
    }
  }

 private:
  /// One tensor is the hardest case for memory, but `PowerSgd` needs matrices.
  static Layout layout_for(const std::string& spec, std::size_t count) {
    return {count, spec.starts_with("powersgd") ? std::max<std::size_t>(1, count / 1'000'000) : 1};
  }

  static std::function<void()> repeated(std::size_t times, std::function<void()> run) {
    return [times, run = std::move(run)] {
      for (std::size_t i = 0; i < times; ++i) run();
    };
  }

  /// Rank 1 sleeps while rank 0 runs both threads, and wakes for the peer's turns.
  void threads(ByHand& peer) {
    std::vector<double> ours;
    std::vector<double> theirs;
    for (int turn = 0; turn < 3; ++turn) {
      theirs.push_back(time({peer.allreduce_then_adamw()})[0]);
      ours.push_back(0);
      on_rank_0([&] {
        gw::run_threads(2, [&](gw::AnyBackend& pair) {
          Ours step(pair, {floats}, gw::Dense{});
          const double ms = medians(pair, rounds, {step.racer()})[0];
          if (pair.rank() == 0) ours.back() = ms;
        });
      });
    }
    report("dense, threads", timing::median(ours), timing::median(theirs));
  }

  void on_rank_0(const std::function<void()>& work) {
    if (world_.rank() == 0) work();
    world_.barrier();
  }

  std::vector<double> time(const std::vector<Racer>& racers) {
    return medians(world_, interface_.empty() ? 2 * rounds + 1 : 5, racers);
  }

  std::uint64_t bytes_on_link() {
    world_.barrier();
    std::uint64_t bytes = 0;
    if (!interface_.empty() &&
        !(std::ifstream("/sys/class/net/" + interface_ + "/statistics/tx_bytes") >> bytes))
      throw std::runtime_error("there is no network interface " + interface_);
    return bytes;
  }

  static double resident_bytes() {
    double size = 0;
    double resident = 0;
    std::ifstream("/proc/self/statm") >> size >> resident;
    return resident * static_cast<double>(sysconf(_SC_PAGESIZE));
  }

  void report(const std::string& work, double ms, double peer_ms, nlohmann::json row = {}) const {
    row["work"] = work;
    row["ms"] = ms;
    row["peer_ms"] = peer_ms;
    row["ratio"] = peer_ms / ms;
    print(row);
  }

  void print(const nlohmann::json& row) const {
    if (world_.rank() == 0) std::cout << row << std::endl;
  }

  gw::AnyBackend& world_;
  std::string interface_;  ///< Of a slow link, if there is one.
};

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (Races::*)()> races{
      {"host", &Races::host},       {"all_reduce", &Races::all_reduce}, {"link", &Races::link},
      {"overlap", &Races::overlap}, {"one_rank", &Races::one_rank},     {"scale", &Races::scale}};
  if (argc < 2 || argc > 3 || !races.contains(argv[1]))
    throw std::runtime_error("usage: race_mpi host|all_reduce|link|overlap|one_rank|scale [INTERFACE]");
  gradwire::Mpi world({.log = [](std::string_view line) { std::cerr << line << '\n'; }});
  (Races(world, argc == 3 ? argv[2] : "").*races.at(argv[1]))();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
