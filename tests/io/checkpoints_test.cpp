#include "support/files.hpp"

using namespace test;

namespace {

/// Its validation loss is lowest after the second epoch, of two steps each.
struct Saving : Job<> {
  gw::Checkpoints checkpoints;

  Saving(gw::AnyBackend& world, const Folder& folder, const gw::CheckpointOptions& options, int epochs = 5)
      : Job(world, {.epochs = epochs, .batch_size = 1}), checkpoints(folder.path(), options) {
    trainer.add(checkpoints);
  }

  auto fit() { return trainer.fit(Floats(4, 10), Floats{3.4f}); }
};

}  // namespace

TEST_CASE("Checkpoints keeps the newest and the best, and a resumed run remembers what was best") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        const gw::CheckpointOptions options{
            .every_steps = 3, .every_epochs = 0, .keep = 3, .best = gw::Watch{}};
        Saving(world, folder, options, 3).fit();
        Saving resumed(world, folder, options);
        CHECK(resumed.checkpoints.resume(resumed.trainer).value_or("").filename() == "step-000000006");
        CHECK(resumed.fit().size() == 2);
        if (world.rank() == 0)
          CHECK(names_in(folder.path()) ==
                Names{"best", "step-000000006", "step-000000009", "step-000000010"});
        gw::load(folder / "best", resumed.trainer);
        CHECK(resumed.trainer.position().epoch == 2);
      },
      two_ranks);
}

TEST_CASE("resume passes over damaged checkpoints with a warning, and a new run sets old ones aside") {
  const Folder folder;
  std::string warnings;
  const auto rank = [&](gw::AnyBackend& world) {
    const auto damage = [&](const char* name) {
      world.rank() == 0 ? fs::resize_file(folder / name / "model.safetensors", 20) : void();
    };
    Saving first(world, folder, {.keep = 3}), second(world, folder, {}), fresh(world, folder, {}, 1);
    CHECK(!first.checkpoints.resume(first.trainer));
    first.fit();
    damage("step-000000010");
    CHECK(second.checkpoints.resume(second.trainer) == folder / "step-000000008");
    second.fit();
    CHECK(second.model.w == first.model.w);
    fresh.fit();
    damage("step-000000002");
    check_error<gw::DamagedFile>([&] { fresh.checkpoints.resume(fresh.trainer); }, {"step-000000002"});
  };
  gw::run_threads(2, rank, {.log = [&](std::string_view warning) { warnings += warning; }});
  CHECK(names_in(folder.path()) == Names{"set-aside-1", "set-aside-2", "step-000000002"});
  CHECK(names_in(folder / "set-aside-2") == Names{"step-000000008", "step-000000010"});
  CHECK((warnings.find("Trying the checkpoint before it") != std::string::npos &&
         warnings.find("set-aside-2") != std::string::npos));
}

TEST_CASE("a run that stopped early stays stopped when it is resumed") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        for (const std::size_t epochs : {4U, 0U}) {
          Saving run(world, folder, {});
          gw::EarlyStopping stopping({}, 2);
          run.trainer.add(stopping);
          run.checkpoints.resume(run.trainer);
          CHECK((run.fit().size() == epochs && stopping.out_of_patience()));
        }
      },
      two_ranks);
}

TEST_CASE("the best survives a resume from before it, and a wrong metric costs no epoch") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        Saving(world, folder, {.keep = 0, .best = gw::Watch{}}, 2).fit();
        Saving slower(world, folder, {.best = gw::Watch{}}, 2),
            mistaken(world, folder, {.best = gw::Watch{"los"}});
        gw::load(folder / "step-000000002", slower.trainer);
        slower.dp.optimizer().lr /= 2;
        slower.fit();
        gw::load(folder / "best", slower.trainer);
        CHECK(slower.model.w[0] == doctest::Approx(3.439));
        check_error<gw::InvalidArgument>([&] { mistaken.fit(); }, {"no metric"});
        CHECK(mistaken.checkpoints.resume(mistaken.trainer).value_or("").filename() == "step-000000002");
      },
      two_ranks);
}

TEST_CASE("pruning spares what a link leads to, and a folder of other things is no obstacle") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const Folder first, fork;
    Saving(world, first, {}, 1).fit();
    fs::create_directory_symlink(first / "step-000000004", fork / "step-000000004");
    fs::create_directories(fork / "step-000000008/notes");
    Saving forked(world, fork, {}, 3);
    forked.checkpoints.resume(forked.trainer);
    CHECK(forked.fit().size() == 2);
    CHECK(names_in(fork.path()) == Names{"set-aside-1", "step-000000008", "step-000000012"});
    CHECK(names_in(first / "step-000000004").size() == 2);
  });
}
