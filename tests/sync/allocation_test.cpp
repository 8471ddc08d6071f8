// A program of its own, because it replaces operator new.

#include "support/allocations.hpp"
#include "support/codecs.hpp"
#include "support/model.hpp"

TEST_CASE("after the first step, no step allocates") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string& spec : test::codecs_of_syncs()) {
          const std::size_t at_start = test::allocations;
          test::Model model({70'000, 5, 3000});
          gw::DataParallel dp(world, model.params, gw::parse_codec(spec), gw::AnyOptimizer(gw::AdamW{}),
                              {.clip_norm = 1, .bucket_bytes = 200'000});
          gw::GradientSync sync(world, model.params, gw::parse_codec(spec));
          CHECK(test::allocations > at_start);
          for (std::size_t step = 0; step < 4; ++step) {
            // Growing gradients make sparse messages grow.
            model.set_gradient(test::normal(model.g.size(), step, 0.2f * static_cast<float>(step)));
            const std::size_t before = test::allocations;
            sync.average();
            dp.step({.samples = step + 1});
            dp.begin();
            dp.ready({0});
            dp.step();
            const std::size_t made = test::allocations - before;
            if (step > 0) CHECK_MESSAGE(made == 0, spec);
          }
        }
      },
      {.sizes = {1, 3}, .built_in_only = true, .over_tcp = false});
}
