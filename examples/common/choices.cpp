#include "choices.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "signals.hpp"

namespace gw = gradwire;

namespace train {
namespace {

/// Without spaces, and in lower case.
std::string plain(std::string typed) {
  std::erase_if(typed, [](unsigned char c) { return std::isspace(c) != 0; });
  for (char& c : typed) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return typed;
}

std::vector<std::string> split(const std::string& typed, char separator) {
  std::vector<std::string> parts;
  std::istringstream in(typed + separator);
  for (std::string part; std::getline(in, part, separator);) parts.push_back(part);
  return parts;
}

double number_in(const std::string& typed, const std::string& flag) {
  if (const auto number = gw::detail::parse_number(typed); number && *number >= 0) return *number;
  throw std::runtime_error(flag + " has \"" + typed + "\" where it needs a number of 0 or more. See --help.");
}

gw::Schedule one_schedule(const std::string& spec, const std::string& flag) {
  const std::vector<std::string> parts = split(spec, ':');
  const auto is = [&](const char* name, std::size_t least, std::size_t most) {
    return parts[0] == name && parts.size() > least && parts.size() <= most + 1;
  };
  const auto number = [&](std::size_t i, double otherwise = 0) {
    return i < parts.size() ? number_in(parts[i], flag) : otherwise;
  };
  const auto moments = [&] {
    std::vector<gw::Moment> all;
    for (const std::string& part : split(parts[1], ',')) all.emplace_back(number_in(part, flag));
    return all;
  };
  if (is("constant", 0, 1)) return gw::Constant{number(1, 1)};
  if (is("cosine", 0, 1)) return gw::Cosine{number(1)};
  if (is("polynomial", 0, 2)) return gw::Polynomial{number(1, 1), number(2)};
  if (is("exponential", 1, 2)) return gw::Exponential{number(1), number(2, 1)};
  if (is("multistep", 1, 2)) return gw::MultiStep{moments(), number(2, 0.1)};
  if (is("restarts", 1, 2) && number(2) < 1e9 && number(2) == std::floor(number(2)))
    return gw::CosineRestarts{number(1), static_cast<int>(number(2, 1))};
  if (is("restarts-at", 1, 2)) return gw::CosineRestartsAt{moments(), number(2, 1)};
  if (is("warmup", 1, 2)) return gw::WarmUp{number(1), number(2)};
  throw std::runtime_error(flag + " has \"" + spec + "\", which is no schedule. See --help.");
}

gw::Schedule schedule_of(const std::string& spec, const std::string& flag) {
  gw::Schedule product;
  if (spec.empty()) return product;
  for (const std::string& part : split(plain(spec), '*'))
    product = product ? std::move(product) * one_schedule(part, flag) : one_schedule(part, flag);
  return product;
}

std::optional<gw::LossScaleOptions> loss_scale_of(const std::string& word) {
  if (word == "none") return std::nullopt;
  if (word == "dynamic") return gw::LossScaleOptions();
  return gw::LossScaleOptions{.initial = number_in(word, "--loss-scale"), .dynamic = false};
}

gw::RateScaling rate_scaling_of(const Settings& s) {
  gw::RateScaling scaling;
  if (s.rate_scaling == "linear") scaling.rule = gw::RateScaling::linear;
  if (s.rate_scaling == "sqrt") scaling.rule = gw::RateScaling::square_root;
  if (s.rate_scaling == "damped") scaling = {gw::RateScaling::damped, s.rate_cap.value_or(scaling.cap)};
  return scaling;
}

/// `rule` is a pattern, and may go on with = and a number.
bool fits(const std::string& rule, const std::string& name) {
  return fnmatch(split(plain(rule), '=')[0].c_str(), name.c_str(), 0) == 0;
}

}  // namespace

gw::TrainerOptions trainer_options(const Settings& s) {
  gw::Schedule schedule = schedule_of(s.schedule, "--schedule");
  if (s.warm_up > 0) schedule = gw::WarmUp{.length = s.warm_up, .then = schedule ? schedule : gw::Constant{}};
  return {.epochs = s.epochs,
          .batch_size = s.batch_size,
          .seed = s.seed,
          .drop_last = s.drop_last,
          .schedule = schedule,
          .momentum_schedule = schedule_of(s.momentum_schedule, "--momentum-schedule"),
          .decay_schedule = schedule_of(s.decay_schedule, "--decay-schedule"),
          .schedule_unit = s.epochs ? gw::Unit::epochs : gw::Unit::steps,
          .batch_schedule = schedule_of(s.batch_schedule, "--batch-schedule"),
          .replica_schedule = schedule_of(s.replica_schedule, "--replica-schedule"),
          .replicas = s.replicas,
          .rate_scaling = rate_scaling_of(s),
          .steps = s.steps,
          .steps_per_epoch = s.steps_per_epoch,
          .min_steps_per_epoch = s.min_steps_per_epoch,
          .epochs_per_run = s.epochs_per_run,
          .accumulate = s.accumulate,
          .loss_scale = loss_scale_of(plain(s.loss_scale)),
          .overlap = s.overlap,
          .evaluation_batch_size = s.eval_batch_size,
          .prefetch = s.prefetch,
          .stop_when = [in_swarm = s.backend == "swarm"] { return !in_swarm && stop_signal != 0; },
          .leave_when = [] { return stop_signal != 0; }};
}

gw::TensorOptions tensor_options(const Settings& settings, const std::string& name) {
  gw::TensorOptions options{.decay = settings.decay_biases || !name.ends_with(".bias")};
  for (const std::string& pattern : settings.freeze) options.frozen = options.frozen || fits(pattern, name);
  for (const std::string& rule : settings.lr_scale) {
    const double factor = number_in(split(plain(rule), '=').back(), "--lr-scale");
    if (fits(rule, name)) options.lr_scale *= static_cast<float>(factor);
  }
  return options;
}

void require_patterns_used(const Settings& settings, std::span<const gw::Tensor> tensors) {
  for (const auto* rules : {&settings.freeze, &settings.lr_scale}) {
    for (const std::string& rule : *rules) {
      if (std::ranges::any_of(tensors, [&](const gw::Tensor& tensor) { return fits(rule, tensor.name); }))
        continue;
      throw std::runtime_error("\"" + rule + "\" fits no tensor. Their names are like " + tensors[0].name +
                               ".");
    }
  }
}

}  // namespace train
