#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace train {

/// The flags that choose a strategy and set it up. Those that are unset get its defaults.
struct StrategySettings {
  std::string name = "data-parallel";
  std::optional<int> servers, backup_workers, max_delay, period, delay, fragments, sync_steps, simulate;
  std::string staleness, pull_compress, outer_optimizer;
  bool whole_rate = false, host_as_worker = false;
  std::optional<double> lambda, alpha, rho, silence, spread, period_time;
  std::optional<float> outer_lr, outer_momentum;

  [[nodiscard]] bool is_elastic() const { return name.starts_with("elastic"); }
  [[nodiscard]] bool is_local() const { return name == "local-sgd" || name == "diloco"; }
  /// So many last ranks serve.
  [[nodiscard]] int server_ranks() const {
    return (name.starts_with("ps-") && !simulate) || is_elastic() ? servers.value_or(1) : 0;
  }
};

/// The flags that gradwire-train and gradwire-lm share, under their own names. flags.cpp says what each
/// means.
struct Settings {  // NOLINT(*.Padding)
  std::string program;
  std::string mode = "both";
  std::string backend;  ///< Empty for the one that suits the launcher.
  std::string address;
  std::optional<int> rank;
  std::string listen;
  std::vector<std::string> join;
  std::optional<int> min_ranks;
  std::string device;
  std::optional<int> ranks;
  int default_threads = 2;  ///< The ranks of a job that has neither --ranks nor a launcher.
  StrategySettings strategy;
  std::string compress = "none";
  std::optional<float> residual_decay;
  bool mean_over_senders = false, no_lag_correction = false, compress_per_rank = false;
  bool overlap = false;
  std::int64_t seed = 0;
  std::string data;
  std::string out = "gradwire-out";

  std::string model;
  std::string precision = "fp32";
  std::string weights;
  bool partial = false;
  std::vector<std::string> ignore, pad, transpose;
  std::vector<std::string> freeze, lr_scale;
  bool decay_biases = false;

  std::string optimizer = "sgd";
  std::optional<float> lr, momentum, weight_decay;
  std::optional<float> beta2, adamw_lr_scale;
  double clip_norm = 0, local_clip_norm = 0;
  std::int64_t check_every = 0;
  int accumulate = 1;
  std::string loss_scale;

  std::string schedule = "cosine";
  double warm_up = 0;
  std::string momentum_schedule, decay_schedule, batch_schedule, replica_schedule;
  std::optional<int> replicas;
  std::string rate_scaling = "none";
  std::optional<double> rate_cap;

  std::optional<std::int64_t> epochs, steps, steps_per_epoch, epochs_per_run;
  std::int64_t min_steps_per_epoch = 0;
  int batch_size = 64;
  bool drop_last = false;
  std::optional<int> eval_batch_size;
  int prefetch = 0;

  std::string watch, goal;
  double min_delta = 0;
  std::optional<int> patience;

  bool resume = false, no_saved_settings = false, no_checkpoints = false, no_checkpoint_copy = false;
  std::int64_t save_every_steps = 0, save_every_epochs = 1, keep = 2;
  std::vector<std::string> log{"csv", "jsonl"};
  std::int64_t log_every = 50;

  std::string as_config;  ///< All of the above, as a file for --config.
  /// The name and the value of each flag that must be the same in all processes.
  std::vector<std::pair<std::string, std::string>> shared_flags;

  [[nodiscard]] bool asks_for_tcp() const { return backend == "tcp" || !address.empty(); }
  [[nodiscard]] bool trains() const { return mode == "both" || mode == "train"; }
};

/// The forms that --compress takes.
std::string codec_specs();

}  // namespace train
