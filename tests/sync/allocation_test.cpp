// A program of its own, because it replaces operator new.

#include <cstdlib>
#include <new>

#include "support/codecs.hpp"
#include "support/model.hpp"

namespace {

std::size_t& allocations() {
  static thread_local std::size_t count = 0;
  return count;
}

void* counted(std::size_t bytes, std::size_t alignment) {
  ++allocations();
  void* memory = std::aligned_alloc(alignment, gw::detail::round_up(bytes + 1, alignment));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace

// NOLINTBEGIN(cppcoreguidelines-no-malloc,readability-inconsistent-declaration-parameter-name)
[[gnu::noinline]] void* operator new(std::size_t bytes) { return counted(bytes, alignof(std::max_align_t)); }
[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t to) {
  return counted(bytes, static_cast<std::size_t>(to));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t /*to*/) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/,
                                       std::align_val_t /*to*/) noexcept {
  std::free(memory);
}
// NOLINTEND(cppcoreguidelines-no-malloc,readability-inconsistent-declaration-parameter-name)

TEST_CASE("after the first step, no step allocates") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string spec : test::all_codecs) {
          const std::size_t at_start = allocations();
          test::Model model({70'000, 5, 3000});
          gw::DataParallel dp(world, model.params, gw::parse_codec(spec), gw::AnyOptimizer(gw::AdamW{}),
                              {.clip_norm = 1, .bucket_bytes = 200'000});
          gw::GradientSync sync(world, model.params, gw::parse_codec(spec));
          CHECK(allocations() > at_start);
          for (std::size_t step = 0; step < 4; ++step) {
            // Growing gradients make sparse messages grow.
            model.set_gradient(test::normal(model.g.size(), step, 0.2f * static_cast<float>(step)));
            const std::size_t before = allocations();
            sync.average();
            dp.step({.samples = step + 1});
            const std::size_t made = allocations() - before;
            if (step > 0) CHECK_MESSAGE(made == 0, spec);
          }
        }
      },
      {.sizes = {1, 3}, .built_in_only = true});
}
