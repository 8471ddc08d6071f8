#include <numeric>

#include "swarm/expedition.hpp"

using test::Expedition;
using test::Floats;
using test::for_all_strategies;
using test::Member;
using test::Members;
namespace fs = std::filesystem;

TEST_CASE("a Trainer deals each sample once while members join and leave") {
  for_all_strategies([](Expedition& run) {
    run.samples = 20'001;
    run.members.found(2, run.work());
    run.await_size(2);
    run.members.start(run.work());
    run.await_size(3);
    run.to_leave = 0;
    run.await_size(2);
    run.hurries = true;
    run.members.finish();
    CHECK(run.counts_without(-1) == std::vector<int>(run.samples, 1));
    CHECK(run.seen[2].size() > 100);
    CHECK(run.lr < 0.01);  // The cosine has come to its end.
  });
}

TEST_CASE("a dead member's undone batches go to the others, and no others do") {
  for_all_strategies([](Expedition& run) {
    run.samples = 20'001;
    run.members.found(3, run.work(), {.timeout = 4});
    run.await_size(3);
    run.members[0].fate.writes_left = 11;
    run.await_size(2);
    run.hurries = true;
    run.members.finish();
    const std::vector<int> counts = run.counts_without(0);
    CHECK(std::ranges::max(counts) == 1);
    // The others lack just the first of what the dead one has trained on.
    const Floats& dead = run.seen[0];
    const auto shared = static_cast<std::size_t>(std::ranges::count(counts, 0));
    REQUIRE(shared > 20);
    REQUIRE(shared <= dead.size());
    CHECK(std::ranges::none_of(std::span(dead).first(shared),
                               [&](float value) { return counts[static_cast<std::size_t>(value)] > 0; }));
    if (!run.local) CHECK(dead.size() - shared <= 2);
  });
}

TEST_CASE("a Trainer that was left behind joins again") {
  for_all_strategies([](Expedition& run) {
    run.samples = 30'000;
    run.members.found(3, run.work(), {.silence = 1});
    run.await_size(3);
    run.members[0].fate.is_silent = true;
    run.await_size(2);
    run.members[0].fate.is_silent = false;
    run.await_size(3);
    run.hurries = true;
    run.members.finish();
    CHECK(std::ranges::min(run.counts_without(-1)) == 1);
  });
}

TEST_CASE(
    "evaluations, logs and checkpoints go on among the rest, and any member's checkpoint resumes the run") {
  for (const bool shares_folder : {false, true}) {
    for_all_strategies([&](Expedition& run) {
      const test::Folder root;
      run.root = &root;
      run.shares_folder = shares_folder;
      run.samples = 300;
      run.epochs = 3;
      run.to_die_scoring = 0;
      run.members.found(3, run.work(), {.timeout = 4});
      run.members.finish();
      std::string logs;
      for (const int number : {1, 2}) logs += test::text_of(run.folder_of(number) / "log.csv");
      CHECK(logs.find("\n3,") != std::string::npos);
      CHECK(logs.find("\"step/members\",2") != std::string::npos);
      CHECK((logs.find("\"step/members\",3") != std::string::npos) == shares_folder);

      if (!shares_folder) {
        for (const int number : {0, 1}) fs::remove_all(run.folder_of(number));
        fs::rename(run.folder_of(2), run.folder_of(1));
      }
      Expedition next{run.local, run.samples, 4, true, shares_folder, &root};
      next.members.found(2, next.work());
      next.members.finish();
      // What was not shared by the time of the checkpoint is dealt again.
      const auto [least, most] = std::ranges::minmax(next.counts_without(-1));
      CHECK(least == 1);
      CHECK(most <= (run.local ? 2 : 1));
    });
  }
}

TEST_CASE("a member can leave although every average is under way at an epoch's end") {
  Expedition run{gw::LocalOptions{.period = 6, .delay = 2}};
  run.epochs = 300;
  run.steps_per_epoch = 3;
  run.members.found(2, run.work());
  run.await_size(2);
  run.to_leave = 0;
  run.await_size(1);
  run.hurries = true;
  run.members.finish();
  CHECK(run.seen[0].size() < run.seen[1].size() / 2);
}

TEST_CASE("a member without a majority saves what it has, when it is told to leave or at the deadline") {
  for (const bool is_told : {true, false}) {
    for_all_strategies([&](Expedition& run) {
      const test::Folder root;
      run.root = &root;
      run.samples = 20'000;
      run.members.found(2, run.work(), {.timeout = 4});
      run.await_size(2);
      run.members[0].fate.is_cut = true;
      test::wait_until(
          [&] { return run.members.warnings().find("waits for a majority") != std::string::npos; });
      const std::int64_t reached = run.step_of_second;
      run.to_leave = is_told ? 1 : -1;
      is_told ? run.members[1].end.get()
              : test::check_error<gw::Timeout>([&] { run.members[1].end.get(); }, {"majority"});
      run.hurries = true;
      run.members.finish();
      const std::string newest = gw::Checkpoints(run.folder_of(1)).list().at(0).filename();
      CHECK(newest >= gw::detail::CheckpointStore::name_of(reached));

      const std::vector<int> counts = run.counts_when_resumed_by(1);
      CHECK(std::reduce(counts.begin(), counts.end()) < std::ssize(counts));
    });
  }
}

TEST_CASE("a newcomer sets aside the checkpoints of another run, but not those of its own") {
  const test::Folder root;
  Expedition earlier{std::nullopt, 50, 1, false, false, &root};
  earlier.members.found(2, earlier.work());
  earlier.members.finish();

  Expedition run{std::nullopt, 20'000, 1, false, false, &root};
  run.members.found(1, run.work());
  for (const int number : {1, 2}) {
    run.await_size(1);
    if (number == 2) fs::rename(run.folder_of(1), run.folder_of(2));
    Member& newcomer = run.members.start(run.work());
    run.await_size(2);
    run.to_leave = number;
    newcomer.end.get();
  }
  run.to_leave = 0;
  run.members.finish();
  CHECK(fs::exists(run.folder_of(2) / "set-aside-1/step-000000013"));
  CHECK(fs::exists(run.folder_of(2) / "set-aside-1/best"));
  CHECK_FALSE(fs::exists(run.folder_of(2) / "set-aside-2"));
}

TEST_CASE("a member that takes over the log sets aside that of another run") {
  const test::Folder root;
  Expedition run{std::nullopt, 20'000, 1, false, false, &root};
  const std::string other = "epoch,step,name,value\n7,7,\"other\",7\n";
  for (const int number : {1, 2}) {
    fs::create_directories(run.folder_of(number));
    test::write_text(run.folder_of(number) / "log.csv", other);
  }
  run.members.found(2, run.work());
  run.await_size(2);
  run.members.start(run.work());
  for (const int number : {0, 1, 2}) {
    run.await_size(3 - number);
    run.to_leave = number;
    run.members[number].end.get();
  }
  run.members.finish();
  for (const int number : {1, 2}) {
    CHECK(test::text_of(run.folder_of(number) / "log.csv.before-1") == other);
    const std::string log = test::text_of(run.folder_of(number) / "log.csv");
    CHECK(log.starts_with("epoch,step,name,value\n1,"));
    CHECK(log.find("other") == std::string::npos);
  }
}

TEST_CASE("no step's record is lost with the oldest member, though the next average is far off") {
  const test::Folder root;
  Members members;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::MeanModel model;
    gw::AnyStrategy strategy(test::AnyLocal(world, model.params, gw::Dense{}, gw::Sgd{}, {.period = 100}));
    const auto on_step = [&](const gw::StepReport& report) {
      if (member.number != 0 || report.step != 5) return;
      member.fate.is_cut = true;
      throw gw::Error("it has died");
    };
    gw::Trainer trainer(model, strategy, {.batch_size = 1, .steps = 20, .on_step = on_step});
    gw::CsvLog log(root / "log.csv", 2);
    trainer.add(log);
    trainer.fit(test::counting(100));
  };
  members.found(3, work, {.timeout = 4, .silence = 1});
  members.finish();
  const std::string log = test::text_of(root / "log.csv");
  for (int step = 2; step <= 20; step += 2) {
    const std::string row = gw::detail::text("\n1,", step, ",\"step/members\",", step < 5 ? 3 : 2);
    CHECK_MESSAGE((log.find(row) != std::string::npos && log.find(row) == log.rfind(row)), row);
  }
}

TEST_CASE("a dead member's batch is dealt again unless every fragment has shared it") {
  const gw::detail::Dealer::Deck deck{100, 1, false};
  for (const int averages : {1, 2}) {
    gw::detail::Dealer dealer;
    gw::Position at;
    const std::array both{1, 2};
    dealer.start({}, both);
    dealer.book([](int /*member*/) { return 1; }, deck, at);
    for (int average = 0; average < averages; ++average)
      dealer.settle({1, {{1, 0, 0, 1}, {2, 0, 0, 1}}}, both, 2);
    dealer.settle({2, {{1, 0, 0, 1}}}, std::array{1}, 2);
    CHECK(dealer.lot_of(1, 0, deck, at).samples.begin == (averages == 1 ? 1 : 2));
  }
}

TEST_CASE("a member that leaves stays until every fragment has shared its batches") {
  /// All three weights get the same gradients.
  struct Triplets : test::MeanModel {
    std::array<MeanModel, 2> others;
    double train_batch(const Floats& data, gw::Batch batch) {
      for (MeanModel& other : others) other.train_batch(data, batch);
      return MeanModel::train_batch(data, batch);
    }
  };
  Members members;
  members.found(2, [](gw::AnyBackend& world, Member& /*member*/) {
    Triplets model;
    model.params.add("second", model.others[0].w, model.others[0].g);
    model.params.add("third", model.others[1].w, model.others[1].g);
    gw::AnyStrategy strategy(
        test::AnyLocal(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0.1f}, {.period = 9, .fragments = 3}));
    gw::Trainer(model, strategy, {.batch_size = 1, .leave_when = [] { return true; }})
        .fit(test::counting(100));
    CHECK(model.seen.size() == 3);
    // The tensors now hold what the members have in common.
    CHECK(model.w[0] > 0);
    for (const test::MeanModel& other : model.others) CHECK(other.w[0] == doctest::Approx(model.w[0]));
  });
  members.finish();
}

TEST_CASE("a step's record has the mean of all members, and costs them no transaction") {
  const test::Folder root;
  Members members;
  std::array<std::uint64_t, 2> messages{};
  std::atomic<int> every = 0;
  const auto work = [&](gw::AnyBackend& world, Member& /*member*/) {
    test::MeanModel model;
    gw::AnyStrategy strategy(
        test::AnyLocal(world, model.params, gw::Dense{}, gw::Sgd{.lr = 0}, {.period = 2, .delay = 2}));
    gw::Trainer trainer(model, strategy, {.batch_size = 1, .shuffle = false});
    gw::CsvLog log(root / "log.csv", every.load());
    trainer.add(log);
    std::ranges::fill(model.w, 0.0f);
    const std::uint64_t before = world.messages_sent();
    trainer.fit(test::counting(12));
    if (world.rank() == 0) messages.at(static_cast<std::size_t>(every)) = world.messages_sent() - before;
  };
  members.found(3, work);
  members.finish();
  Members logging;
  every = 1;
  logging.found(3, work);
  logging.finish();
  CHECK(messages[1] == messages[0]);
  // The samples of step 4 are 9, 10 and 11, and the loss is half their square.
  CHECK(test::text_of(root / "log.csv").find("1,4,\"step/loss\",50.33333") != std::string::npos);
}

TEST_CASE("a member that leaves trains on nothing that a checkpoint would lack") {
  const test::Folder root;
  Expedition run{gw::LocalOptions{.period = 40, .delay = 10}, 3000, 1, false, false, &root};
  run.members.found(2, run.work());
  run.await_size(2);
  run.to_leave = 0;
  run.members[0].end.get();
  run.to_leave = 1;
  run.members.finish();
  // The last average of each is that of a whole period, and the steps that it was under way for are empty.
  for (const int number : {0, 1}) CHECK(run.seen[number].size() % 80 == 0);

  std::vector<int> counts = run.counts_without(-1);
  std::ranges::transform(counts, run.counts_when_resumed_by(1), counts.begin(), std::plus());
  CHECK(std::ranges::count(counts, 1) == run.samples);
}

TEST_CASE("where periods end by the clock, a step of the warm-up counts as one") {
  gw::Swarm swarm({.listen = "127.0.0.1:0"});
  test::MeanModel model;
  gw::AnyStrategy strategy(
      test::AnyLocal(swarm, model.params, gw::Dense{}, gw::Sgd{.lr = 0.1f},
                     {.period = 30, .warm_up_steps = 20, .period_time = gw::Seconds(1)}));
  gw::Trainer(model, strategy, {.batch_size = 1, .steps = 10}).fit(test::counting(100));
  CHECK(model.seen.size() == 10);
}

TEST_CASE("a save goes on through a death, and a newcomer loads nothing") {
  const test::Folder root;
  Members members;
  std::atomic<bool> saved = false;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::TopK{.ratio = 0.1}, gw::AdamW{});
    if (member.number == 3) {
      gw::load(root / "saved", dp);
      CHECK(dp.steps() > 1);
    }
    while (!dp.stopping()) {
      model.backward(0, 0);
      dp.step({.stop = members.stops(member.number == 3)});
      if (dp.steps() == 2) saved = true;
      if (dp.steps() != 1) continue;
      if (member.number == 0) member.fate.writes_left = 9;
      gw::save(root / "saved", dp);
    }
  };
  members.found(3, work, {.timeout = 2});
  test::wait_until([&] { return saved.load(); });
  members.start(work);
  members.finish();
  gw::run_threads(2, [&](gw::AnyBackend& world) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::TopK{.ratio = 0.1}, gw::AdamW{});
    gw::load(root / "saved", dp);
    CHECK(dp.steps() == 1);
  });
}

TEST_CASE("a Trainer in a swarm refuses what it cannot deal") {
  gw::Swarm swarm({.listen = "127.0.0.1:0"});
  const auto refuses = [&](const gw::TrainerOptions& options, auto data, const char* words) {
    test::Job job(swarm, options);
    test::check_error<gw::InvalidArgument>([&] { job.trainer.fit(data); }, {words});
  };
  refuses({.prefetch = 1}, test::counting(4), "cannot take prefetch");
  refuses({.replicas = 1}, test::counting(4), "cannot take replicas");
  refuses({}, test::Trickle{test::counting(4)}, "cannot take a stream");
}
