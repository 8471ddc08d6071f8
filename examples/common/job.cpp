#include "job.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <gradwire/io.hpp>
#include <iostream>
#include <memory>
#include <stdexcept>

#include "choices.hpp"
#include "output.hpp"
#include "signals.hpp"

namespace gw = gradwire;

namespace train {
namespace {

gw::Watch watch_of(const Settings& s) {
  return {s.watch, s.goal == "higher" ? gw::Goal::higher : gw::Goal::lower, s.min_delta};
}

gw::Checkpoints checkpoints_of(const Settings& s) {
  return gw::Checkpoints(
      std::filesystem::path(s.out) / "checkpoints",
      {s.save_every_steps, s.save_every_epochs, s.keep, watch_of(s), !s.no_checkpoint_copy});
}

/// Settings that the trainer refuses must not replace those of the run before. It goes last, so that the
/// checkpoints of that run have been set aside before they could pass for those of these settings.
class SettingsWriter final : public gw::Callback {
 public:
  SettingsWriter(const Settings& settings, const gw::Checkpoints& checkpoints)
      : settings_(&settings), checkpoints_(&checkpoints) {}

  /// Every folder that gets checkpoints also gets their settings. In a swarm, that may begin at any save.
  void on_start(gw::Run& run) override {
    if (run.world().rank() != 0 && !checkpoints_->is_keeper()) return;
    if (run.position().step == 0) set_aside_last_run(*settings_);
    write();
  }
  void on_step(gw::Run& /*run*/, const gw::StepReport& /*report*/) override { catch_up(); }
  void on_epoch(gw::Run& /*run*/, const gw::EpochReport& /*report*/) override { catch_up(); }
  void on_end(gw::Run& /*run*/) override { catch_up(); }
  [[nodiscard]] bool goes_last() const override { return true; }

 private:
  void write() {
    write_settings(*settings_);
    has_written_ = true;
  }

  void catch_up() {
    if (has_written_ || !checkpoints_->is_keeper()) return;
    if (checkpoints_->has_found_other_run()) set_aside_last_run(*settings_);
    write();
  }

  const Settings* settings_;
  const gw::Checkpoints* checkpoints_;
  bool has_written_ = false;
};

/// Notes whether the gradient of this rank's latest batch was finite.
class GradientWatch final : public gw::Callback {
 public:
  void on_step(gw::Run& /*run*/, const gw::StepReport& report) override {
    if (report.samples > 0) finite_ = std::isfinite(report.result.grad_norm);
  }

  [[nodiscard]] bool finite() const { return finite_; }

 private:
  bool finite_ = true;
};

/// A loss scale makes gradients overflow in a healthy run. Without one, only divergence does.
void require_no_divergence(const Settings& s, gw::AnyBackend& world, const Summary& summary,
                           bool gradient_is_finite) {
  const bool scaled = trainer_options(s).loss_scale.has_value();
  const bool diverged =
      (!gradient_is_finite && !scaled) || (summary.test && !std::isfinite(summary.test->loss));
  if (!gw::detail::on_any_rank(world, s.program, diverged)) return;
  throw std::runtime_error("training has diverged: at step " + std::to_string(summary.position.step) +
                           " the loss or its gradient is not finite. Lower --lr, or give --clip-norm.");
}

std::vector<std::unique_ptr<gw::Callback>> callbacks_of(const Settings& s) {
  const std::filesystem::path out = s.out;
  const auto logs = [&](const char* kind) { return std::ranges::count(s.log, kind) > 0; };
  std::vector<std::unique_ptr<gw::Callback>> all;
  all.push_back(std::make_unique<gw::Progress>());
  if (s.patience) all.push_back(std::make_unique<gw::EarlyStopping>(watch_of(s), *s.patience));
  if (logs("csv")) all.push_back(std::make_unique<gw::CsvLog>(out / "log.csv", s.log_every));
  if (logs("jsonl")) all.push_back(std::make_unique<gw::JsonLinesLog>(out / "log.jsonl", s.log_every));
  if (logs("dllogger")) all.push_back(std::make_unique<gw::DlLog>(out / "dllogger.json", s.log_every));
  if (logs("tensorboard"))
    all.push_back(std::make_unique<gw::TensorBoardLog>(out / "tensorboard", s.log_every));
  if (logs("timeline")) all.push_back(std::make_unique<gw::Timeline>(out / "timeline.json"));
  return all;
}

/// Returns whether there was a checkpoint.
bool resume(const Settings& s, Training& training, const gw::Checkpoints& checkpoints) {
  gw::Run& run = training.run();
  const std::optional<std::filesystem::path> from = checkpoints.resume(run);
  gw::detail::on_rank_0(run.world(), "resume", [&] {
    if (from || steps_of_last_run(s) == 0) return;
    throw std::runtime_error("the run in " + s.out + " has made " + std::to_string(steps_of_last_run(s)) +
                             " steps, but its checkpoints are not there. For a new run, leave out --resume.");
  });
  training.reset_optimizer();
  if (run.world().rank() == 0)
    std::cout << (from ? "resumed from " + from->string()
                       : "there is no checkpoint to resume, so this is a new run")
              << '\n';
  return from.has_value();
}

/// On rank 0. A job that is training there may prune a checkpoint before it has been opened here.
void load_newest_weights(const Settings& s, gw::Run& run) {
  const gw::Checkpoints checkpoints = checkpoints_of(s);
  const std::vector<std::filesystem::path> paths = checkpoints.list();
  for (const std::filesystem::path& path : paths) {
    try {
      gw::load_weights(path, run.parameters());
      std::cout << "loaded " << path.string() << '\n';
      return;
    } catch (const gw::Error& error) {
      if (checkpoints.list() != paths) return load_newest_weights(s, run);
      if (dynamic_cast<const gw::DamagedFile*>(&error) == nullptr) throw;
      std::cerr << error.what() << '\n';
    }
  }
  throw std::runtime_error("--mode " + s.mode + " needs --weights, or a whole checkpoint in " + s.out + ".");
}

}  // namespace

Job::Job(Settings settings) : settings_(std::move(settings)) {
  const Settings& s = settings_;
  settings_.compress = checked_codec(s.compress);
  if (!s.strategy.pull_compress.empty()) checked_codec(s.strategy.pull_compress);
  trainer_options(s);
}

void Job::note_data(std::span<const std::uint8_t> bytes) {
  data_hash_ = 31 * data_hash_ +
               std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

/// A newcomer to a swarm has nothing to resume.
gw::detail::Agreement Job::agreement() const {
  gw::detail::Agreement agreement;
  for (const auto& [flag, value] : settings_.shared_flags) {
    if (flag != "--resume") agreement.add(flag, value.empty() ? "none" : gw::detail::in_quotes(value));
  }
  agreement.add("the files of --data", "the hash " + std::to_string(data_hash_));
  return agreement;
}

OutputLock Job::join(gw::AnyBackend& world) const {
  // Until the ranks have met there is nothing to save, so a signal ends the process at once.
  if (settings_.trains() && (!settings_.no_checkpoints || world.swarm())) catch_stop_signals();
  if (world.is_newcomer()) return {};
  gw::detail::Agreement all = agreement();
  all.add("--resume", settings_.resume ? "it on" : "it off");
  gw::detail::run_jointly(world.channel(), settings_.program, [&](gw::detail::Channel& channel) {
    all.require(channel,
                "Each host reads its own settings.toml. Where hosts do not share --out, give all flags.");
  });
  OutputLock lock;
  gw::detail::on_rank_0(world, settings_.program, [&] { lock = claim_output(settings_, world); });
  return lock;
}

void Job::start(Training& training, const std::string& data) const {
  const Settings& s = settings_;
  gw::AnyBackend& world = training.run().world();
  const auto parameters = training.run().parameters();
  require_patterns_used(s, parameters.tensors());
  if (const auto& swarm = world.swarm()) {
    swarm->carry("its flags", agreement(), [](gw::StateVisitor /*visit*/) {});
    if (world.is_newcomer()) std::cout << "joined a swarm of " << world.size() << " members\n" << std::flush;
  }
  if (world.rank() == 0) {
    if (s.trains() && s.no_checkpoints && !checkpoints_of(s).list().empty())
      throw std::runtime_error(s.out +
                               " has checkpoints, which after --no-checkpoints would pass for this run's. "
                               "Give --out another folder.");
    print_start(s, world.size(), data, parameters.tensors());
  }
  world.barrier();  // Or workers that have a server would carry on after an error on rank 0.
}

void Job::prepare_to_score(Training& training) const {
  take_weights(training);
  if (training.run().world().rank() == 0) write_settings(settings_);
}

void Job::take_weights(Training& training) const {
  const Settings& s = settings_;
  if (s.weights.empty() && s.mode != "validate" && s.mode != "predict") return;
  gw::Run& run = training.run();
  if (run.world().rank() == 0 && s.weights.empty()) {
    load_newest_weights(s, run);
  } else if (run.world().rank() == 0) {
    gw::LoadOptions options{.strict = !s.partial, .ignore = s.ignore, .transpose = s.transpose, .pad = s.pad};
    adapt(options);
    const gw::LoadReport report = gw::load_weights(s.weights, run.parameters(), options);
    for (const std::string& name : report.missing) std::cout << name << " is not loaded from --weights\n";
    std::cout << "loaded " << s.weights << '\n';
  }
  training.broadcast_weights();
}

bool Job::train(Training& training, const std::function<std::vector<gw::EpochReport>()>& fit,
                const std::function<gw::Metrics()>& validate) const {
  const Settings& s = settings_;
  gw::Run& run = training.run();
  gw::AnyBackend& world = run.world();
  const auto callbacks = callbacks_of(s);
  gw::Checkpoints checkpoints = checkpoints_of(s);
  for (const auto& callback : callbacks) training.add(*callback);
  if (!s.no_checkpoints) training.add(checkpoints);
  SettingsWriter settings_writer(s, checkpoints);
  GradientWatch gradients;
  training.add(settings_writer);
  training.add(gradients);
  if (!s.resume || !resume(s, training, checkpoints)) take_weights(training);

  const auto first_bytes = static_cast<double>(training.bytes_sent());
  const auto epochs = fit();
  if (world.swarm() && stop_signal != 0) {
    std::cout << "left the swarm at step " << run.position().step << ".\n" << std::flush;
    return false;
  }
  if (const int signal = world.swarm() ? 0 : world.all_reduce(stop_signal.load(), gw::Op::max); signal != 0) {
    stop_signal = signal;
    if (world.rank() == 0)
      std::cout << "stopped and saved at step " << run.position().step << ". Go on with --resume.\n"
                << std::flush;
    world.barrier();
    return false;
  }

  Summary summary{0, run.position(), run.totals(), {}, {}};
  if (s.mode == "both") summary.test = epochs.empty() ? validate() : epochs.back().validation;
  require_no_divergence(s, world, summary, gradients.finite());
  world.jointly([&] {
    summary.ranks = world.size();
    summary.totals.bytes_sent = world.all_reduce(run.totals().bytes_sent + first_bytes, gw::Op::mean);
    summary.weights_hash.resize(static_cast<std::size_t>(world.size()));
    world.all_gather(std::array{training.weights_hash()}, summary.weights_hash);
  });
  if (world.rank() == 0) write_summary(s, summary);
  return true;
}

}  // namespace train
