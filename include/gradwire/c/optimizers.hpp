#pragma once

// The optimizer that a spec such as "adamw:lr=3e-4,beta2=0.95" names.

#include <algorithm>
#include <string>
#include <string_view>

#include "gradwire/c/errors.hpp"
#include "gradwire/c/parts.hpp"
#include "gradwire/c/settings.hpp"

namespace gradwire::detail::c {

// The settings of each optimizer, beyond its rate, momentum, betas and weight decay.

inline void read_own(Settings& from, Sgd& to) {
  from.read("dampening", to.dampening).read("nesterov", to.nesterov);
}
template <Decay Kind>
void read_own(Settings& from, BasicAdam<Kind>& to) {
  from.read("eps", to.eps).read("amsgrad", to.amsgrad);
}
inline void read_own(Settings& from, NAdam& to) {
  from.read("eps", to.eps).read("momentum_decay", to.momentum_decay);
  from.read("decoupled_weight_decay", to.decoupled_weight_decay);
}
inline void read_own(Settings& from, RmsProp& to) {
  from.read("alpha", to.alpha).read("eps", to.eps).read("centered", to.centered);
}
inline void read_own(Settings& from, Adagrad& to) {
  from.read("lr_decay", to.lr_decay).read("initial_accumulator_value", to.initial_accumulator_value);
  from.read("eps", to.eps);
}
inline void read_own(Settings& /*from*/, Lion& /*to*/) {}
inline void read_own(Settings& from, Signum& to) { from.read("decoupled_decay", to.decoupled_decay); }
inline void read_own(Settings& from, Lamb& to) {
  from.read("eps", to.eps).read("lower_bound", to.lower_bound).read("upper_bound", to.upper_bound);
}
inline void read_own(Settings& from, Lars& to) { from.read("eta", to.eta).read("eps", to.eps); }
inline void read_own(Settings& /*from*/, LbSgd& /*to*/) {}

#ifdef GRADWIRE_WITH_MUON
inline void read_own(Settings& from, Muon& to) {
  from.read("nesterov", to.nesterov).read("eps", to.eps).read("ns_steps", to.ns_steps);
  from.read("ns_a", to.ns_coefficients[0]).read("ns_b", to.ns_coefficients[1]);
  from.read("ns_c", to.ns_coefficients[2]);
  from.read("adjust_lr_fn", to.adjust_lr_fn, {"original", "match_rms_adamw"});
  from.read("adamw.lr_scale", to.adamw.lr_scale).read("adamw.eps", to.adamw.eps);
  from.read("adamw.beta1", to.adamw.betas[0]).read("adamw.beta2", to.adamw.betas[1]);
}
#endif

template <Optimizer O>
O read_optimizer(Settings& from) {
  O optimizer;
  from.read("lr", optimizer.lr).read("weight_decay", optimizer.weight_decay);
  if constexpr (HasMomentum<O>) from.read("momentum", optimizer.momentum);
  if constexpr (HasBetas<O>) from.read("beta1", optimizer.betas[0]).read("beta2", optimizer.betas[1]);
  read_own(from, optimizer);
  from.finish();
  return optimizer;
}

template <Real T, Device D>
BasicAnyOptimizer<T, D> parse_optimizer(std::string_view spec) {
  const std::size_t colon = std::min(spec.find(':'), spec.size());
  const std::string name = lower_trimmed(spec.substr(0, colon));
  Settings settings(text("the optimizer ", name), spec.substr(std::min(colon + 1, spec.size())));
  if (name == "sgd") return read_optimizer<Sgd>(settings);
  if (name == "adam") return read_optimizer<Adam>(settings);
  if (name == "adamw") return read_optimizer<AdamW>(settings);
  if (name == "nadam") return read_optimizer<NAdam>(settings);
  if (name == "rmsprop") return read_optimizer<RmsProp>(settings);
  if (name == "adagrad") return read_optimizer<Adagrad>(settings);
  if (name == "lion") return read_optimizer<Lion>(settings);
  if (name == "signum") return read_optimizer<Signum>(settings);
  if (name == "lamb") return read_optimizer<Lamb>(settings);
  if (name == "lars") return read_optimizer<Lars>(settings);
  if (name == "lbsgd") return read_optimizer<LbSgd>(settings);
#ifdef GRADWIRE_WITH_MUON
  if (name == "muon") return read_optimizer<Muon>(settings);
#else
  if (name == "muon") throw MissingPart("the optimizer muon", "GRADWIRE_WITH_MUON");
#endif
  throw InvalidArgument(
      text("unknown optimizer spec ", in_quotes(spec),
           ". Use sgd, adam, adamw, nadam, rmsprop, adagrad, lion, signum, lamb, lars, "
           "lbsgd or muon, with any settings after a colon, as in adamw:lr=3e-4,beta2=0.95."));
}

}  // namespace gradwire::detail::c
