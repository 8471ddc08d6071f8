// Ranks the codecs by the time of a step, from real exchanges of a sample of the model, and picks a strategy.

#include <algorithm>
#include <array>
#include <cmath>

#include "measure.hpp"
#include "report.hpp"
#include "strategy_advice.hpp"
#include "traffic.hpp"

namespace perf {
namespace {

/// Square matrices of up to one bucket each: enough to outgrow a cache, and few enough to take seconds.
Tensors sample_of(std::uint64_t parameters) {
  const auto side =
      std::min<std::size_t>(1024, static_cast<std::size_t>(std::sqrt(static_cast<double>(parameters))));
  return {std::min<std::size_t>(8, parameters / (side * side)), side, side};
}

class Adviser {
 public:
  Adviser(const Settings& settings, gw::AnyBackend& world, const Bench& bench)
      : settings_(settings),
        world_(world),
        bench_(bench),
        sample_(sample_of(settings.parameters)),
        scale_(static_cast<double>(settings.parameters) / static_cast<double>(sample_.count())),
        gradient_(random_gradient(world.rank(), sample_.count())),
        alone_(world.split(world.rank())) {
    for (int other = 1; other < world_.size(); ++other)
      link_.round_trip_seconds = std::max(link_.round_trip_seconds, seconds_to_answer(other, 1));
    constexpr int sends = 200;  // Each is a header and its data.
    link_.seconds_per_message =
        std::max(seconds_to_answer(1, sends) - seconds_to_answer(1, 1), 1e-9) / (2 * sends);
    dense_ = measure(world_, "none");
    link_.bytes_per_second = dense_.bytes / (dense_.exchange_ms - dense_.fixed_ms) * 1e3;
  }

  [[nodiscard]] LinkSpeed link() const { return link_; }

  Advice advice_on(const std::string& spec) {
    if (!settings_.model_ranks) return spec == "none" ? dense_ : measure(world_, spec);
    const gw::AnyCodec codec = gw::parse_codec(spec);
    const std::span<const float> bucket = std::span(gradient_).first(sample_.rows * sample_.columns);
    gw::Host host;
    std::vector<std::byte> message(codec.max_bytes(bucket.size()));
    message.resize(codec.encode(host, bucket, message, 0));
    const TrafficModel model(static_cast<std::size_t>(*settings_.model_ranks), gw::detail::Reach::network);
    const Traffic traffic =
        model.control() +
        scale_ * static_cast<double>(sample_.matrices) *
            model.bucket(codec, sample_.rows, codec.kept_in(host, message, bucket.size()), message.size());
    const double link_ms =
        1e3 * (traffic.bytes / link_.bytes_per_second + traffic.messages * link_.seconds_per_message);
    const double fixed_ms = 1e3 * fixed_seconds(world_, spec);
    return {codec.describe(), measure(alone_, spec).exchange_ms + link_ms + fixed_ms, traffic.bytes,
            fixed_ms};
  }

 private:
  /// After a run that does not count.
  double slowest_median(const std::function<double()>& run) {
    run();
    std::vector<double> times{run(), run(), run()};
    world_.all_reduce(times, gw::Op::max);
    return timing::median(times);
  }

  /// From when rank 0 begins so many short sends to `other` until it has the answer.
  double seconds_to_answer(int other, int sends) {
    return slowest_median([&] {
      const double seconds = timing::seconds_of([&] {
        std::array<float, 1> value{};
        for (int i = 0; i < sends && world_.rank() == 0; ++i) world_.send(value, other);
        for (int i = 0; i < sends && world_.rank() == other; ++i) world_.recv(value, 0);
        if (world_.rank() == other) world_.send(value, 0);
        if (world_.rank() == 0) world_.recv(value, other);
      });
      return world_.rank() == 0 ? seconds : 0;
    });
  }

  struct Exchange {
    double seconds, bytes;
  };

  Exchange exchange(gw::AnyBackend& ranks, const std::string& spec, const Tensors& tensors) {
    const auto sync = bench_.averager(ranks, spec, tensors, {});
    std::uint64_t bytes = 0;
    const double seconds = slowest_median([&] {
      sync->set_gradient(std::span(gradient_).first(tensors.count()));
      return seconds_of(world_, [&] { bytes = sync->average(); });
    });
    return {seconds, static_cast<double>(bytes)};
  }

  /// A step waits for as many round trips with one small matrix as with many large ones.
  double fixed_seconds(gw::AnyBackend& ranks, const std::string& spec) {
    constexpr std::size_t side = 64;
    return sample_.rows > side ? exchange(ranks, spec, {1, side, side}).seconds : 0;
  }

  /// Only what grows with the model is scaled to it.
  Advice measure(gw::AnyBackend& ranks, const std::string& spec) {
    const Exchange sample = exchange(ranks, spec, sample_);
    const double fixed = std::min(fixed_seconds(ranks, spec), 0.99 * sample.seconds);
    return {gw::parse_codec(spec).describe(), 1e3 * (fixed + scale_ * (sample.seconds - fixed)),
            scale_ * sample.bytes, 1e3 * fixed};
  }

  const Settings& settings_;
  gw::AnyBackend& world_;
  const Bench& bench_;
  Tensors sample_;
  double scale_;  ///< From the sample to the model.
  std::vector<float> gradient_;
  gw::AnyBackend alone_;
  Advice dense_;
  LinkSpeed link_;
};

}  // namespace

void advise(const Settings& settings, gw::AnyBackend& world, const Bench& bench) {
  if (world.size() == 1)
    throw gw::InvalidArgument(
        "advise needs two ranks or more. Start it with a launcher, on the hosts of your trainer.");
  Adviser adviser(settings, world, bench);
  std::vector<Advice> advice{adviser.advice_on("none")};
  for (const std::string& spec : settings.codecs.empty() ? usual_codecs() : settings.codecs) {
    if (!gw::parse_codec(spec).traits().identity) advice.push_back(adviser.advice_on(spec));
  }
  const auto advice_on = [&](const std::string& spec) {
    const auto found = std::ranges::find(advice, spec, &Advice::codec);
    return found != advice.end() ? *found : adviser.advice_on(spec);
  };
  const Advice lossless = advice_on("quantize:4");
  const Advice average = advice_on("two-bit");
  if (world.rank() == 0)
    report_advice(settings, world.size(), adviser.link(), advice,
                  choose_strategy(settings.step_ms, advice[0], lossless, average));
}

}  // namespace perf
