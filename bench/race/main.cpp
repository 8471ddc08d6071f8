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

const Layout usual{matrices(floats, 25)};

constexpr int rounds = 9;
constexpr std::array codecs{"none", "fp16",           "quantize:8", "quantize:4",
                            "sign", "topk:0.01+fp16", "dgc:0.001",  "powersgd:4"};

class Races {
 public:
  Races(gw::AnyBackend& world, std::vector<std::string> arguments)
      : world_(world), arguments_(std::move(arguments)) {}

  void host() {
    ByHand peer(world_, floats);
    Ours own(world_, usual, gw::Dense{});
    Ours shared(world_, {usual.shapes, true}, gw::Dense{});
    Ours many(world_, {matrices(floats, 5000)}, gw::Dense{});
    const auto ms = time({peer.allreduce_then_adamw(), own.racer(), shared.racer(), many.racer()});
    report("dense", ms[1], ms[0]);
    report("dense, allocate", ms[2], ms[0]);
    report("dense, 5000 tensors", ms[3], ms[1]);
    threads(peer);
  }

  void codecs_on_host() {
    ByHand peer(world_, floats);
    for (const std::string& spec :
         arguments_.empty() ? std::vector<std::string>(codecs.begin() + 1, codecs.end()) : arguments_) {
      Ours ours(world_, usual, gw::parse_codec(spec));
      warm_up(ours.racer());
      const auto ms = medians(world_, 2 * rounds + 1, {peer.allreduce_then_adamw(), ours.racer()});
      report(spec, ms[1], ms[0]);
    }
  }

  /// The arguments are a model and specs. It has no peer, since one that sends all floats would take minutes.
  void steps() {
    const Layout layout{shapes_named(arguments_.at(0))};
    for (const std::string& spec : std::span(arguments_).subspan(1)) {
      Ours ours(world_, layout, gw::parse_codec(spec));
      warm_up(ours.racer());
      print({{"work", spec},
             {"model", arguments_[0]},
             {"tensors", layout.shapes.size()},
             {"ms", medians(world_, rounds, {ours.racer()})[0]}});
    }
  }

  /// Rank 1 sleeps.
  void two_threads() {
    on_rank_0([&] {
      run_here(1, [&](gw::AnyBackend& alone) {
        for (const std::string spec : {"topk:0.01+fp16", "quantize:8", "none"}) {
          Ours one(alone, usual, gw::parse_codec(spec), {.threads = 1}),
              two(alone, usual, gw::parse_codec(spec), {.threads = 2});
          const auto ms = medians(alone, 3 * rounds, {one.racer(), two.racer()});
          report(spec, ms[1], ms[0],
                 {{"same_bits",
                   std::ranges::equal(std::as_bytes(one.model.weights), std::as_bytes(two.model.weights))}});
        }
      });
    });
  }

  /// In bytes per weight: what a step sends, and what is resident beyond weights and gradients. The argument
  /// is a spec, or "local" for `LocalSgd` with outer momentum. Each needs a process of its own, whose heap is
  /// fresh.
  void bf16() {
    std::vector<gw::BFloat16> weights(floats, gw::BFloat16(1.0f)), gradient(floats);
    gw::Parameters parameters;
    usual.add_to(parameters, std::span(weights), std::span(gradient));
    GradientSource source(world_.rank());
    std::vector<float> drawn(floats);
    const auto measure = [&](double before, auto strategy) {
      std::uint64_t sent = 0;
      for (int step = 0; step < 4; ++step) {
        source.fill(drawn);
        std::ranges::transform(drawn, gradient.begin(), [](float value) { return gw::BFloat16(value); });
        sent = strategy.step().bytes_sent;
      }
      print({{"work", arguments_[0]},
             {"sent", static_cast<double>(sent) / floats},
             {"held", (resident_bytes() - before) / floats}});
    };
    const double before = resident_bytes();
    if (arguments_.at(0) != "local")
      return measure(before,
                     gw::DataParallel(world_, parameters, gw::parse_codec(arguments_[0]), gw::AdamW{}));
    measure(before, gw::LocalSgd(world_, parameters, gw::Dense{}, gw::AdamW{},
                                 gw::Sgd{.lr = 0.7f, .momentum = 0.9f}, {.period = 2}));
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
      Ours ours(world_, usual, gw::parse_codec(spec));
      if (spec.starts_with("topk") || spec.starts_with("dgc")) warm_up(ours.racer());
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
    Ours off(world_, usual, gw::Dense{});
    Ours on(world_, usual, gw::Dense{});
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
      run_here(1, [&](gw::AnyBackend& alone) {
        for (const std::size_t count : {10'000UL, 100'000UL, 1'000'000UL, floats}) {
          ByHand peer(alone, count);
          Ours ours(alone, {matrices(count)}, gw::Dense{}, {.threads = 1});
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

  /// The arguments are a spec and millions of weights. Memory is what is resident beyond weights and
  /// gradients after the steps, so each needs a process of its own too.
  void scale() {
    const std::size_t millions = std::stoul(arguments_.at(1)), count = millions * 1'000'000;
    const double before = resident_bytes();
    Ours ours(world_, {matrices(count, millions)}, gw::parse_codec(arguments_[0]));
    const double ms = medians(world_, 3, {ours.racer()})[0];
    const auto model = static_cast<double>(count * sizeof(float));
    print({{"work", arguments_[0]}, {"ms", ms}, {"models", (resident_bytes() - before) / model - 2}});
  }

 private:
  /// Residuals grow at first, and TCP's window too.
  static void warm_up(const Racer& racer) {
    for (int step = 0; step < 5; ++step) {
      racer.prepare();
      racer.run();
    }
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
        run_here(2, [&](gw::AnyBackend& pair) {
          Ours step(pair, usual, gw::Dense{});
          const double ms = medians(pair, rounds, {step.racer()})[0];
          if (pair.rank() == 0) ours.back() = ms;
        });
      });
    }
    report("dense, threads", timing::median(ours), timing::median(theirs));
  }

  /// It would warn that the launcher's other process is not among these ranks.
  static void run_here(int ranks, const std::function<void(gw::AnyBackend&)>& body) {
    gw::run_threads(ranks, body, {.log = [](std::string_view /*warning*/) {}});
  }

  void on_rank_0(const std::function<void()>& work) {
    if (world_.rank() == 0) work();
    world_.barrier();
  }

  std::vector<double> time(const std::vector<Racer>& racers) {
    return medians(world_, arguments_.empty() ? 2 * rounds + 1 : 5, racers);
  }

  std::uint64_t bytes_on_link() {
    world_.barrier();
    std::uint64_t bytes = 0;
    if (!arguments_.empty() &&
        !(std::ifstream("/sys/class/net/" + arguments_[0] + "/statistics/tx_bytes") >> bytes))
      throw std::runtime_error("there is no network interface " + arguments_[0]);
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
  std::vector<std::string> arguments_;  ///< Of the race. Those on a slow link take its interface.
};

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (Races::*)()> races{
      {"host", &Races::host},         {"codecs", &Races::codecs_on_host},
      {"steps", &Races::steps},       {"two_threads", &Races::two_threads},
      {"bf16", &Races::bf16},         {"all_reduce", &Races::all_reduce},
      {"link", &Races::link},         {"overlap", &Races::overlap},
      {"one_rank", &Races::one_rank}, {"scale", &Races::scale}};
  if (argc < 2 || !races.contains(argv[1])) {
    std::string names;
    for (const auto& race : races) names += (names.empty() ? "" : "|") + race.first;
    throw std::runtime_error("usage: race_mpi " + names + " [ARGUMENT...]");
  }
  gradwire::Mpi world;
  (Races(world, {argv + 2, argv + argc}).*races.at(argv[1]))();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
