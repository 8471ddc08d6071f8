// Checkpoints of ranks that share a folder, have one for each host, or cannot write.

#include "support/files.hpp"
#include "support/hosts.hpp"
#include "support/strategies.hpp"

using namespace test;

namespace {

/// The number of each rank's folder, or -1 for a rank that has none.
using Folders = std::vector<int>;

fs::path path_on(const Folder& root, const Folders& folders, const gw::AnyBackend& world) {
  const int number = folders[rank_of(world)];
  return number < 0 ? "/dev/null/elsewhere" : root / std::to_string(number);
}

/// The first tensor has a residual, and the second has sharded moments.
struct Mixed : Model<> {
  AnyStep dp;

  Mixed(gw::AnyBackend& world, std::size_t steps, const char* codec = "topk:0.1", std::size_t length = 3000)
      : Model({length + 1, length}),
        dp(world, params, gw::parse_codec(codec), gw::Adam{}, {.dense_below = length + 1}) {
    train(steps);
  }

  void train(std::size_t steps) {
    for (; steps > 0; --steps) {
      set_gradient(gradient_of(rank_of(dp.world()), static_cast<std::size_t>(dp.steps()), g.size()));
      dp.step();
    }
  }

  auto all() { return std::pair(w, all_state(dp)); }
};

Names with_common(std::initializer_list<const char*> parts) {
  Names names{"model.safetensors", "state.safetensors"};
  for (const char* part : parts) names.insert(std::string(part) + ".safetensors");
  return names;
}

/// Resumes and trains up to a step. On two ranks an epoch has two steps, and each improves on the last.
void fit_with_best(gw::AnyBackend& world, const fs::path& folder, int last_step) {
  Job job(world, {.batch_size = 1, .steps = last_step});
  gw::Checkpoints checkpoints(folder, {.best = gw::Watch{}});
  job.trainer.add(checkpoints);
  checkpoints.resume(job.trainer);
  job.trainer.fit(Floats(4, 10), Floats{10});
}

/// Loads one of that run's checkpoints.
std::int64_t step_in(gw::AnyBackend& world, const fs::path& checkpoint) {
  Job job(world, {.batch_size = 1});
  gw::Checkpoints checkpoints(checkpoint.parent_path(), {.best = gw::Watch{}});
  job.trainer.add(checkpoints);
  gw::load(checkpoint, job.trainer);
  return job.trainer.position().step;
}

}  // namespace

TEST_CASE("each rank writes where it lives, and a save that is waited for is whole on rank 0") {
  const Names all =
      with_common({"rank-00000", "rank-00001", "rank-00002", "shard-00000", "shard-00001", "shard-00002"});
  const auto save = [](const Folder& root, const Folders& folders, bool copies) {
    gw::run_threads(3, [&](gw::AnyBackend& world) {
      Mixed saved(world, 1), resumed(world, 0);
      gw::Checkpoints checkpoints(path_on(root, folders, world), {.copy_in_memory = copies});
      checkpoints.save(saved.dp, 1);
      saved.train(1);
      const auto before = saved.all();
      checkpoints.start_save(saved.dp, 2);
      saved.train(1);
      CHECK(checkpoints.resume(saved.dp).value_or("").filename() == "step-000000002");
      gw::load(path_on(root, folders, world) / "step-000000002", resumed.dp);
      CHECK((saved.all() == before && resumed.all() == before));
    });
    CHECK(names_in(root / "0") == Names{"step-000000001", "step-000000002"});
  };
  for (const bool copies : {true, false}) {
    const Folder shared, alone, apart;
    save(shared, {0, 0, 0}, copies);
    save(alone, {0, -1, -1}, copies);
    save(apart, {0, 1, 2}, copies);
    CHECK(names_in(shared / "0/step-000000002") == all);
    CHECK(names_in(alone / "0/step-000000002") == all);
    CHECK(names_in(apart / "0/step-000000001") == all);
    CHECK(names_in(apart / "0/step-000000002") == with_common({"rank-00000", "shard-00000", "shard-00002"}));
    CHECK(names_in(apart / "1/step-000000002") == with_common({"rank-00001", "shard-00001", "shard-00000"}));
  }
}

TEST_CASE("a load fetches only what a rank lacks, on any ranks and hosts") {
  const Folder root;
  constexpr std::size_t length = 600'000;  // Its files take several rounds.
  Floats weights, moments, residual;
  WarningLog warnings;
  const auto run = [&](const Folders& folders, bool saves) {
    std::array<std::uint64_t, 1> bytes{};
    gw::run_threads(
        folders.size(),
        [&](gw::AnyBackend& world) {
          Mixed model(world, saves ? 2 : 0, "topk:0.1", length);
          gw::Checkpoints checkpoints(path_on(root, folders, world));
          const std::uint64_t before = world.bytes_sent();
          saves ? checkpoints.start_save(model.dp, 2) : void(checkpoints.resume(model.dp));
          checkpoints.wait();
          std::array sent{world.bytes_sent() - before};
          Floats own = model.state(model.dp, "exp_avg_sq"), mean = model.state(model.dp, "residual");
          world.all_reduce(sent);
          world.all_reduce(own, gw::Op::max);
          world.all_reduce(mean, gw::Op::mean);
          if (world.rank() == 0) bytes = sent;
          if (world.rank() == 0 && saves) std::tie(weights, moments, residual) = std::tie(model.w, own, mean);
          world.barrier();
          CHECK((model.w == weights && own == moments && distance(mean, residual) < 1e-5));
        },
        warnings.options());
    return bytes[0];
  };
  run({0, 1, 2}, true);
  CHECK(run({0, 1, 2}, false) < 50'000);
  // Rank 1 finds its shard in the next host's folder, and both lack their residuals.
  const std::uint64_t swapped = run({0, 2, 1}, false), residuals = 2 * sizeof(float) * length;
  CHECK((swapped > residuals && swapped < residuals + 2 * sizeof(float) * length / 3 + 50'000));
  run({1, -1, 2, 0, 0}, false);
}

TEST_CASE("with the folder of any one host lost, a run goes on without that host's residual") {
  for (const char* codec : {"topk:0.1", "none"}) {
    for (const int lost : {0, 1, 2}) {
      const Folder root;
      WarningLog warnings;
      const auto rank = [&](gw::AnyBackend& world) {
        Mixed saved(world, 2, codec), resumed(world, 1, codec);
        gw::Checkpoints checkpoints(path_on(root, {0, 1, 2}, world));
        checkpoints.start_save(saved.dp, 2);
        checkpoints.wait();
        if (world.rank() == lost) fs::remove_all(root / std::to_string(lost));
        CHECK(checkpoints.resume(resumed.dp).has_value());
        saved.dp.visit_state([&](const gw::State& state) {
          if (state.name == "residual" && world.rank() == lost) gw::Host::zero(state.values.bytes());
        });
        CHECK((resumed.all() == saved.all()));

        gw::AnyBackend rest = world.split(world.rank() == lost);
        Mixed fewer(rest, 0, codec);
        if (world.rank() != lost) CHECK((checkpoints.resume(fewer.dp).has_value() && fewer.w == saved.w));
        world.barrier();
        checkpoints.start_save(resumed.dp, 3);
        checkpoints.wait();
      };
      gw::run_threads(3, rank, warnings.options());
      CHECK(says(warnings.take(), "what rank " + std::to_string(lost) + " had of") ==
            (codec != std::string("none")));
      CHECK(names_in(root / std::to_string(lost)) == Names{"step-000000003"});
    }
  }
}

TEST_CASE("another host's copy stands in for a damaged file, and two lost hosts are an error") {
  const Folder root;
  WarningLog warnings;
  const auto rank = [&](gw::AnyBackend& world) {
    Mixed saved(world, 2), resumed(world, 0);
    const fs::path own = path_on(root, {0, 1, 2}, world), path = own / "step-000000002";
    gw::Checkpoints checkpoints(own);
    checkpoints.start_save(saved.dp, 2);
    checkpoints.wait();
    const fs::path file = path / (world.rank() == 2 ? "shard-00002.safetensors" : "model.safetensors");
    if (world.rank() != 1) write_text(file, text_of(file).replace(fs::file_size(file) - 1, 1, "x"));
    gw::load(path, resumed.dp);
    CHECK((resumed.all() == saved.all()));
    if (world.rank() != 1) fs::remove_all(own);
    check_error<gw::DamagedFile>([&] { gw::load(path, resumed.dp); },
                                 {"no host of this job has its shard-00002"});
  };
  gw::run_threads(3, rank, warnings.options());
  CHECK(says(warnings.take(), "Another host's copy takes its place"));
}

TEST_CASE("the folder of an earlier job does not count, and a draft that was not committed in time does") {
  const Folder root;
  const auto rank = [&](gw::AnyBackend& world) {
    const fs::path own = path_on(root, {0, 1, 2}, world);
    Mixed earlier(world, 5), saved(world, 2), resumed(world, 0);
    gw::Checkpoints(root / "earlier").save(earlier.dp, 9);
    sleep_ms(2);
    gw::Checkpoints checkpoints(own);
    checkpoints.start_save(saved.dp, 2);
    checkpoints.wait();
    if (world.rank() == 0) fs::rename(own / "step-000000002", own / "step-000000002.gradwire-new");
    if (world.rank() == 0) fs::rename(root / "earlier/step-000000009", own / "step-000000009");
    CHECK(checkpoints.resume(resumed.dp) == own / "step-000000002");
    CHECK((resumed.all() == saved.all()));
  };
  WarningLog warnings;
  gw::run_threads(3, rank, warnings.options());
  CHECK(says(warnings.take(), "from the host of rank 1"));
}

TEST_CASE("a checkpoint that only some hosts have committed outlives a failed save of the same step") {
  for (const bool in_background : {true, false}) {
    const Folder root;
    const auto rank = [&](gw::AnyBackend& world) {
      const fs::path own = path_on(root, {0, 1, 2}, world);
      Mixed saved(world, 2), resumed(world, 0);
      gw::Checkpoints checkpoints(own);
      checkpoints.start_save(saved.dp, 2);
      checkpoints.wait();
      if (world.rank() > 0) fs::rename(own / "step-000000002", own / "step-000000002.gradwire-new");

      checkpoints.resume(resumed.dp);
      resumed.w[0] = nan();
      const auto save_again = [&] {
        in_background ? checkpoints.start_save(resumed.dp, 2) : checkpoints.save(resumed.dp, 2);
        checkpoints.wait();
      };
      check_error(save_again, {"is not finite"});
      checkpoints.resume(resumed.dp);
      CHECK((resumed.all() == saved.all()));
    };
    WarningLog warnings;
    gw::run_threads(3, rank, warnings.options());
    CHECK(warnings.take() == "");
  }
}

TEST_CASE("so it does when a save has a path of its own, whichever host is rank 0 afterwards") {
  const Folder root;
  WarningLog warnings;
  const auto killed_and_failed = [&](gw::AnyBackend& world) {
    const fs::path own = path_on(root, {0, 1, 2}, world);
    Mixed model(world, 1);
    gw::save(own / "earlier", model.dp);
    model.train(1);
    gw::save(own / "latest", model.dp);
    if (world.rank() != 1) {
      fs::rename(own / "latest", own / "latest.gradwire-new");
      fs::rename(own / "earlier", own / "latest");
    }
    model.w[0] = nan();
    check_error([&] { gw::save(own / "latest", model.dp); }, {"is not finite"});
  };
  gw::run_threads(3, killed_and_failed);
  for (const Folders& folders : {Folders{0, 1, 2}, Folders{1, 2, 0}, Folders{2, 0, 1}}) {
    const auto rank = [&](gw::AnyBackend& world) {
      Mixed saved(world, 2), resumed(world, 0);
      gw::load(path_on(root, folders, world) / "latest", resumed.dp);
      CHECK((resumed.all() == saved.all()));
    };
    CHECK_NOTHROW(gw::run_threads(3, rank, warnings.options()));
    CHECK(warnings.take() == "");
  }
}

TEST_CASE("a best checkpoint that only some hosts have committed is loaded, and the next fit commits it") {
  for (const int steps : {3, 4}) {
    const Folder root;
    const auto rank = [&](gw::AnyBackend& world) {
      const fs::path own = path_on(root, {0, 1}, world);
      fit_with_best(world, own, 2);
      if (world.rank() == 0) fs::copy(own / "best", root / "first");
      fit_with_best(world, own, steps);
      const Names committed = names_in(own);
      if (world.rank() == 0) {
        fs::remove_all(own / "best-whole-epoch");
        fs::rename(own / "best", own / "best.gradwire-new");
        fs::rename(root / "first", own / "best");
      }
      CHECK(step_in(world, own / "best") == steps);
      fit_with_best(world, own, steps);
      CHECK((step_in(world, own / "best") == steps && names_in(own) == committed));
      if (steps == 3) CHECK(step_in(world, own / "best-whole-epoch") == 2);
    };
    WarningLog warnings;
    gw::run_threads(2, rank, warnings.options());
    CHECK_FALSE(says(warnings.take(), "no host"));
  }
}

TEST_CASE("the best whole epoch is loaded as the best as soon as rank 0's host has put it back") {
  const Folder root;
  const auto rank = [&](gw::AnyBackend& world) {
    const fs::path own = path_on(root, {0, 1}, world);
    fit_with_best(world, own, 3);
    if (world.rank() == 0) {
      fs::remove_all(own / "best");
      fs::rename(own / "best-whole-epoch", own / "best");
    }
    CHECK(step_in(world, own / "best") == 2);
  };
  WarningLog warnings;
  gw::run_threads(2, rank, warnings.options());
  CHECK(warnings.take() == "");
}

TEST_CASE("no other host withdraws a partial best before rank 0's has") {
  const Folder root;
  gw::run_threads(2, [&](gw::AnyBackend& world) {
    const fs::path own = path_on(root, {0, 1}, world);
    fit_with_best(world, own, 3);
    for (const char* name : {"best", "best-whole-epoch"}) {  // The user's folders of one name cannot merge.
      if (world.rank() == 0) fs::create_directories(own / name / "notes/a");
    }
    check_error([&] { fit_with_best(world, own, 4); }, {"notes"});
    CHECK(fs::exists(own / "best-whole-epoch/state.safetensors"));
  });
}

TEST_CASE("what ranks are meant to hold alike comes from rank 0, whoever has written a copy") {
  const Folder root;
  gw::run_threads(2, [&](gw::AnyBackend& world) {
    Mixed model(world, 1);
    double score = world.rank() == 0 ? 7 : 0;
    const fs::path path = path_on(root, {0, 1}, world) / "run";
    gw::save(path, model.dp, gw::UserState().add("score", score, gw::Spread::same));
    gw::load(path, model.dp, gw::UserState().add("score", score, gw::Spread::same));
    CHECK(score == 7);
  });
}

TEST_CASE("hosts that compress once have all of the optimizer's state, and send none of it") {
  const Folder root;
  on_machines({0, 0, 1, 1}, [&](gw::AnyBackend& world) {
    Mixed saved(world, 2), resumed(world, 0);
    gw::Checkpoints checkpoints(path_on(root, {0, 0, 1, 1}, world));
    checkpoints.start_save(saved.dp, 2);
    checkpoints.wait();
    checkpoints.resume(resumed.dp);
    CHECK((resumed.all() == saved.all()));
    if (world.rank() == 0) fs::remove_all(root / "0");
    checkpoints.resume(resumed.dp);
    CHECK(resumed.state(resumed.dp, "exp_avg") == saved.state(saved.dp, "exp_avg"));
  });
  CHECK(names_in(root / "1/step-000000002") == with_common({"rank-00002", "rank-00003"}));
}

TEST_CASE("a Trainer's best checkpoint and its record outlive rank 0's folder") {
  const Folder root;
  const auto rank = [&](gw::AnyBackend& world) {
    const fs::path own = path_on(root, {0, 1}, world);
    for (const int epochs : {3, 5}) {
      Job job(world, {.epochs = epochs, .batch_size = 1});
      gw::Checkpoints checkpoints(own, {.best = gw::Watch{}});
      job.trainer.add(checkpoints);
      CHECK(checkpoints.resume(job.trainer).has_value() == (epochs == 5));
      job.trainer.fit(Floats(4, 10), Floats{3.4f});
      if (epochs == 3 && world.rank() == 0) fs::remove_all(own);
      gw::load(own / "best", job.trainer);
      CHECK(job.trainer.position().epoch == 2);
    }
  };
  WarningLog warnings;
  gw::run_threads(2, rank, warnings.options());
}

TEST_CASE("a save that fails in the background is an error at the next step, the next save and the end") {
  const Folder root;
  WarningLog warnings;
  const auto rank = [&](gw::AnyBackend& world) {
    const fs::path own = path_on(root, {0, 1}, world);
    const auto block = [&](const char* name) {
      if (world.rank() == 1)
        fs::create_directories(own / (std::string(name) + ".gradwire-new/model.safetensors/x"));
    };
    Mixed model(world, 1);
    {
      gw::Checkpoints checkpoints(own);
      checkpoints.start_save(model.dp, 1);
      CHECK(checkpoints.list().size() == 1);
      block("step-000000002");
      checkpoints.start_save(model.dp, 2);
      CHECK(checkpoints.list().size() == 1);
      check_error([&] { model.train(1); }, {"on rank 1, cannot write", "model.safetensors"});
      model.train(1);
      check_error([&] { checkpoints.start_save(model.dp, 3); }, {"on rank 1, cannot write"});
      checkpoints.start_save(model.dp, 3);
      checkpoints.wait();
      CHECK(checkpoints.list().size() == 2);

      const float weight = std::exchange(model.w[5], static_cast<float>(world.rank()));
      checkpoints.start_save(model.dp, 4);
      check_error<gw::Mismatch>([&] { checkpoints.wait(); }, {R"(the weights of "t0")"});
      model.w[5] = weight;
      model.w[0] = nan();
      checkpoints.start_save(model.dp, 4);
      check_error([&] { checkpoints.wait(); }, {R"(tensor "t0" is not finite)"});
      checkpoints.start_save(model.dp, 4);
    }
    world.barrier();
    if (world.rank() == 0) CHECK(says(warnings.take(), "a save has failed in the background"));
  };
  gw::run_threads(2, rank, warnings.options());
}

TEST_CASE("under a Trainer, such a save ends the fit on all ranks at one step") {
  for (const int steps : {100, 1000}) {
    const Folder root;
    fs::create_directories(root / "1/step-000000100.gradwire-new/model.safetensors/x");
    gw::run_threads(2, [&](gw::AnyBackend& world) {
      gw::Checkpoints checkpoints(path_on(root, {0, 1}, world), {.every_steps = 100, .every_epochs = 0});
      const auto let_it_end = [&](const gw::StepReport& /*report*/) { CHECK(checkpoints.list().empty()); };
      Job job(world, {.batch_size = 1, .steps = steps, .on_step = let_it_end});
      job.trainer.add(checkpoints);
      check_error([&] { job.trainer.fit(counting(1000)); }, {"on rank 1, cannot write"});
      CHECK(job.trainer.position().step == std::min(steps, 102));
      world.barrier();
    });
  }
}

TEST_CASE("a save or a load that makes progress outlasts the timeout") {
  struct Slow {
    int rank;
    std::array<float, 1> value{};
    bool is_listing = false;

    void visit_state(gw::StateVisitor visit) {
      is_listing = !is_listing;
      for (int piece = 0; piece < 30; ++piece) {
        if (rank == 1 && !is_listing) sleep_ms(40);
        visit({"", std::to_string(piece), 0, value, false, gw::Spread::own});
      }
    }
  };
  const Folder root;
  const auto rank = [&](gw::AnyBackend& world) {
    Mixed model(world, 1);
    Slow slow{world.rank()};
    CHECK_NOTHROW(gw::save(root / "run", model.dp, slow));
    CHECK_NOTHROW(gw::load(root / "run", model.dp, slow));
  };
  WarningLog warnings;
  gw::run_threads(2, rank, warnings.options(1));
}
