// Times checkpoints: checkpoint_bench FOLDER [MILLIONS OF WEIGHTS]
//
// One rank saves 50,000 tensors. Then two ranks with AdamW save in the background, beside a memcpy of the
// same state, and save and load beside a plain write and read.

#include <sys/resource.h>

#include <cstring>
#include <gradwire/io.hpp>
#include <iostream>
#include <vector>

#include "timing.hpp"

namespace gw = gradwire;

namespace {

using gw::detail::fixed;
using timing::median;
using timing::seconds_of;

struct Job {
  std::vector<float> weights, gradient;
  gw::Parameters<> params;
  gw::DataParallel<gw::AnyBackend, gw::Dense, gw::AdamW> dp;

  Job(gw::AnyBackend& world, std::size_t tensors, std::size_t length)
      : weights(tensors * length, 1), gradient(weights), dp(world, listed(length), gw::Dense{}, gw::AdamW{}) {
    dp.step();
  }

  static double train_batch(const std::vector<float>& /*data*/, gw::Batch /*batch*/) { return 0; }
  static gw::Score evaluate_batch(const std::vector<float>& /*data*/, gw::Batch /*batch*/) { return {}; }

  gw::Parameters<>& listed(std::size_t length) {
    for (std::size_t at = 0; at < weights.size(); at += length)
      params.add("layers." + std::to_string(at / length) + ".weight", {&weights[at], length},
                 {&gradient[at], length});
    return params;
  }
};

/// From when all ranks start to when the last has ended.
double together(gw::AnyBackend& world, gw::detail::FunctionRef<void()> work) {
  world.barrier();
  return seconds_of([&] {
    work();
    world.barrier();
  });
}

/// Saves after each step, once the last save is durable. Each rank's memcpy is as long as its state, which is
/// the weights and its half of both moments, and goes to memory that is in use already.
struct TimedCheckpoints : gw::Checkpoints {
  std::vector<float> from, to;
  std::vector<double> memcpys, stalls, totals;

  TimedCheckpoints(const std::filesystem::path& folder, bool copies, std::size_t weights)
      : Checkpoints(folder, {.every_steps = 1, .every_epochs = 0, .keep = 1, .copy_in_memory = copies}),
        from(weights, 1),
        to(from) {}

  void on_step(gw::Run& run, const gw::StepReport& report) override {
    const auto wait_for_save = [this] { static_cast<void>(list()); };
    wait_for_save();
    memcpys.push_back(together(run.world(), [this] {
      std::memcpy(to.data(), from.data(), sizeof(float) * to.size());
      std::memcpy(from.data(), to.data(), sizeof(float) * to.size());
    }));
    stalls.push_back(together(run.world(), [&, this] { Checkpoints::on_step(run, report); }));
    totals.push_back(stalls.back() + together(run.world(), wait_for_save));
  }
};

void time_stalls(Job& job, const std::filesystem::path& folder) {
  gw::AnyBackend& world = job.dp.world();
  for (const bool copies : {true, false}) {
    TimedCheckpoints timed(folder / (copies ? "with" : "without"), copies, job.weights.size());
    gw::Trainer trainer(job, job.dp, {.batch_size = 1, .steps = 5});
    trainer.add(timed);
    trainer.fit(std::vector<float>(10));
    if (world.rank() != 0) continue;
    const double first = timed.stalls[0], usual = median(timed.stalls), memcpy = median(timed.memcpys);
    std::cout << (copies ? "with a copy" : "without a copy") << ": a stall of " << fixed(usual, 2) << " s, "
              << fixed(usual / memcpy, 2) << " times a memcpy of " << fixed(memcpy, 2) << " s; the first "
              << fixed(first, 2) << " s, " << fixed(first / memcpy, 2) << " times; durable after "
              << fixed(median(timed.totals), 2) << " s\n";
  }
}

/// The files are new each time, and read from the page cache.
void time_waits(Job& job, const std::filesystem::path& folder) {
  gw::AnyBackend& world = job.dp.world();
  const std::span<std::byte> third = std::as_writable_bytes(std::span(job.gradient));
  const auto plainly = [&](gw::detail::FunctionRef<void()> work) {
    return together(world, [&] { world.rank() == 0 ? work() : void(); });
  };
  std::vector<double> writes, saves, reads, loads;
  for (int round = 0; round < 3; ++round) {
    writes.push_back(plainly([&] {
      const auto file = gw::detail::File::to_write(folder / "plain");
      for (const std::size_t part : {0U, 1U, 2U}) file.write(part * third.size(), third);
      file.sync();
    }));
    reads.push_back(plainly([&] {
      for (const std::size_t part : {0U, 1U, 2U})
        gw::detail::File::to_read(folder / "plain").read(part * third.size(), third);
    }));
    plainly([&] { std::filesystem::remove_all(folder); });
    saves.push_back(together(world, [&] { gw::save(folder / "saved", job.dp); }));
    loads.push_back(together(world, [&] { gw::load(folder / "saved", job.dp); }));
    plainly([&] { std::filesystem::remove_all(folder); });
  }
  if (world.rank() != 0) return;
  std::cout << "save " << fixed(median(saves), 2) << " s, " << fixed(median(saves) / median(writes), 2)
            << " times a write and sync; load " << fixed(median(loads), 2) << " s, "
            << fixed(median(loads) / median(reads), 2) << " times a read\n";
}

void time_many_tensors(gw::AnyBackend& world, const std::filesystem::path& folder) {
  const auto peak_megabytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return static_cast<double>(usage.ru_maxrss) / 1e3;
  };
  Job job(world, 50'000, 16);
  const double memory = peak_megabytes();
  std::vector<double> saves(5);
  for (double& seconds : saves) seconds = seconds_of([&] { gw::save(folder / "many", job.dp); });
  std::cout << "50,000 tensors: save " << fixed(median(saves), 2) << " s, and peak memory grew by "
            << fixed(peak_megabytes() - memory, 0) << " MB";
  std::cout << "; load " << fixed(seconds_of([&] { gw::load(folder / "many", job.dp); }), 2) << " s\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::optional<double> millions = argc == 3 ? gw::detail::parse_number(argv[2]) : 250;
  if (argc < 2 || argc > 3 || !std::filesystem::is_directory(argv[1]) ||
      !(millions >= 1.0 && millions <= 1e5)) {
    std::cerr
        << "usage: checkpoint_bench FOLDER [MILLIONS OF WEIGHTS]. The folder is on the disk to be timed.\n";
    return 2;
  }
  const std::filesystem::path own = gw::detail::unused_path(std::string(argv[1]) + "/checkpoint_bench-");
  gw::run_threads(1, [&](gw::Threads& world) { time_many_tensors(world, own); });
  gw::run_threads(2, [&](gw::Threads& world) {
    Job job(world, static_cast<std::size_t>(millions.value()), 1'000'000);
    time_stalls(job, own);
    time_waits(job, own);
  });
  std::filesystem::remove_all(own);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
