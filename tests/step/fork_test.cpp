// A child of fork destroys its copies of objects whose threads it lacks.

#include <gradwire/gradwire.hpp>

#include "support/processes.hpp"
#include "support/strategies.hpp"

namespace {

template <class T>
bool a_child_can_destroy(std::optional<T>& object) {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));  // Its thread goes to sleep.
  return test::succeeds(test::start_process([&] {
    alarm(5);
    object.reset();
  }));
}

}  // namespace

TEST_CASE("a forked child can destroy a sync with threads, a server's worker, an Evaluator and a Prefetch") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    test::Model model({100});
    std::optional<test::AnyStep> dp(std::in_place, world, model.params, gw::Dense{}, gw::Sgd{});
    dp->begin();
    if (world.rank() == 0) CHECK(a_child_can_destroy(dp));
    CHECK(dp->step().applied);
  });
  gw::run_threads(2, [](gw::AnyBackend& world) {
    test::Model model({4}), twin({4});
    std::optional<test::AnyServer> ps(std::in_place, world, model.params, gw::Dense{}, gw::Sgd{});
    if (test::served(*ps)) return;
    std::optional<gw::Evaluator> evaluator(std::in_place, twin.params, [] { return 1.0; });
    CHECK((a_child_can_destroy(ps) && a_child_can_destroy(evaluator)));
    CHECK((ps->step().applied && evaluator->offer(model.params, 1)));
  });
  gw::run_threads(1, [](gw::AnyBackend& world) {
    test::Model model({1 << 17});
    std::optional<test::AnyStep> dp(std::in_place, world, model.params, gw::Dense{}, gw::Sgd{},
                                    gw::SyncOptions{.threads = 2});
    CHECK((dp->step().applied && a_child_can_destroy(dp)));
  });
  std::optional<gw::Prefetch<int>> prefetch(std::in_place, 2, [] { return std::optional(1); });
  CHECK(a_child_can_destroy(prefetch));
  CHECK(prefetch->next() == 1);
}
