#include <map>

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

TEST_CASE("checkpoints that cannot be read are not taken for none") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const Folder folder;
    Job job(world, {});
    fs::create_symlink("loop", folder / "loop");
    fs::create_symlink("unmounted", folder / "link");
    write_text(folder / "file", "");
    for (const auto& [name, cause] : std::map<std::string, std::string>{{"loop", "symbolic links"},
                                                                        {"link", "unmounted"},
                                                                        {"link/run", "unmounted"},
                                                                        {"file", "Not a directory"},
                                                                        {"file/run", "Not a directory"}}) {
      const gw::Checkpoints checkpoints(folder / name);
      const std::string words = cause;
      check_error([&] { checkpoints.resume(job.trainer); }, {words});
      check_error([&] { static_cast<void>(checkpoints.list()); }, {words});
    }
    CHECK(!gw::Checkpoints(folder / "new/run").resume(job.trainer));

    const gw::Checkpoints checkpoints(folder / "run");
    const fs::path newest = folder / "run/step-000000009";
    fs::create_directories(newest);
    CHECK(checkpoints.list() == std::vector{newest});
    check_error<gw::DamagedFile>([&] { checkpoints.resume(job.trainer); }, {"step-000000009"});
    gw::save(folder / "run/step-000000005", job.trainer);
    fs::create_directories(folder / "run/step-000000001/notes");
    CHECK(checkpoints.list().size() == 2);
    CHECK(checkpoints.resume(job.trainer) == folder / "run/step-000000005");
    fs::remove(newest);
    fs::create_symlink("unmounted", newest);
    check_error([&] { checkpoints.resume(job.trainer); }, {"unmounted"});
    fs::remove(newest);
    fs::create_symlink(newest, newest);
    check_error([&] { checkpoints.resume(job.trainer); }, {"symbolic links"});
  });
}

TEST_CASE("a run of which only the best checkpoint is left goes on from that") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const Folder folder;
    const gw::CheckpointOptions options{.keep = 1, .best = gw::Watch{}};
    Saving first(world, folder, options), second(world, folder, options);
    first.fit();
    fs::remove_all(first.checkpoints.list().at(0));
    CHECK(second.checkpoints.resume(second.trainer) == folder / "best");
    CHECK(second.fit().size() == 4);
    CHECK(second.model.w == first.model.w);
  });
}

TEST_CASE("a save that fails prunes nothing and sets nothing aside") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const Folder folder;
    Job job(world, {});
    for (const int step : {1, 2, 9}) gw::Checkpoints(folder.path(), {.keep = 0}).save(job.dp, step);
    fs::create_directories(folder / "step-000000004/notes");
    const Names before = names_in(folder.path());
    int number = 0;
    gw::UserState unstorable;
    unstorable.add("\xff", number);
    for (const int step : {3, 4}) {
      check_error<gw::InvalidArgument>(
          [&] { gw::Checkpoints(folder.path(), {.keep = 1}, unstorable).save(job.dp, step); }, {"UTF-8"});
      CHECK(names_in(folder.path()) == before);
    }
  });
}

namespace {

/// What a run of three steps to an epoch leaves behind, without its times.
struct Remains {
  Names names;
  std::int64_t best_step = 0;
  Floats best_weights;
  std::vector<std::string> rows;

  bool operator==(const Remains&) const = default;
};

/// Resumes the run in `folder`, and goes on to `steps`. The weight passes 1, 1.9, 2.71, 3.44, 4.1, 4.69, 5.22
/// and so on, and the best is the one that lies nearest to `target`.
Remains run_until(gw::AnyBackend& world, const Folder& folder, int steps, float target) {
  Job job(world, {.batch_size = 1, .steps = steps});
  gw::CsvLog csv(folder / "log.csv", 4);
  gw::JsonLinesLog json(folder / "log.jsonl", 0);
  gw::TensorBoardLog board(folder / "board", 0);
  gw::Checkpoints checkpoints(folder.path(), {.keep = 1, .best = gw::Watch{}});
  for (gw::Callback* callback : std::array<gw::Callback*, 4>{&csv, &json, &board, &checkpoints})
    job.trainer.add(*callback);
  checkpoints.resume(job.trainer);
  job.trainer.fit(Floats(6, 10), Floats{target});
  gw::load(folder / "best", job.trainer);
  Remains remains{{}, job.trainer.position().step, job.model.w, {}};
  if (world.rank() != 0) return remains;
  remains.names = names_in(folder.path());
  std::ifstream table(folder / "log.csv"), lines(folder / "log.jsonl");
  for (std::string row; std::getline(table, row);) {
    if (row.find("loss\"") != std::string::npos) remains.rows.push_back(row);
  }
  for (std::string line; std::getline(lines, line);)
    remains.rows.push_back(nlohmann::json::parse(line)["step"].dump());
  for (const std::string& name : names_in(folder / "board")) {
    const std::string events = text_of(folder / "board" / name);
    for (std::size_t at = 0; (at = events.find("validation/loss", at + 1)) != std::string::npos;)
      remains.rows.push_back(events.substr(at, 20));  // The tag and its value.
  }
  return remains;
}

}  // namespace

TEST_CASE("an epoch that was cut short may be the best, and leaves no trace once the run goes on") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const auto& [target, best_step] : {std::pair{1.0f, 1}, {3.5f, 4}, {4.1f, 5}}) {
          const Folder folder(world.rank());
          Remains last;
          for (const int steps : {1, 1, 2, 4, 5, 5, 9}) {
            CAPTURE(steps);
            const Folder unbroken(world.rank());
            last = run_until(world, folder, steps, target);
            CHECK(last == run_until(world, unbroken, steps, target));
            if (steps == best_step) CHECK(last.best_step == steps);
          }
          CHECK(last.best_step == (best_step == 5 ? 6 : 3));
        }
      },
      two_ranks);
}
