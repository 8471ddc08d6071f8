#pragma once

// The two sides of a race, and the clock.

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <gradwire/gradwire.hpp>
#include <random>
#include <span>
#include <vector>

#include "../hand_written.hpp"
#include "../timing.hpp"
#include "shapes.hpp"

namespace race {

namespace gw = gradwire;

struct Racer {
  std::function<void()> run;
  std::function<void()> prepare = [] {};  ///< Before each run, and not timed.
};

/// The racers take turns. Each gets the median of its slowest rank's times, after a round that does not
/// count.
inline std::vector<double> medians(gw::AnyBackend& world, int rounds, const std::vector<Racer>& racers) {
  std::vector<std::vector<double>> times(racers.size());
  for (int round = -1; round < rounds; ++round) {
    for (std::size_t i = 0; i < racers.size(); ++i) {
      racers[i].prepare();
      const double time = 1e3 * timing::seconds_of(world, racers[i].run);
      if (round >= 0) times[i].push_back(time);
    }
  }
  std::vector<double> result;
  for (std::vector<double>& each : times) {
    world.all_reduce(each, gw::Op::max);
    result.push_back(timing::median(each));
  }
  return result;
}

/// Normal gradients, which differ by rank and from step to step.
class GradientSource {
 public:
  explicit GradientSource(int rank) : random_(static_cast<unsigned>(rank)), pool_(2 * run + 1) {
    std::normal_distribution<float> normal(0, 1e-2f);
    for (float& value : pool_) value = normal(random_);
  }

  void fill(std::span<float> gradient) {
    for (std::size_t at = 0; at < gradient.size(); at += run)
      std::copy_n(&pool_[random_() % run], std::min(run, gradient.size() - at), &gradient[at]);
  }

 private:
  static constexpr std::size_t run = 250'007;
  std::mt19937 random_;
  std::vector<float> pool_;
};

/// The tensors lie in reverse order, so that a bucket must be packed.
struct Layout {
  Shapes shapes;
  bool shared = false;  ///< From `world.allocate`.

  [[nodiscard]] std::size_t count() const {
    std::size_t count = 0;
    for (const gw::Shape& shape : shapes) count += gw::detail::element_count(shape).value();
    return count;
  }

  template <class E>
  void add_to(gw::Parameters<>& parameters, std::span<E> weights, std::span<E> gradient) const {
    std::size_t at = count();
    for (const gw::Shape& shape : shapes) {
      const std::size_t size = gw::detail::element_count(shape).value();
      at -= size;
      parameters.add(std::to_string(at), weights.subspan(at, size), gradient.subspan(at, size), shape);
    }
  }
};

class Model {
 public:
  Model(gw::AnyBackend& world, const Layout& layout) : source_(world.rank()) {
    if (layout.shared) {
      shared_ = world.allocate<float>(2 * layout.count());
    } else {
      own_.resize(2 * layout.count());
    }
    const std::span<float> both = layout.shared ? shared_.span() : std::span(own_);
    weights = both.first(layout.count());
    gradient = both.last(layout.count());
    std::ranges::fill(weights, 1.0f);
    layout.add_to(parameters, weights, gradient);
  }

  void backward() { source_.fill(gradient); }

  std::span<float> weights, gradient;
  gw::Parameters<> parameters;

 private:
  GradientSource source_;
  std::vector<float> own_;
  gw::Buffer<float> shared_;
};

/// A step of gradwire.
template <class Codec = gw::AnyCodec>
struct Ours {
  Ours(gw::AnyBackend& world, const Layout& layout, const Codec& codec, const gw::SyncOptions& options = {})
      : model(world, layout), step(world, model.parameters, codec, gw::AdamW{}, options) {}

  Racer racer() {
    return {[this] { step.step(); }, [this] { model.backward(); }};
  }

  Model model;
  gw::DataParallel<gw::AnyBackend, Codec, gw::AdamW> step;
};

/// What a C++ user writes today.
struct ByHand {
  ByHand(gw::AnyBackend& world, std::size_t count) : model(world, {matrices(count)}), m(count), v(count) {}

  Racer allreduce_then_adamw() {
    const auto run = [this] {
      int ranks = 0;
      MPI_Comm_size(MPI_COMM_WORLD, &ranks);
      MPI_Allreduce(MPI_IN_PLACE, model.gradient.data(), static_cast<int>(m.size()), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
      hand_written_mean_adamw(model.weights, model.gradient, m, v, ranks);
    };
    return {run, [this] { model.backward(); }};
  }

  Model model;
  std::vector<float> m, v;
};

}  // namespace race
