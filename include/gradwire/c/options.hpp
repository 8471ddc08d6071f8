#pragma once

// The names that a string of options has for the fields of each struct.

#include "gradwire/c/settings.hpp"
#include "gradwire/gradwire.hpp"

namespace gradwire::detail::c {

inline void read(Settings& from, TensorOptions& to) {
  from.read("lr_scale", to.lr_scale).read("decay", to.decay).read("compress", to.compress);
  from.read("frozen", to.frozen).read("role", to.role, {"unspecified", "hidden", "embedding", "head"});
}

inline void read(Settings& from, SyncOptions& to) {
  from.read("clip_norm", to.clip_norm).read("local_clip_norm", to.local_clip_norm).read("seed", to.seed);
  from.read("bucket_bytes", to.bucket_bytes).read("dense_below", to.dense_below).read("shard", to.shard);
  from.read("feedback", to.feedback).read("residual_decay", to.residual_decay);
  from.read("mean_over_senders", to.mean_over_senders).read("correct_lag", to.correct_lag);
  from.read("broadcast", to.broadcast).read("check_every", to.check_every);
  from.read("check_weights", to.check_weights).read("master_weights", to.master_weights);
  from.read("per_host", to.per_host).read("threads", to.threads);
}

inline void read(Settings& from, LocalOptions& to) {
  from.read("period", to.period).read("delay", to.delay).read("fragments", to.fragments);
  from.read("warm_up_steps", to.warm_up_steps).read("host_as_worker", to.host_as_worker);
  from.read("period_time", to.period_time);
}

inline void read(Settings& from, DiLoCoOptions& to) {
  from.read("period", to.period).read("delay", to.delay).read("fragments", to.fragments);
  from.read("outer.lr", to.outer.lr).read("outer.momentum", to.outer.momentum);
  from.read("outer.nesterov", to.outer.nesterov).read("host_as_worker", to.host_as_worker);
  from.read("period_time", to.period_time);
}

inline void read(Settings& from, ServerOptions& to) {
  from.read("servers", to.servers).read("asynchronous", to.asynchronous);
  from.read("backup_workers", to.backup_workers).read("max_delay", to.max_delay);
  from.read("staleness", to.staleness,
            {"none", "divide_rate", "dc_asgd", "dc_asgd_adaptive", "dana", "gap_aware", "automatic"});
  from.read("lambda", to.lambda).read("pull_codec", to.pull_codec).read("silence", to.silence);
}

inline void read(Settings& from, ElasticOptions& to) {
  from.read("servers", to.servers).read("asynchronous", to.asynchronous).read("period", to.period);
  from.read("alpha", to.alpha).read("rho", to.rho);
  from.read("pull_codec", to.pull_codec).read("silence", to.silence);
}

inline void read(Settings& from, SimulationOptions& to) {
  from.read("workers", to.workers).read("spread", to.spread);
}

/// Fills all the structs from one list, and refuses a name that none of them has.
template <class... Options>
void read_options(std::string_view owner, std::string_view list, Options&... options) {
  Settings settings(owner, list);
  (read(settings, options), ...);
  settings.finish();
}

}  // namespace gradwire::detail::c
