#include "flags.hpp"

#include <limits>
#include <map>
#include <sstream>

#include "config_file.hpp"
#include "saved_settings.hpp"
#include "strict_flags.hpp"

namespace train {
namespace {

const std::map<std::string, OptimizerDefaults> optimizers{
    {"sgd", {0.05f, 0.9f}}, {"nesterov", {0.05f, 0.9f}}, {"adam", {1e-3f}},      {"adamw", {1e-3f}},
    {"nadam", {2e-3f}},     {"rmsprop", {1e-3f}},        {"adagrad", {0.01f}},   {"lion", {1e-4f}},
    {"signum", {3e-4f}},    {"lamb", {0.01f}},           {"lars", {2.0f, 0.9f}}, {"lbsgd", {1e-3f, 0.9f}},
    {"muon", {2e-3f}}};

void add_job(CLI::App& app, Settings& s) {
  app.option_defaults()->group("The job");
  app.add_option("--backend", s.backend,
                 "Default: mpi under mpiexec or srun, tcp with --address or another launcher, else threads; "
                 "ring and nccl run over these")
      ->transform(one_of({"threads", "tcp", "swarm", "mpi", "ring", "nccl"}));
  app.add_option(
         "--address", s.address,
         "Where ranks meet over TCP: the host of rank 0, and a port. The secret is in GRADWIRE_SECRET")
      ->type_name("HOST:PORT");
  app.add_option("--rank", s.rank,
                 "Over TCP, that of this process. Default: the launcher's, or by order of arrival")
      ->check(at_least(0));
  app.add_option(
         "--listen", s.listen,
         "Where a member of a swarm takes calls. Default: 0.0.0.0:29500, and with --join any free port")
      ->type_name("HOST:PORT");
  app.add_option("--join", s.join, "Members of the swarm to join. Without any, this process founds one")
      ->delimiter(',')
      ->type_name("HOST:PORT");
  app.add_option("--min-ranks", s.min_ranks, "A swarm with fewer members waits. Default: 1")
      ->check(at_least(1));
  app.add_option("--device", s.device, "Where the model lives. Default: cuda with nccl, else cpu")
      ->transform(one_of({"cpu", "cuda"}));
  app.add_option("--ranks", s.ranks,
                 "The number of threads that work (default " + std::to_string(s.default_threads) +
                     "; with nccl, one per GPU), or over TCP of all processes. A launcher overrules it")
      ->check(at_least(1));
  app.add_option("--compress", s.compress, codec_specs() + ". Default under diloco: two-bit")
      ->type_name("SPEC");
  app.add_option("--residual-decay", s.residual_decay,
                 "The factor on the residual at each exchange. Default: 1");
  app.add_flag("--mean-over-senders", s.mean_over_senders,
               "Of a sparse codec: divides each value by the ranks that sent it");
  app.add_flag("--no-lag-correction", s.no_lag_correction,
               "Adam keeps its momentum and rate under a sparse codec");
  app.add_flag("--compress-per-rank", s.compress_per_rank,
               "Each rank compresses its own gradient, and not a share of its host's sum");
  app.add_flag("--overlap", s.overlap, "Exchanges gradients during backward");
  app.add_option("--seed", s.seed,
                 "Of the weights, the order of samples, augmentation and stochastic rounding");
  app.add_option("--out", s.out, "The folder for the summary, the settings, logs and checkpoints")
      ->type_name("DIR");
}

void add_strategy(CLI::App& app, StrategySettings& s) {
  app.option_defaults()->group("The strategy");
  app.add_option("--strategy", s.name, "How ranks work together")
      ->transform(one_of(
          {"data-parallel", "ps-sync", "ps-async", "elastic", "elastic-async", "local-sgd", "diloco"}));
  app.add_option("--servers", s.servers, "So many more threads serve, or so many last processes. Default: 1")
      ->check(at_least(1));
  app.add_option("--pull-compress", s.pull_compress, "The codec from servers to workers")->type_name("SPEC");
  app.add_option("--silence", s.silence, "Seconds after which a worker that is waited for is dismissed");
  app.add_option("--backup-workers", s.backup_workers, "A round of ps-sync does not wait for so many")
      ->check(at_least(0));
  app.add_option("--staleness", s.staleness, "Of ps-async. Default: dana with sgd and nesterov, else none")
      ->transform(one_of({"none", "divide-rate", "dc-asgd", "dc-asgd-adaptive", "dana", "gap-aware"}));
  app.add_option("--lambda", s.lambda, "Of dc-asgd. Default: 0.04, and 2 for the adaptive form");
  app.add_option("--max-delay", s.max_delay, "ps-async drops a gradient that has missed more updates")
      ->check(at_least(0));
  app.add_flag(
      "--whole-rate", s.whole_rate,
      "ps-async applies each gradient at --lr, and not at --lr / workers. Default: on with gap-aware");
  app.add_option("--simulate", s.simulate, "One rank plays so many workers of ps-sync or ps-async")
      ->check(at_least(1));
  app.add_option("--spread", s.spread,
                 "The deviation of their step times over the mean. Default: 0, so they take turns");
  app.add_option("--period", s.period,
                 "Steps between exchanges. Default: 4 for elastic, 32 for local-sgd, 30 for diloco")
      ->check(at_least(1));
  app.add_option("--delay", s.delay, "Steps that run while an average travels. Default: 0, and 3 for diloco")
      ->check(at_least(0));
  app.add_option("--period-time", s.period_time,
                 "In a swarm: the seconds after which a period ends, however many steps it has had")
      ->check(up_to(1e6));
  app.add_flag("--host-as-worker", s.host_as_worker,
               "The ranks of a host average their gradients at every step");
  app.add_option("--fragments", s.fragments,
                 "Groups of tensors that take turns to be averaged. Default: 1, and for diloco one for every "
                 "4M weights")
      ->check(at_least(1));
  app.add_option("--alpha", s.alpha, "The share by which elastic moves. Default: 0.9 / workers");
  app.add_option("--rho", s.rho, "Makes alpha this times the present rate");
  app.add_option("--sync-steps", s.sync_steps, "So many first steps of local-sgd or diloco are data-parallel")
      ->check(at_least(0));
  std::vector<std::string> outer{"none"};
  for (const auto& optimizer : optimizers) outer.push_back(optimizer.first);
  app.add_option("--outer-optimizer", s.outer_optimizer,
                 "Of local-sgd and diloco. Default: nesterov; none just averages")
      ->transform(one_of(outer));
  app.add_option("--outer-lr", s.outer_lr, "Default: 1 for sgd and nesterov");
  app.add_option("--outer-momentum", s.outer_momentum, "Default: 0.5 for sgd and nesterov");
}

/// A flag that the strategy would ignore is a slip.
void check_strategy(const CLI::App& app, const Settings& settings) {
  const StrategySettings& s = settings.strategy;
  const auto need = [&](std::initializer_list<const char*> flags, bool met, const std::string& what) {
    for (const char* flag : flags) {
      if (!met && app.count(flag) > 0) throw CLI::ValidationError(flag, "it needs " + what);
    }
  };
  const bool local = s.is_local(), with_servers = s.server_ranks() > 0;
  need({"--simulate"}, s.name.starts_with("ps-"), "--strategy ps-sync or ps-async");
  need({"--spread"}, s.simulate.has_value(), "--simulate");
  const bool in_swarm = settings.backend == "swarm";
  need({"--listen", "--join", "--min-ranks", "--period-time"}, in_swarm, "--backend swarm");
  need({"--ranks", "--address"}, !in_swarm,
       "another backend. A swarm takes --listen, --join and --min-ranks");
  need({"--backend"}, !in_swarm || settings.trains(), "a --mode that trains, for a swarm");
  need({"--servers"}, with_servers, "a strategy whose servers are ranks");
  need({"--silence"}, with_servers || in_swarm, "a swarm, or a strategy whose servers are ranks");
  need({"--pull-compress"}, with_servers || s.simulate, "a strategy with servers");
  need({"--backup-workers"}, s.name == "ps-sync", "--strategy ps-sync");
  need({"--staleness", "--lambda", "--max-delay", "--whole-rate"}, s.name == "ps-async",
       "--strategy ps-async");
  need({"--period"}, local || s.is_elastic(), "--strategy elastic, elastic-async, local-sgd or diloco");
  need({"--alpha", "--rho"}, s.is_elastic(), "--strategy elastic or elastic-async");
  need({"--delay", "--period-time", "--host-as-worker", "--fragments", "--sync-steps", "--outer-optimizer"},
       local, "--strategy local-sgd or diloco");
  need({"--outer-lr", "--outer-momentum"}, local && s.outer_optimizer != "none",
       "--strategy local-sgd or diloco, with an outer optimizer");
  need({"--adamw-lr-scale"}, settings.optimizer == "muon", "--optimizer muon");
  if (settings.overlap && s.name != "data-parallel")
    throw CLI::ValidationError("--overlap", "it needs --strategy data-parallel");
  if (s.name == "ps-async" && !s.whole_rate && !settings.replica_schedule.empty())
    throw CLI::ValidationError("--replica-schedule", "with ps-async it needs --whole-rate");
  if (s.simulate && settings.ranks.value_or(1) > 1)
    throw CLI::ValidationError("--simulate", "it runs on one rank. Leave out --ranks");
  if (with_servers && settings.backend == "nccl")
    throw CLI::ValidationError("--backend",
                               "servers work on the host. Use threads or mpi, with --device cuda");
}

void add_model(CLI::App& app, Settings& s) {
  app.option_defaults()->group("The model");
  app.add_option("--precision", s.precision, "Of the stored weights and gradients")
      ->transform(one_of({"fp32", "fp16", "bf16"}));
  app.add_option("--weights", s.weights,
                 "A safetensors file, a folder of shards or a checkpoint to start from")
      ->type_name("PATH");
  app.add_flag("--partial", s.partial, "Leaves out tensors that only --weights has, or only the model");
  app.add_option("--ignore", s.ignore, "Tensors that are not taken from --weights, such as fc3.*")
      ->type_name("PATTERN");
  app.add_option("--pad", s.pad, "Tensors that may be smaller in --weights")->type_name("PATTERN");
  app.add_option("--transpose", s.transpose, "Matrices that --weights has transposed")->type_name("PATTERN");
  app.add_option("--freeze", s.freeze,
                 "Tensors that are not trained, such as fc1.*; none thaws those of a resumed run")
      ->type_name("PATTERN");
  app.add_option("--lr-scale", s.lr_scale, "Factors on the rate of some tensors, such as fc3.*=10")
      ->type_name("PATTERN=X");
  app.add_flag("--decay-biases", s.decay_biases, "Lets weight decay act on biases too");
}

void add_optimizer(CLI::App& app, Settings& s) {
  app.option_defaults()->group("Optimizing");
  app.add_option("--optimizer", s.optimizer)->transform(CLI::IsMember(optimizers, CLI::ignore_case));
  app.add_option("--lr", s.lr, "Before schedule and scaling. Each optimizer has a default of its own");
  app.add_option("--momentum", s.momentum,
                 "Or the first beta. Default: 0.9, 0.95 for muon, and 0 for rmsprop");
  app.add_option("--weight-decay", s.weight_decay,
                 s.weight_decay ? "Default: 0" : "Unset, it is 0.01 for adamw, 0.1 for muon, and else 0");
  app.add_option("--beta2", s.beta2, "The second beta of adam, adamw, nadam, lion, lamb, or muon's AdamW");
  app.add_option("--adamw-lr-scale", s.adamw_lr_scale,
                 "Under muon, the rate of vectors and embeddings over that of matrices. Default: 0.5");
  app.add_option("--clip-norm", s.clip_norm, "The largest norm of the mean gradient; 0 for no limit");
  app.add_option("--local-clip-norm", s.local_clip_norm, "The same for each rank's, before the exchange");
  app.add_option("--check-every", s.check_every,
                 "Compares the ranks' weights once in so many steps; 0 for never");
  app.add_option("--accumulate", s.accumulate, "Batches per step")->check(at_least(1));
  app.add_option("--loss-scale", s.loss_scale,
                 "none, dynamic or a number. Default: dynamic with fp16, else none");
  app.add_option(
         "--schedule", s.schedule,
         "Of the rate: constant[:X], cosine[:FLOOR], polynomial[:POWER[:FLOOR]], exponential:GAMMA[:EVERY], "
         "multistep:AT,AT[:GAMMA], restarts:PERIOD[:MULTIPLIER], restarts-at:AT,AT[:FACTOR], "
         "warmup:LENGTH[:FROM], "
         "or a product A*B. It counts epochs, or steps if only --steps is given")
      ->type_name("SCHEDULE");
  app.add_option("--warm-up", s.warm_up, "The rate rises for so long before --schedule starts")
      ->check(up_to(1e15));
  app.add_option("--momentum-schedule", s.momentum_schedule, "A factor on the momentum")
      ->type_name("SCHEDULE");
  app.add_option("--decay-schedule", s.decay_schedule, "A factor on the weight decay")->type_name("SCHEDULE");
  app.add_option("--batch-schedule", s.batch_schedule, "A factor on the batch size, in epochs")
      ->type_name("SCHEDULE");
  app.add_option("--replicas", s.replicas, "Only so many first ranks train")->check(at_least(1));
  app.add_option("--replica-schedule", s.replica_schedule, "A factor on those, in epochs")
      ->type_name("SCHEDULE");
  app.add_option("--rate-scaling", s.rate_scaling, "How the rate grows with them")
      ->transform(one_of({"none", "linear", "sqrt", "damped"}));
  app.add_option("--rate-cap", s.rate_cap, "The cap of damped");
}

void add_data(CLI::App& app, Settings& s) {
  app.option_defaults()->group("Length and data");
  app.add_option("--batch-size", s.batch_size, "Samples per rank and batch")->check(at_least(1));
  app.add_option("--eval-batch-size", s.eval_batch_size, "Default: --batch-size")->check(at_least(1));
  app.add_option("--prefetch", s.prefetch, "Steps that a thread loads ahead")->check(at_least(0));
}

void add_records(CLI::App& app, Settings& s, const std::string& watch) {
  app.option_defaults()->group("Checkpoints and logs");
  app.add_flag("--resume", s.resume,
               "Goes on from the newest whole checkpoint in --out, with that run's settings as defaults");
  app.add_flag("--no-saved-settings", s.no_saved_settings,
               "Takes no flags from the settings.toml in --out, as when that is lost");
  app.add_flag("--no-checkpoints", s.no_checkpoints, "Saves none")->excludes("--resume");
  app.add_flag("--no-checkpoint-copy", s.no_checkpoint_copy,
               "Saves without a copy in memory, and waits for the writing");
  app.add_option("--save-every-steps", s.save_every_steps, "0 for never")->check(at_least(0));
  app.add_option("--save-every-epochs", s.save_every_epochs, "0 for never")->check(at_least(0));
  app.add_option("--keep", s.keep, "So many newest checkpoints, or 0 for all")->check(at_least(0));
  app.add_option("--watch", s.watch,
                 "The metric of the best checkpoint and of --patience. Default: " + watch);
  app.add_option("--goal", s.goal, "Default: higher for accuracy, top5, auc and speeds")
      ->transform(one_of({"lower", "higher"}));
  app.add_option("--min-delta", s.min_delta, "The least gain that counts")->check(up_to(1e30));
  app.add_option("--patience", s.patience, "Stops after so many epochs without a gain")->check(at_least(1));
  app.add_option("--log", s.log, "The logs to write")
      ->delimiter(',')
      ->transform(one_of({"csv", "jsonl", "dllogger", "tensorboard", "timeline", "none"}));
  // This stays the last flag of all: a settings.toml without it has been cut short.
  app.add_option("--log-every", s.log_every, "Steps between records; 0 for epochs alone")->check(at_least(0));
}

void check_together(const Settings& s) {
  if (s.backend == "nccl" && s.device == "cpu") throw CLI::ValidationError("--device", "nccl needs cuda");
  if (!s.address.empty() && (s.backend == "threads" || s.backend == "mpi"))
    throw CLI::ValidationError("--address", "it needs --backend tcp");
  if (s.rank && !s.asks_for_tcp()) throw CLI::ValidationError("--rank", "it needs --backend tcp");
  if (s.weights.empty() && (s.partial || !s.ignore.empty() || !s.pad.empty() || !s.transpose.empty()))
    throw CLI::ValidationError("--partial, --ignore, --pad or --transpose", "it needs --weights");
  if (s.rate_cap && s.rate_scaling != "damped")
    throw CLI::ValidationError("--rate-cap", "it needs --rate-scaling damped");
}

void resolve(const CLI::App& app, const Program& program, Settings& s) {
  if (!s.trains() && s.mode != "synthetic") s.strategy = {};  // These make no step.
  std::erase(s.freeze, "none");
  if (s.device.empty()) s.device = s.backend == "nccl" ? "cuda" : "cpu";
  if (!is_given(app, "compress")) s.compress = usual_codec(s.strategy.name);
  const OptimizerDefaults& defaults =
      (program.optimizers.contains(s.optimizer) ? program.optimizers : optimizers).at(s.optimizer);
  if (!s.lr) s.lr = defaults.lr;
  if (!s.momentum) s.momentum = defaults.momentum;
  if (!s.beta2) s.beta2 = defaults.beta2;
  if (s.loss_scale.empty()) s.loss_scale = s.precision == "fp16" ? "dynamic" : "none";
  if (s.watch.empty()) s.watch = s.mode == "train" ? "train/loss" : program.watch;
  if (!s.watch.starts_with("train/") && (s.mode == "train" || !s.watch.starts_with("validation/")))
    throw CLI::ValidationError("--watch",
                               "it starts with train/, or where there is validation with validation/");
  const auto watches = [&](const char* ending) { return s.watch.ends_with(ending); };
  if (s.goal.empty())
    s.goal = watches("accuracy") || watches("top5") || watches("auc") || watches("per_second") ? "higher"
                                                                                               : "lower";
}

}  // namespace

CLI::Validator one_of(const std::vector<std::string>& names) {
  return CLI::IsMember(names, CLI::ignore_case);
}

CLI::Validator at_least(int least) {
  return CLI::Range(least, std::numeric_limits<int>::max()).description("");
}

CLI::Validator up_to(double most) {
  return {[most](const std::string& typed) {
            double number = 0;
            std::istringstream in(typed);
            const bool fits = in >> number && number >= 0 && number <= most;
            return fits ? "" : (std::ostringstream() << typed << " is not a number from 0 to " << most).str();
          },
          ""};
}

std::optional<int> parse_flags(int argc, const char* const* argv, const Program& program, Settings& s) {
  CLI::App app(program.description, s.program);
  app.set_config("--config", "", "A TOML or INI file of these flags, such as the settings.toml of a run");
  const auto config = std::make_shared<ConfigFile>(app);
  app.config_formatter(config)->allow_config_extras(CLI::config_extras_mode::error);
  app.option_defaults()->always_capture_default();
  program.add_flags(app);
  add_job(app, s);
  add_strategy(app, s.strategy);
  add_model(app, s);
  add_optimizer(app, s);
  add_data(app, s);
  add_records(app, s, program.watch);
  strict_flags::apply(app);
  try {
    app.parse(argc, argv);
    inherit(app, *config, s);
    if (!is_given(app, "whole-rate")) s.strategy.whole_rate = s.strategy.staleness == "gap-aware";
    check_together(s);
    check_strategy(app, s);
    program.finish();
    resolve(app, program, s);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  s.as_config = config_of(app, s);
  s.shared_flags = shared_flags_of(app, s);
  return std::nullopt;
}

}  // namespace train
