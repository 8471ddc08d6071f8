// An Nccl in a process that is stopped or forks. Only the emulator can be used after a fork.

#include <gradwire/comm/threads.hpp>
#include <gradwire/nccl.cuh>

#include "emulator/emulator.hpp"
#include "support/gpus.cuh"
#include "support/processes.hpp"

TEST_CASE("NCCL's watchdog does not count the time for which the job was stopped") {
  const auto rank = [](gw::Threads& world) {
    const test::Gpu gpu(world.rank());
    gw::Nccl nccl{world, gpu.cuda};
    const gw::Buffer<float> values = gpu.cuda.allocate<float>(10);
    if (world.rank() == 1) test::succeed(emulator::enqueue(gpu.cuda.stream(), test::stop_process));
    nccl.all_reduce(values.span());
    nccl.wait();
  };
  const auto job = [&] { gw::run_threads(2, rank, {.timeout = gw::Seconds(1)}); };
  CHECK(test::stops_survived(std::chrono::milliseconds(1100), job) == 1);
}

TEST_CASE("a forked child that destroys its Nccl does not wait for the watchdog, which it lacks") {
  const test::Gpu gpu(0);
  std::optional<gw::Nccl> nccl(std::in_place, gpu.cuda);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  CHECK(test::succeeds(test::start_process([&] {
    alarm(5);
    nccl.reset();
  })));
  nccl->barrier();
}
