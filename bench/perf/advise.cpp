// Ranks the codecs by the time of a step, from real exchanges of a sample of the model.

#include <algorithm>

#include <cmath>

#include "measure.hpp"
#include "report.hpp"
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
    constexpr int meetings = 50;
    link_.seconds_per_message = slowest_median([&] {
      return seconds_of(world_,
                        [&] {
                          for (int i = 0; i < meetings; ++i) world_.barrier();
                        }) /
             meetings / (world_.size() - 1);
    });
    dense_ = measure(world_, "none");
    link_.bytes_per_second = dense_.bytes / dense_.exchange_ms * 1e3;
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
    return {codec.describe(), measure(alone_, spec).exchange_ms + link_ms, traffic.bytes};
  }

 private:
  /// After a run that does not count.
  double slowest_median(const std::function<double()>& run) {
    run();
    std::vector<double> times{run(), run(), run()};
    world_.all_reduce(times, gw::Op::max);
    return timing::median(times);
  }

  Advice measure(gw::AnyBackend& ranks, const std::string& spec) {
    const auto sync = bench_.averager(ranks, spec, sample_, {});
    std::uint64_t bytes = 0;
    const double seconds = slowest_median([&] {
      sync->set_gradient(gradient_);
      return seconds_of(world_, [&] { bytes = sync->average(); });
    });
    return {gw::parse_codec(spec).describe(), 1e3 * scale_ * seconds, scale_ * static_cast<double>(bytes)};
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
        "advise needs two ranks or more. Start it with mpiexec, on the hosts of your trainer.");
  Adviser adviser(settings, world, bench);
  std::vector<Advice> advice{adviser.advice_on("none")};
  for (const std::string& spec : settings.codecs.empty() ? usual_codecs() : settings.codecs) {
    if (!gw::parse_codec(spec).traits().identity) advice.push_back(adviser.advice_on(spec));
  }
  if (world.rank() == 0) report_advice(settings, world.size(), adviser.link(), advice);
}

}  // namespace perf
