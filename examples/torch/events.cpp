// A stateful LSTM flags events in long signals: mpiexec -n 2 torch_events
// In an event, a noisy wave runs twice as fast. The LSTM reads a stretch at a time, and keeps its state.

#include <torch/torch.h>

#include <cmath>
#include <gradwire/mpi.hpp>
#include <gradwire/torch.hpp>
#include <iostream>
#include <random>
#include <stdexcept>

namespace gw = gradwire;

namespace {

constexpr std::int64_t batch_rows = 8, stretch = 16, hidden_size = 24;

struct Signal {
  std::vector<float> values, events;
};

Signal generate(std::mt19937_64& random) {
  Signal signal;
  std::normal_distribution<float> noise(0, 0.3f);
  bool in_event = false;
  double phase = 0;
  for (int left = std::uniform_int_distribution(1000, 3000)(random); left > 0; --left) {
    if (std::bernoulli_distribution(in_event ? 0.01 : 0.003)(random)) in_event = !in_event;
    phase += in_event ? 0.8 : 0.4;
    signal.values.push_back(static_cast<float>(std::sin(phase)) + noise(random));
    signal.events.push_back(in_event ? 1 : 0);
  }
  return signal;
}

/// Each tensor is rows by time. `real` is false where a row has run out.
struct Stretches : gw::SequenceBatch {
  torch::Tensor values, events, real;
};

/// This rank's share of some generated signals, stretch by stretch.
class Signals {
 public:
  Signals(const gw::Mpi& world, std::size_t count, std::uint64_t seed)
      : signals_(generate_all(count, seed)),
        stream_(lengths(), {.stretch = stretch, .rank = world.rank(), .ranks = world.size()}) {}

  void restart(std::int64_t pass) { stream_.restart(pass); }

  std::optional<Stretches> next(std::size_t rows) {
    const std::optional<gw::SequenceBatch> plan = stream_.next(rows);
    if (!plan) return std::nullopt;
    const auto zeros = [&] { return torch::zeros({std::ssize(plan->rows), stretch}); };
    Stretches batch{*plan, zeros(), zeros(), zeros().to(torch::kBool)};
    std::int64_t number = 0;
    for (const auto& [sequence, begin, length] : plan->rows) {
      std::copy_n(signals_[sequence].values.data() + begin, length, batch.values[number].data_ptr<float>());
      std::copy_n(signals_[sequence].events.data() + begin, length, batch.events[number].data_ptr<float>());
      std::fill_n(batch.real[number++].data_ptr<bool>(), length, true);
    }
    return batch;
  }

 private:
  static std::vector<Signal> generate_all(std::size_t count, std::uint64_t seed) {
    std::mt19937_64 random(seed);
    std::vector<Signal> signals(count);
    for (Signal& signal : signals) signal = generate(random);
    return signals;
  }

  [[nodiscard]] std::vector<std::size_t> lengths() const {
    std::vector<std::size_t> all(signals_.size());
    std::ranges::transform(signals_, all.begin(), [](const Signal& signal) { return signal.values.size(); });
    return all;
  }

  std::vector<Signal> signals_;
  gw::SequenceStream stream_;
};

class Detector : public torch::nn::Module {
 public:
  /// A logit for each row and time. The state goes on to the next call, and the gradient does not.
  torch::Tensor forward(const torch::Tensor& values) {
    const auto [outputs, state] = lstm_(values.unsqueeze(2), std::tuple(state_[0], state_[1]));
    state_ = torch::stack({std::get<0>(state), std::get<1>(state)}).detach();
    return head_(outputs).squeeze(2);
  }

  void reset_state(std::size_t row) { state_.select(2, static_cast<std::int64_t>(row)).zero_(); }

 private:
  torch::nn::LSTM lstm_ =
      register_module("lstm", torch::nn::LSTM(torch::nn::LSTMOptions(1, hidden_size).batch_first(true)));
  torch::nn::Linear head_ = register_module("head", torch::nn::Linear(hidden_size, 1));
  torch::Tensor state_ = torch::zeros({2, 1, batch_rows, hidden_size});
};

void detect(gw::Mpi& world) {
  torch::set_num_threads(1);
  torch::manual_seed(0);
  Detector detector;
  auto params = gw::parameters(detector);
  gw::DataParallel dp(world, params, gw::Fp16{}, gw::Adam{.lr = 0.01f}, {.clip_norm = 1});
  gw::TorchModel model(detector, [&](const Stretches& batch, gw::BatchContext& context) {
    const torch::Tensor logits = detector.forward(batch.values).masked_select(batch.real),
                        events = batch.events.masked_select(batch.real);
    for (std::int64_t i = 0; i < logits.numel() && !detector.is_training(); ++i)
      context.metrics.add_auc("auc", logits.data_ptr<float>()[i], events.data_ptr<float>()[i] > 0);
    return torch::binary_cross_entropy_with_logits(logits, events);
  });

  const auto report = [&](const gw::EpochReport& epoch) {
    if (world.rank() == 0)
      std::cout << "epoch " << epoch.epoch << ": auc " << epoch.validation["auc"] << std::endl;
  };
  gw::Trainer trainer(model, dp, {.epochs = 50, .batch_size = batch_rows, .on_epoch = report});
  gw::EarlyStopping stopping({.metric = "validation/auc", .goal = gw::Goal::higher, .min_delta = 0.002}, 3);
  trainer.add(stopping);
  const std::vector<gw::EpochReport> epochs = trainer.fit(Signals(world, 64, 1), Signals(world, 16, 2));
  if (!std::isfinite(epochs.back().validation.loss)) throw std::runtime_error("training has diverged.");
}

}  // namespace

int main() try {
  gw::Mpi world;
  detect(world);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
