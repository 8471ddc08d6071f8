// What happens when a GPU stalls or a link breaks, which only the emulator can show.

#include "cuda/streams.cuh"
#include "support/files.hpp"

using test::Floats;
using test::Gate;
using test::gpu_codec;
using test::GpuModel;
using test::on_nccl;
using test::OnGpu;

namespace {

const gw::BackendOptions impatient{.timeout = gw::Seconds(2)};

using RawCalls = void (*)(int rank, float* data, ncclComm_t, cudaStream_t);

/// Two ranks make `calls` as one group.
void run_raw(RawCalls calls) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  gw::run_threads(2, [&](gw::Threads& world) {
    const test::Gpu gpu(world.rank());
    const OnGpu data(gpu.cuda, Floats(4));
    const gw::detail::WaitPolicy policy(impatient);
    gw::detail::Communicator nccl(gpu.cuda.queue(), id, {0, 1}, world.rank(), policy, nullptr);
    gw::Deadline deadline(policy, world.rank(), "test");
    nccl.queue(gpu.cuda.queue(), deadline, nullptr, [&](ncclComm_t comm, cudaStream_t stream) {
      calls(world.rank(), data.span().data(), comm, stream);
    });
    gpu.cuda.wait();
    if (nccl.failure()) std::rethrow_exception(nccl.failure());
  });
}

}  // namespace

TEST_CASE("a rank whose GPU stalls is an error on all by the deadline") {
  on_nccl(3, impatient, [&](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel model(gpu, {96});
    test::GpuStep dp(nccl, model.params, gw::Dense{}, gw::Sgd{});
    dp.step();
    {
      const auto gate = nccl.rank() == 1 ? std::make_unique<Gate>(gpu) : nullptr;
      test::check_error([&] { dp.step(); }, {"for its GPU, or a rank that its GPU waits for, for 2 s"});
    }
    CHECK_THROWS_AS(dp.step(), gw::Error);
  });
}

TEST_CASE("so it is where the data is staged through the host") {
  const auto rank = [](gw::AnyBackend& world) {
    const test::Gpu gpu(world.rank());
    GpuModel model(gpu.cuda, {96});
    test::GpuStep dp(world, model.params, gpu_codec("none"), gw::Sgd{});
    dp.step();
    const auto gate = world.rank() == 1 ? std::make_unique<Gate>(gpu.cuda) : nullptr;
    test::check_error([&] { dp.step(); }, {"waited in step", "for 2 s"});
  };
  gw::run_threads(3, rank, impatient);
}

TEST_CASE("the watchdog frees a caller who waits for the stream itself") {
  std::promise<void> freed;
  on_nccl(2, impatient, [&, waiting = freed.get_future().share()](gw::Nccl& nccl, gw::Cuda& gpu) {
    const OnGpu values(gpu, Floats(10));
    const auto gate = nccl.rank() == 1 ? std::make_unique<Gate>(gpu) : nullptr;
    nccl.all_reduce(values.span());
    if (nccl.rank() == 1) return waiting.wait();
    test::succeed(cudaStreamSynchronize(gpu.stream()));
    test::check_error<gw::Timeout>([&] { nccl.wait(); }, {"rank 0 waited in all_reduce for its GPU"});
    freed.set_value();
  });
}

TEST_CASE("an asynchronous error of NCCL reaches all ranks with its cause, before the deadline") {
  on_nccl(3, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel model(gpu, {96});
    test::GpuStep dp(nccl, model.params, gpu_codec("fp16"), gw::Sgd{});
    if (nccl.rank() == 2) emulator::break_next_group();
    test::check_error([&] { dp.step(); }, {"rank 2", "the link was cut"});
  });
}

TEST_CASE("after NCCL has failed, the weights cannot be saved, also once the sync is gone") {
  on_nccl(2, {}, [](gw::Nccl& nccl, gw::Cuda& gpu) {
    const test::Folder folder;
    GpuModel model(gpu, {96});
    const auto save = [&] { gw::save_weights(folder / "weights", model.params); };
    {
      test::GpuStep dp(nccl, model.params, gw::Dense{}, gw::Sgd{});
      dp.step();
      save();
      if (nccl.rank() == 1) emulator::break_next_group();
      test::check_error([&] { dp.step(); }, {"the link was cut"});
      test::check_error(save, {"partly written"});
    }
    test::check_error(save, {"partly written"});
  });
}

TEST_CASE("a rank that throws with work queued ends the job with its own error") {
  const auto job = [](gw::Nccl& nccl, gw::Cuda& gpu) {
    GpuModel model(gpu, {96});
    test::GpuStep dp(nccl, model.params, gw::Dense{}, gw::Sgd{});
    dp.queue_step();
    if (nccl.rank() == 1) throw test::Quit();
    dp.step();
    dp.step();
  };
  CHECK_THROWS_AS(on_nccl(3, {}, job), test::Quit);
}

TEST_CASE("two threads on one GPU get NCCL's refusal") {
  const auto rank = [](gw::Threads& world) {
    const test::Gpu gpu(0);
    const gw::Nccl nccl{world, gpu.cuda};
  };
  test::check_error([&] { gw::run_threads(2, rank); }, {"NCCL failed to start", "Duplicate GPU"});
}

TEST_CASE("the emulator's NCCL refuses ranks that differ in call or count, and buffers no send") {
  const RawCalls two_roots = [](int rank, float* data, ncclComm_t comm, cudaStream_t stream) {
    ncclBroadcast(data, data, 4, ncclFloat32, rank, comm, stream);
  };
  const RawCalls short_receive = [](int rank, float* data, ncclComm_t comm, cudaStream_t stream) {
    rank == 0 ? ncclSend(data, 4, ncclFloat32, 1, comm, stream)
              : ncclRecv(data, 3, ncclFloat32, 0, comm, stream);
  };
  const RawCalls two_sends = [](int rank, float* data, ncclComm_t comm, cudaStream_t stream) {
    ncclSend(data, 4, ncclFloat32, 1 - rank, comm, stream);
  };
  test::check_error([&] { run_raw(two_roots); }, {"different collective calls"});
  test::check_error([&] { run_raw(short_receive); }, {"another count"});
  test::check_error<gw::Timeout>([&] { run_raw(two_sends); }, {"gave up"});
}
