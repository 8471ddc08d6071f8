#include "support/gpu_model.cuh"
#include "swarm/courses.hpp"

TEST_CASE("a swarm of GPUs goes on through a death, a join and a leave" * doctest::test_suite("long")) {
  for (const char* spec : {"none", "quantize:8", "topk:0.25+fp16", "local"}) {
    CAPTURE(spec);
    std::atomic<int> size = 0, to_leave = -1;
    std::atomic<bool> over = false;
    test::Ledger ledger;
    test::Members members;
    const auto work = [&](gw::AnyBackend& world, test::Member& member) {
      const test::Gpu gpu(member.number);
      test::GpuModel model(gpu.cuda, {600, 40});
      const auto train = [&](auto strategy, std::int64_t period) {
        while (!strategy.stopping() && to_leave != member.number) {
          model.g.set(test::gradient_of(static_cast<std::size_t>(member.number),
                                        static_cast<std::size_t>(strategy.steps()), 640));
          strategy.step({.stop = over});
          if (strategy.steps() % period == 0) ledger.note(strategy.steps(), test::hash_of(model.w.get()));
          size = world.size();
        }
      };
      if (spec != std::string("local"))
        return train(test::GpuStep(world, model.params, test::gpu_codec(spec), test::with_momentum), 1);
      train(gw::LocalSgd(world, model.params, test::gpu_codec("two-bit"), test::with_momentum, {.period = 3}),
            3);
    };
    const auto await_size = [&](int count) {
      test::wait_until([&] { return size == count; });
      CHECK_MESSAGE(size == count, members.warnings());
      ledger.await_more(6);
    };
    members.found(3, work, {.timeout = 2});
    await_size(3);
    members[0].fate.writes_left = 7;
    await_size(2);
    members.start(work);
    await_size(3);
    to_leave = 1;
    await_size(2);
    over = true;
    members.finish();
  }
}
