// One member of a swarm, which trains until it is ended and prints a line for each step:
//
//   swarm_member CODEC PERIOD WEIGHTS BACKWARD_MS SILENCE_S [MEMBER...]
//
// A period of 0 is DataParallel, and any other is LocalSgd with a delay of a tenth of it. It listens on port
// 29500, and leaves in order on SIGTERM. A line has the time, the run's steps, the members, and the hash of
// the common weights or else 0.

#include <atomic>
#include <csignal>
#include <gradwire/gradwire.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>
#include <random>
#include <thread>

namespace gw = gradwire;

namespace {

std::atomic<bool> leaves = false;

struct Model {
  std::vector<float> weights, gradient, noise;
  gw::Parameters<> params;
  gw::Seconds backward_time;

  Model(std::size_t count, gw::Seconds time)
      : weights(count), gradient(count), noise(count), backward_time(time) {
    std::mt19937 random(std::random_device{}());
    for (float& value : noise) value = std::normal_distribution<float>()(random);
    const std::size_t length = gw::detail::ceil_div(count, std::size_t{25});
    for (std::size_t at = 0; at < count; at += length)
      params.add(std::to_string(at), {&weights[at], std::min(length, count - at)},
                 {&gradient[at], std::min(length, count - at)});
  }

  void backward() {
    const auto end = std::chrono::steady_clock::now() + backward_time;
    std::ranges::transform(weights, noise, gradient.begin(), std::plus());
    std::this_thread::sleep_until(end);
  }
};

void train(auto strategy, Model& model, const auto& hash) {
  while (!leaves) {
    model.backward();
    const gw::StepResult result = strategy.step();
    const gw::Seconds now = std::chrono::steady_clock::now().time_since_epoch();
    std::cout << std::fixed << now.count() << ' ' << strategy.steps() << ' ' << strategy.world().size() << ' '
              << hash(strategy, result) << std::endl;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 5)
    throw std::runtime_error("usage: swarm_member CODEC PERIOD WEIGHTS BACKWARD_MS SILENCE_S [MEMBER...]");
  static_cast<void>(std::signal(SIGTERM, [](int /*signal*/) { leaves = true; }));
  const gw::AnyCodec codec = gw::parse_codec(words[0]);
  const int period = std::stoi(words[1]);
  Model model(std::stoul(words[2]), gw::Seconds(std::stod(words[3]) / 1e3));
  gw::Swarm world({.listen = "0.0.0.0:29500",
                   .join{words.begin() + 5, words.end()},
                   .silence = gw::Seconds(std::stod(words[4]))});
  if (period == 0) {
    train(gw::DataParallel(world, model.params, codec, gw::AdamW{}), model,
          [&](auto& /*dp*/, const gw::StepResult& /*result*/) { return gw::weights_hash(model.params); });
    return 0;
  }
  train(gw::LocalSgd(world, model.params, codec, gw::AdamW{}, gw::DiLoCoOptions().outer,
                     {.period = period, .delay = period / 10}),
        model, [](auto& local, const gw::StepResult& result) {
          std::uint64_t hash = 0;
          if (!result.drift) return hash;
          local.visit_state([&](const gw::State& state) {
            if (state.name == "anchor") hash = gw::detail::hash_bytes(state.values.bytes(), hash);
          });
          return hash;
        });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
