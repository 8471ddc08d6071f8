// What a step of ResNet-50 asks of CUDA and NCCL, counted in a dry run of the emulator.

#include <gradwire/nccl.cuh>

#include "../../bench/race/shapes.hpp"
#include "emulator/emulator.hpp"
#include "support/gpu_model.cuh"

namespace {

/// Each tensor has memory of its own, as under a framework.
template <gw::Element E>
struct ResNet {
  std::vector<gw::Buffer<E>> memory;
  gw::Parameters<float, gw::Cuda> params;

  explicit ResNet(const gw::Cuda& gpu) : params(gpu) {
    for (const gw::Shape& shape : race::resnet50()) {
      const auto array = [&] {
        return memory.emplace_back(gpu.allocate<E>(gw::detail::element_count(shape).value_or(0))).span();
      };
      const std::string name = gw::detail::text("t", memory.size());
      params.add(name, array(), array(), shape);
      if (shape.extents().size() == 1) params.add_buffer(name + " statistic", array());
    }
  }
};

enum class Sync : bool { averages, updates };

/// Of the second step: the most that any rank has counted.
template <gw::Element E = float>
emulator::Counts counts_of_a_step(int ranks, Sync kind, const char* spec, gw::SyncOptions options = {}) {
  const emulator::DryRun dry;
  emulator::Counts most;
  options.broadcast = false;
  gw::run_threads(ranks, [&](gw::Threads& world) {
    const test::Gpu gpu(world.rank());
    gw::Nccl nccl{world, gpu.cuda};
    ResNet<E> model(gpu.cuda);
    const auto count_second = [&](const auto& step) {
      step();
      emulator::counts() = {};
      CHECK(step().applied);
      const emulator::Counts own = emulator::counts();
      std::array all{own.allocations, own.launches,    own.waits,
                     own.groups,      own.collectives, own.sends_and_receives};
      world.all_reduce(all, gw::Op::max);
      if (world.rank() == 0) most = {all[0], all[1], all[2], 0, all[3], all[4], all[5]};
      nccl.wait();
    };
    if (kind == Sync::averages) {
      test::GpuSync sync(nccl, model.params, test::gpu_codec(spec), options);
      count_second([&] { return sync.average(); });
    } else {
      gw::DataParallel<gw::AnyBackend, test::GpuCodec, gw::AdamW, float, gw::Cuda> dp(
          nccl, model.params, test::gpu_codec(spec), {}, options);
      count_second([&] { return dp.step(); });
    }
  });
  MESSAGE(gw::detail::text(spec, sizeof(E) == 2 ? " of bf16" : "", kind == Sync::averages ? ", averaged" : "",
                           " on ", ranks, ": ", most.launches, " launches, ", most.groups, " groups, ",
                           most.collectives, " collectives, ", most.sends_and_receives,
                           " sends and receives"));
  CHECK(most.allocations == 0);
  CHECK(most.waits == 0);
  return most;
}

}  // namespace

TEST_CASE("a dense step of ResNet-50 on 8 GPUs takes 10 of NCCL's collectives and 20 launches") {
  for (const Sync kind : {Sync::averages, Sync::updates}) {
    const emulator::Counts floats = counts_of_a_step(8, kind, "none", {.clip_norm = 1});
    CHECK(floats.collectives <= 10);
    CHECK(floats.sends_and_receives == 0);
    CHECK(floats.launches <= 20);

    // One group of sends and receives is the all-to-all.
    const emulator::Counts narrow = counts_of_a_step<gw::BFloat16>(8, kind, "none");
    CHECK(narrow.collectives + 1 <= 10);
    CHECK(narrow.groups <= 3);
    CHECK(narrow.launches <= 20);
  }
}

TEST_CASE("with a codec it takes 80 launches") {
  for (const char* spec :
       {"fp16", "quantize:4", "topk:0.01+fp16", "owner-topk:0.01+fp16", "dgc:0.001:0", "powersgd:4"}) {
    const emulator::Counts counts = counts_of_a_step(8, Sync::updates, spec, {.clip_norm = 1});
    CHECK(counts.launches <= 80);
    CHECK(counts.groups <= 4);
  }
}

TEST_CASE("top-k never waits for the stream, and needs no sends, whatever its ratio") {
  for (const auto& [ranks, spec] :
       {std::pair(8, "topk:0.02"), {8, "topk:0.5"}, {16, "topk:0.01"}, {16, "topk:0.2+fp16"}}) {
    const emulator::Counts counts = counts_of_a_step(ranks, Sync::updates, spec);
    CHECK(counts.launches <= 80);
    CHECK(counts.sends_and_receives == 0);
  }
}
