// Times a save and a load of 1 GB beside a plain write and read of as much: checkpoint_bench FOLDER

#include <sys/resource.h>

#include <gradwire/io.hpp>
#include <iostream>
#include <vector>

#include "timing.hpp"

namespace gw = gradwire;

namespace {

using timing::median;
using timing::seconds_of;

double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1e3;
}

/// Weights and Adam's two moments, sharded over the ranks. The files are new each time, and read from the
/// page cache.
void race(gw::AnyBackend& world, const std::filesystem::path& folder) {
  constexpr std::size_t count = 1'000'000'000 / 12;
  std::vector<float> weights(count, 1), gradient(count, 1), plain(world.rank() == 0 ? 3 * count : 0, 1);
  gw::Parameters params;
  params.add("weights", weights, gradient);
  gw::DataParallel dp(world, params, gw::Dense{}, gw::Adam{});
  dp.step();
  const double memory = peak_megabytes();
  const auto plainly = [&](gw::detail::FunctionRef<void()> work) {
    const double seconds = world.rank() == 0 ? seconds_of(work) : 0;
    world.barrier();
    return seconds;
  };
  std::vector<double> writes, saves, reads, loads;
  for (int round = 0; round < 5; ++round) {
    writes.push_back(plainly([&] {
      const auto file = gw::detail::File::to_write(folder / "plain");
      file.write(0, std::as_bytes(std::span(plain)));
      file.sync();
    }));
    saves.push_back(seconds_of([&] { gw::save(folder / "saved", dp); }));
    reads.push_back(plainly([&] {
      gw::detail::File::to_read(folder / "plain").read(0, std::as_writable_bytes(std::span(plain)));
    }));
    loads.push_back(seconds_of([&] { gw::load(folder / "saved", dp); }));
    plainly([&] {
      std::filesystem::remove(folder / "plain");
      gw::detail::CheckpointFolder(folder / "saved").remove();
    });
  }
  if (world.rank() != 0) return;
  using gw::detail::fixed;
  std::cout << world.size() << " ranks: save " << fixed(median(saves), 2) << " s, "
            << fixed(median(saves) / median(writes), 2) << " times a write and sync; load "
            << fixed(median(loads), 2) << " s, " << fixed(median(loads) / median(reads), 2)
            << " times a read; peak memory grew by " << fixed(peak_megabytes() - memory, 1) << " MB\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 || !std::filesystem::is_directory(argv[1])) {
    std::cerr << "usage: checkpoint_bench FOLDER, which is on the disk to be timed\n";
    return 2;
  }
  const std::filesystem::path own = gw::detail::unused_path(std::string(argv[1]) + "/checkpoint_bench-");
  for (const int ranks : {1, 2}) gw::run_threads(ranks, [&](gw::Threads& world) { race(world, own); });
  std::filesystem::remove(own);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
