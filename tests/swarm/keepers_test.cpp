// Members that share a folder, of which the one that writes there stalls and later goes on.

#include "support/files.hpp"
#include "swarm/courses.hpp"

namespace {

using test::Member;
using test::Members;
namespace fs = std::filesystem;

/// State that calls a function whenever a save lists or reads it.
struct Hook {
  std::function<void()> call;
  void visit_state(gw::StateVisitor /*visit*/) const { call(); }
};

std::int64_t steps_in(const fs::path& checkpoint) {
  std::int64_t steps = 0;
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::Dense{}, gw::AdamW{});
    gw::load(checkpoint, dp);
    steps = dp.steps();
  });
  return steps;
}

enum class Saver : std::uint8_t { save, checkpoints, background };

void stall_a_keeper(Saver saver) {
  INFO("saver ", static_cast<int>(saver));
  constexpr std::int64_t stalls_at = 2, last_saved = 6;
  const test::Folder root;
  Members members;
  std::atomic<int> done = 0;
  std::atomic<bool> has_woken = false;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::Dense{}, gw::AdamW{});
    Hook hook{[&] {
      if (member.number != 0 || dp.steps() != stalls_at || member.fate.is_silent.exchange(true)) return;
      test::wait_until([&] { return done == 2; });
    }};
    gw::Checkpoints checkpoints(root / "all", {.keep = 0}, hook);
    while (dp.steps() < last_saved && !member.fate.is_silent) {
      model.backward(0, 0);
      dp.step();
      if (saver == Saver::checkpoints) checkpoints.save(dp, dp.steps());
      if (saver == Saver::background) checkpoints.start_save(dp, dp.steps());
      try {
        if (saver == Saver::save) gw::save(root / "one", dp, hook);
      } catch (const gw::Timeout&) {  // Its barrier finds nobody.
        CHECK(member.fate.is_silent);
      }
    }
    checkpoints.wait();
    if (member.fate.is_silent) has_woken = true;
    ++done;
  };
  members.found(3, work, {.timeout = 3, .silence = 1});
  members.finish();
  REQUIRE(has_woken);
  CHECK(members.have_said("another member has taken over"));
  CHECK_FALSE(fs::exists(root / "all/set-aside-1"));
  CHECK(steps_in(saver == Saver::save ? root / "one" : gw::Checkpoints(root / "all").list().at(0)) ==
        last_saved);
}

}  // namespace

TEST_CASE("a keeper that wakes in the middle of a save leaves the next one's checkpoints alone") {
  const auto start = [](Saver saver) { return std::async(std::launch::async, stall_a_keeper, saver); };
  for (auto& end : std::array{start(Saver::save), start(Saver::checkpoints), start(Saver::background)})
    end.get();
}

TEST_CASE("a log's writer that wakes after the next has begun overwrites nothing") {
  const test::Folder root;
  gw::CsvLog stalled(root / "log.csv"), next(root / "log.csv");
  stalled.write({1, 1, {{"first", 1}}});
  // A member that takes over has followed the run, and keeps all lines.
  next.visit_state([](const gw::State& state) {
    if (!state.optional)
      gw::detail::copy_into(
          std::as_bytes(std::span<const std::int64_t>(std::array<std::int64_t, 2>{1, INT64_MAX})),
          state.values.bytes());
  });
  next.write({1, 2, {{"a long name", 2}}});
  stalled.write({1, 2, {{"late", 2}}});
  next.write({1, 3, {{"last", 3}}});
  CHECK(test::text_of(root / "log.csv") ==
        "epoch,step,name,value\n1,1,\"first\",1\n1,2,\"a long name\",2\n1,2,\"late\",2\n1,3,\"last\",3\n");
}
