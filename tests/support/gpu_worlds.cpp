#include <gradwire/nccl.cuh>

#include "support/gpus.cuh"
#include "support/ports.hpp"

namespace {

const gw::BackendOptions patient{.timeout = gw::Seconds(120)};

void run_labelled(const test::GpuBody& body, gw::AnyBackend& world, gw::Cuda& gpu,
                  const std::string& backend) {
  test::run_labelled([&](gw::AnyBackend& same) { body(same, gpu); }, world, backend);
  world.wait();
  world.barrier();
}

void on_a_callers_communicator(const test::GpuBody& body, gw::AnyBackend& world, gw::Cuda& gpu) {
  ncclUniqueId id{};
  if (world.rank() == 0) gw::detail::check_nccl(ncclGetUniqueId(&id), "make an id");
  world.broadcast(std::as_writable_bytes(std::span(&id, 1)), 0);
  ncclComm_t comm = nullptr;
  gw::detail::check_nccl(ncclCommInitRank(&comm, world.size(), id, world.rank()), "start");
  {
    gw::Nccl nccl{comm, gpu, patient};
    run_labelled(body, nccl, gpu, "Nccl of a caller's communicator");
  }
  CHECK(ncclCommDestroy(comm) == ncclSuccess);
}

/// Only processes can share a GPU under NCCL, so scripts/gpu-check starts two as torchrun would.
void as_launched(const test::GpuBody& body, const gw::Launcher& launcher) {
  test::Gpu gpu(launcher.local_rank);
  gw::Nccl nccl{gpu.cuda, patient};
  run_labelled(body, nccl, gpu.cuda, "Nccl of a launcher's processes");
  on_a_callers_communicator(body, nccl, gpu.cuda);
}

}  // namespace

void test::on_every_gpu_backend(const std::vector<int>& sizes, const GpuBody& body) {
  const std::optional<gw::Launcher> launcher = gw::find_launcher();
  if (launcher && launcher->name == "torchrun") return as_launched(body, *launcher);

  on_every_backend(
      [&](gw::AnyBackend& world) {
        Gpu gpu(world.rank());
        gw::Staged staged{world, gpu.cuda};
        ::run_labelled(body, staged, gpu.cuda, "Staged");
      },
      {.sizes = sizes, .built_in_only = true, .over_tcp = false});
  if (launcher) return;  // The emulator's NCCL stays within a process.

  for (const int size : sizes) {
    if (size > gw::gpu_count()) continue;
    const int port = free_port();
    const auto rank = [&](gw::Threads& world) {
      Gpu gpu(world.rank());
      {
        gw::Nccl nccl{world, gpu.cuda};
        ::run_labelled(body, nccl, gpu.cuda, "Nccl over Threads");
      }
      gw::AnyBackend tcp(
          gw::detail::tcp_world(point_at(port, world.rank(), size), gw::detail::WaitPolicy(patient)));
      {
        gw::Nccl nccl{tcp, gpu.cuda};
        ::run_labelled(body, nccl, gpu.cuda, "Nccl over TCP");
      }
      on_a_callers_communicator(body, world, gpu.cuda);
    };
    gw::run_threads(size, rank, patient);
  }
}
