#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numbers>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire {

/// The factor on a setting when `at` of a run of `length` is done. Both count steps, or both epochs. The
/// length is negative if it is not known.
class Schedule : public std::function<double(double at, double length)> {
 public:
  using function::function;
};

/// Both factors at once.
inline Schedule operator*(Schedule a, Schedule b) {
  return [a = std::move(a), b = std::move(b)](double at, double length) {
    return a(at, length) * b(at, length);
  };
}

/// A point or a length of time in a schedule, from any number.
using Moment = detail::AnyNumber;

namespace detail {

/// From 0 to 1.
inline double share_done(std::string_view schedule, double at, double length) {
  if (length >= 0) return at >= length ? 1 : at / length;
  throw InvalidArgument(text(schedule, " needs the length of the run. Set steps or steps_per_epoch, or set ",
                             "epochs and count the schedule in those."));
}

/// A schedule that has the run from `start` on.
inline double after(double start, const Schedule& schedule, double at, double length) {
  return schedule(at - start, length < 0 ? length : std::max(0.0, length - start));
}

inline double half_cosine(double share, double floor) {
  return floor + (1 - floor) * (1 + std::cos(std::numbers::pi * share)) / 2;
}

}  // namespace detail

struct Constant {
  double factor = 1;

  double operator()(double /*at*/, double /*length*/) const { return factor; }
};

/// One schedule up to `at`, and then another, each as if its part were the whole run.
struct Switch {
  Schedule first = Constant{};
  Moment at = 0;
  Schedule then = Constant{};

  double operator()(double now, double length) const {
    detail::require_not_negative("Switch's at", at);
    return now < at ? first(now, at) : detail::after(at, then, now, length);
  }
};

/// A straight rise to 1, as torch's LinearLR, and `then` over the rest of the run.
struct WarmUp {
  Moment length = 0;
  double from = 0;
  Schedule then = Constant{};

  double operator()(double at, double run_length) const {
    detail::require_not_negative("WarmUp's length", length);
    return at < length ? from + (1 - from) * at / length : detail::after(length, then, at, run_length);
  }
};

/// Times `gamma` at each milestone, as torch's MultiStepLR.
struct MultiStep {
  std::vector<Moment> milestones;
  double gamma = 0.1;

  double operator()(double at, double /*length*/) const {
    return std::pow(gamma, detail::count_if(milestones, [&](double mark) { return mark <= at; }));
  }
};

/// Times `gamma` after `every` so long, as torch's ExponentialLR and StepLR.
struct Exponential {
  double gamma = 1;
  Moment every = 1;

  double operator()(double at, double /*length*/) const {
    detail::require_positive("Exponential's every", every);
    return std::pow(gamma, std::floor(at / every));
  }
};

/// From 1 to `floor` as a power of the share that is left, as torch's PolynomialLR.
struct Polynomial {
  double power = 1;
  double floor = 0;

  double operator()(double at, double length) const {
    detail::require_not_negative("Polynomial's power", power);
    return floor + (1 - floor) * std::pow(1 - detail::share_done("Polynomial", at, length), power);
  }
};

/// Half a cosine from 1 down toward `floor` (Loshchilov and Hutter, 2017), as torch's CosineAnnealingLR.
struct Cosine {
  double floor = 0;

  double operator()(double at, double length) const {
    return detail::half_cosine(detail::share_done("Cosine", at, length), floor);
  }
};

/// Cosines of which each is `multiplier` times as long as the last, as torch's CosineAnnealingWarmRestarts.
struct CosineRestarts {
  Moment period = 1;
  Count multiplier = 1;
  double floor = 0;

  double operator()(double at, double /*length*/) const {
    detail::require_positive("CosineRestarts' period", period);
    detail::require_at_least("CosineRestarts' multiplier", multiplier, 1);
    double length = period;
    if (multiplier == 1) at = std::fmod(at, length);
    // A closed form with a logarithm could round to the wrong side of a restart.
    while (at >= length) at -= std::exchange(length, length * static_cast<double>(multiplier));
    return detail::half_cosine(at / length, floor);
  }
};

/// Cosines from each of the `restarts` to the next, and on to the end. Each peak is `factor` times the last.
struct CosineRestartsAt {
  std::vector<Moment> restarts;
  double factor = 1;
  double floor = 0;

  double operator()(double at, double length) const {
    double start = 0, end = length, peak = 1;
    for (const double restart : restarts) {
      if (restart <= at) {
        start = std::max(start, restart);
        peak *= factor;
      } else if (end < 0 || restart < end) {
        end = restart;
      }
    }
    return floor + (peak - floor) * detail::after(start, Cosine{}, at, end);
  }
};

/// How the rate grows with the number of ranks that contribute.
struct RateScaling {
  enum Rule : std::uint8_t { none, linear, square_root, damped };

  Rule rule = none;
  double cap = std::numeric_limits<float>::max();  ///< Of `damped`.

  /// With the first `contributing` of `ranks`.
  double operator()(double lr, int contributing, int ranks) const {
    if (rule == damped) return std::min(cap, contributing * std::min(lr, cap) / (1 + ranks / 100.0));
    if (rule == square_root) return lr * std::sqrt(contributing);
    return rule == linear ? lr * contributing : lr;
  }
};

}  // namespace gradwire
