// Races gw::Tcp against MPI on the same ranks, and prints a JSON object for each result. See bench/race_all,
// which runs it on test hosts.
//
// Ranks meet in MPI between the runs, since MPI may hold the end of a message until its sender's next call.

#include <gradwire/mpi.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

#include "racers.hpp"

using namespace race;

namespace {

std::string draw_secret(gw::AnyBackend& mpi) {
  std::random_device random;
  std::array secret{random(), random(), random(), random()};
  mpi.broadcast(secret, 0);
  return nlohmann::json(secret).dump();
}

gw::Tcp join(gw::AnyBackend& mpi, bool encrypt) {
  return gw::Tcp({"10.77.0.1:29500", mpi.rank(), mpi.size(), draw_secret(mpi), encrypt});
}

/// The arguments are megabytes, seconds of idling before each call, and the number of rounds.
nlohmann::json all_reduce(gw::AnyBackend& mpi, const std::vector<std::string>& arguments) {
  std::vector<float> data(static_cast<std::size_t>(std::stod(arguments.at(0)) * 1e6) / sizeof(float));
  const auto idle = [&] { std::this_thread::sleep_for(gw::Seconds(std::stod(arguments.at(1)))); };
  gw::Tcp encrypted = join(mpi, true), plain = join(mpi, false);
  const auto by_mpi = [&] {
    MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
  const std::vector<double> ms = medians(
      mpi, std::stoi(arguments.at(2)),
      {{[&] { encrypted.all_reduce(data); }, idle}, {[&] { plain.all_reduce(data); }, idle}, {by_mpi, idle}});
  return {{"tls", ms[0]}, {"plain", ms[1]}, {"mpi", ms[2]}};
}

/// The arguments are a model, a spec, and seconds of idling before each step.
nlohmann::json step(gw::AnyBackend& mpi, const std::vector<std::string>& arguments) {
  gw::Tcp tcp = join(mpi, true);
  const Layout layout{shapes_named(arguments.at(0))};
  Ours over_tcp(tcp, layout, gw::parse_codec(arguments.at(1))),
      over_mpi(mpi, layout, gw::parse_codec(arguments[1]));
  std::vector racers{over_tcp.racer(), over_mpi.racer()};
  medians(mpi, 3, racers);  // Residuals grow at first.
  for (Racer& racer : racers) {
    racer.prepare = [&, backward = racer.prepare] {
      backward();
      std::this_thread::sleep_for(gw::Seconds(std::stod(arguments.at(2))));
    };
  }
  const std::vector<double> ms = medians(mpi, 9, racers);
  return {{"tls", ms[0]}, {"mpi", ms[1]}};
}

/// The step of a `Swarm` beside that of `Tcp`, with its backward. The arguments are a model and a spec. Steps
/// follow each other as in training, since a barrier between them would add or hide a flight.
nlohmann::json swarm(gw::AnyBackend& mpi, const std::vector<std::string>& arguments) {
  constexpr int steps = 10;
  gw::Tcp tcp = join(mpi, true);
  gw::SwarmOptions options{.listen = "0.0.0.0:29501", .min_ranks = mpi.size(), .secret = draw_secret(mpi)};
  if (mpi.rank() > 0) options.join = {"10.77.0.1:29501"};
  gw::Swarm members(options);
  const Layout layout{shapes_named(arguments.at(0))};
  Ours over_tcp(tcp, layout, gw::parse_codec(arguments.at(1))),
      in_swarm(members, layout, gw::parse_codec(arguments[1]));
  const auto train = [](const Racer& one_step) {
    return Racer{[=] {
      for (int step = 0; step < steps; ++step) {
        one_step.prepare();
        one_step.run();
      }
    }};
  };
  const std::vector<double> ms = medians(mpi, 3, {train(over_tcp.racer()), train(in_swarm.racer())});
  return {{"tcp", ms[0] / steps}, {"swarm", ms[1] / steps}};
}

/// `LocalSgd` with 4 bits and a period of 30, on 25M weights whose backward is a sleep of 100 ms. The
/// arguments are the delay and the fragments. All that a step takes beyond the median one counts as waiting.
nlohmann::json local(gw::AnyBackend& mpi, const std::vector<std::string>& arguments) {
  constexpr int period = 30, periods = 4;
  gw::Tcp tcp = join(mpi, true);
  Model model(tcp, {shapes_named("25x1M")});
  gw::LocalSgd local(
      tcp, model.parameters, gw::Quantize<4>{}, gw::AdamW{}, gw::DiLoCoOptions().outer,
      {.period = period, .delay = std::stoi(arguments.at(0)), .fragments = std::stoi(arguments.at(1))});
  std::vector<double> steps;
  for (int step = -2 * period; step < periods * period; ++step) {  // The first periods touch new memory.
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
    model.backward();
    std::this_thread::sleep_until(end);
    const double seconds = timing::seconds_of([&] { local.step(); });
    if (step >= 0) steps.push_back(seconds);
  }
  local.flush();
  const double usual = timing::median(steps),
               all = std::reduce(steps.begin(), steps.end()) / (periods * period);
  std::array share{(all - usual) / (0.1 + all)};
  tcp.all_reduce(share, gw::Op::max);
  return {{"median_ms", 1e3 * usual}, {"mean_ms", 1e3 * all}, {"waiting", share[0]}};
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string race = argc > 1 ? argv[1] : "";
  const std::map<std::string, decltype(&step)> races{
      {"all_reduce", all_reduce}, {"step", step}, {"swarm", swarm}, {"local", local}};
  if (!races.contains(race))
    throw std::runtime_error("usage: race_tcp all_reduce|step|swarm|local ARGUMENT...");
  gw::Mpi mpi;
  const nlohmann::json row = races.at(race)(mpi, {argv + 2, argv + argc});
  if (mpi.rank() == 0) std::cout << row << std::endl;
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
