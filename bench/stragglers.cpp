// Samples per second that each strategy learns from, when one of four workers is ten times slower. A step's
// time is a sleep, so that the cores are free for the exchange.

#include <gradwire/gradwire.hpp>
#include <iomanip>
#include <iostream>
#include <vector>

namespace gw = gradwire;

namespace {

constexpr int workers = 4;
constexpr gw::Seconds step_time(0.02);

/// As many weights as gradwire-train's MLP has.
struct Sleeper {
  std::vector<float> weights = std::vector<float>(535'818), gradient = weights;
  gw::Parameters<> parameters;
  gw::Seconds time;

  explicit Sleeper(gw::Seconds each) : time(each) { parameters.add("weights", weights, gradient); }

  double train_batch(const std::vector<char>& /*data*/, gw::Batch /*batch*/) {
    std::this_thread::sleep_for(time);
    std::ranges::fill(gradient, 1e-3f);
    return 0;
  }
  static gw::Score evaluate_batch(const std::vector<char>& /*data*/, gw::Batch /*batch*/) { return {}; }
};

struct Entrant {
  const char* name;
  int servers;
  gw::AnyStrategy (*make)(gw::AnyBackend&, gw::Parameters<>&);
};

gw::AnyOptimizer sgd() { return gw::Sgd{.lr = 0.01f, .momentum = 0.9f}; }

/// Gradients that were dropped do not count.
double samples_per_second(const Entrant& entrant, double slowness) {
  double rate = 0;
  gw::run_threads(workers + entrant.servers, [&](gw::Threads& world) {
    Sleeper model(step_time * (world.rank() == 1 ? slowness : 1));
    gw::AnyStrategy strategy = entrant.make(world, model.parameters);
    if (strategy.is_server()) return strategy.serve();
    gw::Trainer trainer(model, strategy, {.batch_size = 64});
    const std::vector<char> data(std::size_t{64} * workers * 96);
    strategy.world().barrier();
    gw::detail::Stopwatch watch;
    const gw::EpochReport report = trainer.fit(data).back();
    if (world.rank() == 0) rate = static_cast<double>(report.train.samples) / watch.lap();
  });
  return rate;
}

}  // namespace

int main() {
  using World = gw::AnyBackend;
  using Tensors = gw::Parameters<>;
  using Any = gw::AnyStrategy;
  const std::vector<Entrant> entrants{
      {"DataParallel", 0,
       [](World& w, Tensors& t) -> Any { return gw::DataParallel(w, t, gw::Dense{}, sgd()); }},
      {"server, rounds", 1,
       [](World& w, Tensors& t) -> Any { return gw::ParameterServer(w, t, gw::Dense{}, sgd()); }},
      {"server, 1 backup worker", 1,
       [](World& w, Tensors& t) -> Any {
         return gw::ParameterServer(w, t, gw::Dense{}, sgd(), {.backup_workers = 1});
       }},
      {"server, asynchronous", 1,
       [](World& w, Tensors& t) -> Any {
         return gw::ParameterServer(w, t, gw::Dense{}, sgd(),
                                    {.asynchronous = true, .staleness = gw::Staleness::dana});
       }},
      {"elastic, asynchronous", 1,
       [](World& w, Tensors& t) -> Any {
         return gw::ElasticAveraging(w, t, gw::Dense{}, sgd(), {.asynchronous = true});
       }},
      {"LocalSgd", 0, [](World& w, Tensors& t) -> Any { return gw::LocalSgd(w, t, gw::Dense{}, sgd()); }}};

  std::cout << "samples/s, and their ratio to DataParallel's\n"
            << std::setw(44) << "all alike" << std::setw(18) << "one 10x slower\n"
            << std::fixed;
  std::array<double, 2> dense{};
  for (const Entrant& entrant : entrants) {
    const std::array rates{samples_per_second(entrant, 1), samples_per_second(entrant, 10)};
    if (&entrant == entrants.data()) dense = rates;
    std::cout << std::left << std::setw(27) << entrant.name << std::right;
    for (std::size_t i = 0; i < rates.size(); ++i)
      std::cout << std::setw(10) << std::setprecision(0) << rates[i] << std::setw(6) << std::setprecision(2)
                << rates[i] / dense[i] << 'x';
    std::cout << '\n' << std::flush;
  }
}
