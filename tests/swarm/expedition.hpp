#pragma once

#include "support/files.hpp"
#include "swarm/courses.hpp"

namespace test {

/// A `Trainer`'s run, whose members note the samples of each step that has returned.
struct Expedition {
  std::optional<gw::LocalOptions> local{};
  std::size_t samples = 3000;
  std::int64_t epochs = 1;
  bool resumes = false, shares_folder = false;
  const Folder* root = nullptr;
  std::optional<gw::Count> steps_per_epoch{};
  std::optional<gw::Count> epochs_per_run{};
  int writer = -1;  ///< The number of a member that writes to its weights after each step.
  std::atomic<std::int64_t> step = 0, step_of_second = 0;
  std::atomic<double> lr = 0;
  std::atomic<int> size = 0, to_leave = -1, to_die_scoring = -1;
  std::atomic<bool> hurries = false;
  std::mutex mutex{};
  std::map<int, Floats> seen{};
  Ledger ledger{};
  Members members{};

  struct Model : MeanModel {
    std::function<void()> on_score;
    [[nodiscard]] gw::Score evaluate_batch(const Floats& data, gw::Batch batch) const {
      on_score();
      return MeanModel::evaluate_batch(data, batch);
    }
  };

  [[nodiscard]] fs::path folder_of(int number) const {
    return *root / std::to_string(shares_folder ? 0 : number);
  }

  void after_step(const Member& member, Model& model, const gw::StepReport& report) {
    step = report.step;
    lr = report.lr;
    if (member.number == 1) step_of_second = report.step;
    if (member.number == writer) model.w[0] += 1;
    if (!local) ledger.note(report.step, hash_of(model.w));
  }

  Members::Work work() {
    return [this](gw::AnyBackend& world, Member& member) {
      Model model;
      model.on_score = [&, this] {
        member.fate.is_cut = member.fate.is_cut || to_die_scoring == member.number;
      };
      const gw::AnyOptimizer optimizer = gw::Sgd{.lr = 0.1f, .momentum = 0.5f};
      gw::AnyStrategy strategy =
          local ? gw::AnyStrategy(AnyLocal(world, model.params, gw::Dense{}, optimizer, *local))
                : gw::AnyStrategy(AnyStep(world, model.params, gw::Dense{}, optimizer));
      const auto on_step = [&, this](const gw::StepReport& report) {
        size = world.size();
        after_step(member, model, report);
      };
      const auto leaves = [&, this] {
        if (!hurries) sleep_ms(member.number == 1 ? 6 : 2);
        return to_leave == member.number;
      };
      gw::Trainer trainer(model, strategy,
                          {.epochs = epochs,
                           .batch_size = 2,
                           .schedule = gw::Cosine{},
                           .steps_per_epoch = steps_per_epoch,
                           .epochs_per_run = epochs_per_run,
                           .leave_when = leaves,
                           .on_step = on_step});
      std::optional<gw::Checkpoints> checkpoints;
      std::optional<gw::CsvLog> log;
      if (root != nullptr) {
        trainer.add(checkpoints.emplace(folder_of(member.number),
                                        gw::CheckpointOptions{.every_steps = 20, .best = gw::Watch{}}));
        trainer.add(log.emplace(folder_of(member.number) / "log.csv", 10));
        if (resumes) checkpoints->resume(trainer);
      }
      const std::shared_ptr<void> at_end(nullptr, [&, this](void* /*nothing*/) {
        const std::scoped_lock lock(mutex);
        seen[member.number] = model.seen;
      });
      const std::vector<gw::EpochReport> reports = trainer.fit(counting(samples), counting(50));
      if (to_leave == member.number) return;
      CHECK(trainer.position().epoch == epochs_per_run.value_or(epochs));
      CHECK(reports.back().validation.samples == 50);
      ledger.note(-1, hash_of(model.w));
    };
  }

  void await_size(int count) {
    wait_until([&, this] { return size == count; });
    REQUIRE_MESSAGE(size == count, members.warnings());
    wait_until([this, goal = step + 24] { return step >= goal; });
  }

  /// How often the members but one have trained on each sample.
  std::vector<int> counts_without(int dead) {
    std::vector<int> counts(samples);
    for (const auto& [number, values] : seen) {
      for (const float value : number == dead ? Floats() : values) ++counts[static_cast<std::size_t>(value)];
    }
    return counts;
  }

  /// The same for a swarm of one that takes the run from that member's folder to its end.
  [[nodiscard]] std::vector<int> counts_when_resumed_by(int number) const {
    fs::remove_all(folder_of(0));
    fs::rename(folder_of(number), folder_of(0));
    Expedition next{local, samples, 1, true, false, root};
    next.hurries = true;
    next.members.found(1, next.work());
    next.members.finish();
    return next.counts_without(-1);
  }
};

inline const std::array<std::optional<gw::LocalOptions>, 5> expedition_strategies{
    std::nullopt, gw::LocalOptions{.period = 6}, gw::LocalOptions{.period = 6, .delay = 2},
    gw::LocalOptions{.period = 6, .delay = 3, .fragments = 2},
    gw::LocalOptions{.period = 6, .delay = 1, .period_time = gw::Seconds(0.02)}};

inline void for_all_strategies(const std::function<void(Expedition&)>& body) {
  std::vector<std::future<void>> ends;
  ends.reserve(expedition_strategies.size());
  for (const auto& local : expedition_strategies) {
    ends.push_back(std::async(std::launch::async, [&] {
      INFO("strategy ", &local - expedition_strategies.data());
      Expedition run{local};
      body(run);
    }));
  }
  for (std::future<void>& end : ends) end.get();
}

}  // namespace test
