// Three processes that save in the background are killed at random moments, or run out of disk. They resume
// to the bits of an unbroken run.

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "support/files.hpp"
#include "support/ports.hpp"
#include "support/strategies.hpp"

using namespace test;

namespace {

constexpr int killed_ranks = 3;

/// Has a tensor with a residual, one with sharded moments, and a buffer of each rank's own.
struct Mortal : Model<> {
  std::array<float, 1> mean{};

  Mortal() : Model({20'001, 20'000}) { params.add_buffer("mean", mean); }

  double train_batch(const Floats& data, gw::Batch batch) {
    for (std::size_t i = 0; i < g.size(); ++i) g[i] = w[i] + mean[0] - data[(batch[0] + i) % data.size()];
    mean[0] += (data[batch[0]] - mean[0]) / 4;
    return w[0];
  }
  [[nodiscard]] gw::Score evaluate_batch(const Floats& /*data*/, gw::Batch /*batch*/) const {
    return {.loss = std::sin(w[0])};
  }
};

struct Setting {
  bool shares_folder, steps_alone, copies;
};

/// What a rank tells the test, in memory that they share.
struct Outcome {
  std::atomic<bool> has_met;
  std::uint64_t hash;
  std::int64_t resumed_at;
  bool has_lost_state;
  std::array<char, 400> error;
};
using Outcomes = std::array<Outcome, killed_ranks>;

/// With `fills_disk`, no file of this rank can grow beyond 1 KB from step 10 on.
void train_mortal(const gw::detail::MeetingPoint& point, const fs::path& folder, Setting setting,
                  bool fills_disk, Outcome& outcome) {
  const auto log = [&](std::string_view warning) {
    outcome.has_lost_state |= warning.find("no host") != std::string_view::npos;
  };
  gw::AnyBackend world(
      gw::detail::tcp_world(point, gw::detail::WaitPolicy({.timeout = gw::Seconds(60), .log = log})));
  Mortal model;
  const gw::SyncOptions sync{.dense_below = 20'001, .threads = 1};
  gw::AnyStrategy strategy =
      setting.steps_alone
          ? gw::AnyStrategy(
                AnyLocal(world, model.params, gw::TopK{0.1}, gw::Adam{}, {.period = 3, .delay = 1}, sync))
          : gw::AnyStrategy(AnyStep(world, model.params, gw::TopK{0.1}, gw::Adam{.lr = 0.1f}, sync));
  outcome.has_met = true;
  const auto on_step = [&](const gw::StepReport& report) {
    const rlimit full{1000, RLIM_INFINITY};
    if (fills_disk && report.step == 10 && std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR)
      setrlimit(RLIMIT_FSIZE, &full);
  };
  gw::Trainer trainer(model, strategy, {.epochs = 4, .batch_size = 1, .on_step = on_step});
  gw::Checkpoints checkpoints(
      folder, {.every_steps = 2, .keep = 1, .best = gw::Watch{}, .copy_in_memory = setting.copies});
  trainer.add(checkpoints);
  checkpoints.resume(trainer);
  outcome.resumed_at = trainer.position().step;
  trainer.fit(counting(18), counting(3));
  outcome.hash = gw::weights_hash(model.params);
}

/// One start of the job. `meanwhile` gets the processes once they have met.
struct Start {
  std::uint64_t hash = 0;  ///< Is 0 unless all ranks have come to the end.
  std::int64_t resumed_at = 0;
  std::string errors;

  Start(const Folder& folder, Setting setting,
        const std::function<void(std::span<const pid_t>)>& meanwhile = {}, int full_disk = -1) {
    void* const shared =
        mmap(nullptr, sizeof(Outcomes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    Outcomes& outcomes = *new (shared) Outcomes{};
    const int port = free_port();
    std::vector<pid_t> pids;
    for (Outcome& outcome : outcomes) {
      const auto rank = static_cast<int>(pids.size());
      REQUIRE(pids.emplace_back(fork()) >= 0);
      if (pids.back() > 0) continue;
      alarm(120);
      try {
        train_mortal(point_at(port, rank, killed_ranks),
                     folder / (setting.shares_folder ? "all" : std::to_string(rank)), setting,
                     rank == full_disk, outcome);
      } catch (const std::exception& error) {
        std::string_view(error.what()).copy(outcome.error.data(), outcome.error.size() - 1);
      }
      outcome.has_met = true;
      _exit(0);
    }
    for (int waited = 0; waited < 60'000 && !std::ranges::all_of(outcomes, &Outcome::has_met); ++waited)
      sleep_ms(1);
    if (meanwhile) meanwhile(pids);
    for (const pid_t pid : pids) waitpid(pid, nullptr, 0);
    for (const Outcome& outcome : outcomes) {
      CHECK_FALSE(outcome.has_lost_state);
      errors += outcome.error.data();
    }
    if (std::ranges::count(outcomes, outcomes[0].hash, &Outcome::hash) == killed_ranks)
      hash = outcomes[0].hash;
    resumed_at = outcomes[0].resumed_at;
    munmap(shared, sizeof(Outcomes));
  }
};

bool holds_a_draft(const Folder& folder) {
  return std::ranges::any_of(
      fs::recursive_directory_iterator(folder.path()),
      [](const fs::directory_entry& entry) { return entry.path().extension() == ".gradwire-new"; });
}

void survive_kills(int kills_in_each_setting) {
  std::mt19937 random(static_cast<unsigned>(kills_in_each_setting));
  int kills = 0, within_a_save = 0;
  for (const Setting setting :
       {Setting{false, false, true}, {true, false, true}, {false, true, true}, {false, false, false}}) {
    gw::detail::Stopwatch watch;
    const std::uint64_t unbroken = Start(Folder(), setting).hash;
    std::uniform_real_distribution<double> moment(0, watch.lap() / 2);
    REQUIRE(unbroken != 0);
    const auto kill_some = [&](std::span<const pid_t> pids) {
      std::this_thread::sleep_for(gw::Seconds(moment(random)));
      const std::size_t victim = random() % (2 * pids.size());
      for (const pid_t pid : victim < pids.size() ? pids.subspan(victim, 1) : pids) kill(pid, SIGKILL);
    };
    for (const int enough = kills + kills_in_each_setting; kills < enough;) {
      const Folder folder;
      for (std::int64_t reached = 0;; ++kills) {
        const Start start = kills < enough ? Start(folder, setting, kill_some) : Start(folder, setting);
        INFO(start.errors);
        CHECK(((start.resumed_at == 0 && start.hash == 0) || start.resumed_at >= reached));
        CHECK_FALSE(says(start.errors, "whole"));
        reached = std::max(reached, start.resumed_at);
        if (start.hash != 0 || kills >= enough) {
          CHECK(start.hash == unbroken);
          break;
        }
        within_a_save += holds_a_draft(folder);
      }
    }
  }
  MESSAGE(kills, " kills, ", within_a_save, " of which left a draft");
}

}  // namespace

TEST_CASE("after kills of one rank or of all, a run resumes to the bits of an unbroken one") {
  survive_kills(3);
}

TEST_CASE("it does so after 200 kills" * doctest::test_suite("soak")) { survive_kills(50); }

TEST_CASE("a full disk on one host ends the run on all, which then resumes to the bits of an unbroken one") {
  const Setting setting{false, false, true};
  const Folder folder;
  const Start full(folder, setting, {}, 1);
  CHECK((full.hash == 0 && says(full.errors, "on rank 1, cannot write") &&
         says(full.errors, "File too large")));
  const Start resumed(folder, setting);
  CHECK((resumed.resumed_at >= 6 && resumed.hash == Start(Folder(), setting).hash));
}
