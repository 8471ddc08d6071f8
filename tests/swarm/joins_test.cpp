// What a swarm gives to newcomers, and takes from members that leave or lag.

#include "swarm/courses.hpp"

using test::Floats;
using test::Member;
using test::Members;
using test::Voyage;

TEST_CASE(
    "a newcomer replays the steps since its snapshot, and needs no patch unless the program writes weights") {
  for (const std::string_view codec : {"none", "topk:0.01", "two-bit", "writes"}) {
    CAPTURE(codec);
    const bool writes = codec == "writes";
    test::Ledger ledger;
    Members members;
    const auto work = [&](gw::AnyBackend& world, Member& member) {
      test::Model model({7, 300'000, 100});
      Floats apart(7);  // A tile may have tensors that do not lie together.
      model.params.rebind({0}, model.weights(0), apart);
      test::AnyStep dp(world, model.params, gw::parse_codec(writes ? "topk:0.01" : codec), gw::Lamb{});
      if (member.number == 2) ledger.note(dp.steps(), test::hash_of(model.w));
      for (const Floats noise = test::normal(model.g.size(), 1); !dp.stopping();) {
        for (std::size_t i = 0; i < noise.size(); ++i) model.g[i] = model.w[i] + noise[i];
        std::ranges::copy(model.gradient(0), apart.begin());
        dp.step({.stop = members.stops(member.number == 2)});
        if (writes) model.w[50] += 1;
        ledger.note(dp.steps(), test::hash_of(model.w));
      }
    };
    members.found(2, work);
    ledger.await(3);
    members.start(work);
    members.finish();
    CHECK_MESSAGE(members.have_said("that it cannot replay") == writes, members.warnings());
  }
}

TEST_CASE("one with another model or other settings is turned away, and the run goes on") {
  Voyage voyage{{"dp"}};
  voyage.members.found(2, voyage.work());
  voyage.await_size(2);
  const auto refused = [&](std::size_t length, const char* codec, const gw::AnyOptimizer& optimizer,
                           const char* cause) {
    Member& misfit = voyage.members.start([&](gw::AnyBackend& world, Member& /*member*/) {
      test::Model model({length, 3, 0, 397});
      const test::AnyStep dp(world, model.params, gw::parse_codec(codec), optimizer);
    });
    test::check_error<gw::Mismatch>([&] { misfit.end.get(); }, {"was turned away", cause});
  };
  refused(620, "none", voyage.course.optimizer, "parameter 0");
  refused(600, "fp16", voyage.course.optimizer, "the codec");
  refused(600, "none", gw::Sgd{.lr = 0.01f}, "the optimizer");
  refused(600, "none", gw::AdamW{.lr = 0.01f, .eps = 0.1f}, "the settings of the optimizer");

  // This one differs only once it is in.
  Member& drifter = voyage.members.start([&](gw::AnyBackend& world, Member& /*member*/) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::Dense{}, voyage.course.optimizer);
    dp.optimizer().lr = 7;
    dp.step();
  });
  test::check_error<gw::Mismatch>([&] { drifter.end.get(); }, {"ranks disagree"});
  voyage.await_size(2);

  // And this one only once a younger one is in, which is sent away first.
  Member& older = voyage.members.start([&](gw::AnyBackend& world, Member& /*member*/) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::Dense{}, voyage.course.optimizer);
    for (; world.size() < 4; test::sleep_ms(20)) {
      dp.optimizer().lr = test::Voyage::rate_at(dp.steps());
      dp.step();
    }
    dp.optimizer().lr = 7;
    dp.step();
  });
  voyage.await_size(3);
  for (Member* member : {&voyage.members.start(voyage.work()), &older})
    test::check_error<gw::Mismatch>([&] { member->end.get(); }, {"ranks disagree"});
  voyage.await_size(2);
  CHECK(voyage.finish() == 2);
}

TEST_CASE("so is a founder, and the others take rank 0's weights") {
  Members members;
  members.found(3, [](gw::AnyBackend& world, Member& member) {
    CHECK(world.size() == 3);
    test::Bowl model(static_cast<std::size_t>(member.number));
    const test::AnyStep dp(world, model.params, gw::parse_codec(member.number == 2 ? "fp16" : "none"),
                           gw::Sgd{});
    CHECK(model.w == test::Bowl(0).w);
    CHECK(world.size() == 2);
    world.barrier();
  });
  test::check_error<gw::Mismatch>([&] { members[2].end.get(); }, {"leaves the swarm", "the codec"});
  members.finish();
}

TEST_CASE("a newcomer gets the program's own state, and fails alone if it does not take that") {
  test::Ledger ledger;
  Members members;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::Bowl model;
    test::AnySync sync(world, model.params, gw::Dense{});
    Floats velocity(model.w.size());
    gw::UserState state;
    state.add("velocity", velocity);
    if (member.number != 1)
      world.swarm()->carry("velocity", {}, [&](gw::StateVisitor visit) { state.visit_state(visit); });
    for (int own_steps = 0; !sync.stopping(); ++own_steps) {
      model.backward(0, 0);
      sync.average({.stop = members.stops(member.number == 2 && own_steps == 20)});
      for (std::size_t i = 0; i < velocity.size(); ++i)
        model.w[i] -= 0.01f * (velocity[i] = 0.99f * velocity[i] + model.g[i]);
      ledger.note(sync.steps(), test::hash_of(model.w));
    }
  };
  members.start(work);
  ledger.await(5);
  test::check_error<gw::Mismatch>([&] { members.start(work).end.get(); }, {"the run carries velocity"});
  members.start(work);
  members.finish();
}

TEST_CASE("what a codec holds back is not lost when members join and leave") {
  constexpr std::size_t count = 1000;
  std::mutex mutex;
  std::map<std::int64_t, std::vector<Floats>> put_in;
  std::map<std::int64_t, Floats> delivered;
  std::atomic<int> phase = 0;
  Floats residual;
  Members members;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::Model model({count});
    test::AnySync sync(world, model.params, gw::TopK{.ratio = 0.01});
    for (int own_steps = 0; !sync.stopping() && (member.number == 2 || phase < 1 + member.number);
         test::sleep_ms(1)) {
      const Floats gradient = test::gradient_of(static_cast<std::size_t>(member.number),
                                                static_cast<std::size_t>(++own_steps), count);
      model.set_gradient(gradient);
      sync.average({.stop = members.stops(phase == 3)});
      const std::scoped_lock lock(mutex);
      put_in[sync.steps()].push_back(gradient);
      delivered[sync.steps()] = model.g;
      if (member.number == 2 && own_steps == 10) phase = 1;
    }
    if (member.number == 2) residual = model.state(sync, "residual");
  };
  members.found(2, work);
  test::wait_until([&] { return members[1].has_begun.load(); });
  test::sleep_ms(50);
  members.start(work);
  for (const int leaver : {0, 1}) {
    members[leaver].end.get();
    test::sleep_ms(200);
    ++phase;
  }
  members.finish();

  test::Doubles owed(count);
  for (const auto& [step, gradients] : put_in) {
    for (std::size_t i = 0; i < count; ++i) {
      for (const Floats& gradient : gradients) owed[i] += gradient[i] / static_cast<double>(gradients.size());
      owed[i] -= delivered[step][i];
    }
  }
  CHECK(test::norm_of(owed) > 10);
  CHECK(test::distance(owed, residual) < 1e-2);
}

TEST_CASE("the steps that a member has not shared join the next average when it leaves") {
  for (const int delay : {0, 2}) {
    Members members;
    members.found(2, [&](gw::AnyBackend& world, Member& member) {
      test::Model model({4});
      test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1}, gw::Sgd{.lr = 1},
                           {.period = 10, .delay = delay});
      for (int step = 0; step < (member.number == 0 ? 5 : 10); ++step) {
        if (step == 5) members[0].end.wait();
        model.fill_gradient(member.number == 0 ? 8 : 1);
        local.step();
        if (step != 6) continue;
        // A Trainer tries an average like this one to score an epoch.
        local.settle();
        const gw::detail::Snapshot before(model.params,
                                          [&](gw::StateVisitor visit) { local.visit_state(visit); });
        local.flush();
        local.settle();
        before.restore();
        local.unsettle();
      }
      if (member.number == 0) return;
      local.settle();
      CHECK(model.w[0] == doctest::Approx(-(5 * 40 + 10 * 10) / 15.0));
    });
    members[1].end.get();
    members.finish();
  }
}

TEST_CASE("where periods end by the clock, a fast member takes more steps and weighs more") {
  for (const int delay : {0, 1}) {
    std::array<std::atomic<int>, 2> taken{};
    test::Ledger ledger;
    Members members;
    members.found(2, [&](gw::AnyBackend& world, Member& member) {
      test::Model model({4});
      test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{.lr = 1}, gw::Sgd{.lr = 1},
                           {.period = 6, .delay = delay, .period_time = gw::Seconds(0.3)});
      for (; local.steps() < 6; ++taken.at(static_cast<std::size_t>(member.number))) {
        test::sleep_ms(member.number == 0 ? 2 : 100);
        model.fill_gradient(member.number == 0 ? 1 : 0);
        local.step();
      }
      local.settle();
      ledger.note(local.steps(), test::hash_of(model.w));
      world.barrier();
      const double fast = taken[0], slow = taken[1];
      CHECK(fast > slow);
      CHECK(model.w[0] == doctest::Approx(-fast * fast / (fast + slow)));
    });
    members.finish();
    CHECK(ledger.latest() == 6);
  }
}

TEST_CASE("a member of a LocalSgd that writes to its weights joins again when it was left behind") {
  Members members;
  std::atomic<bool> have_gone_on = false;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::Bowl model;
    test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{}, {.period = 4});
    for (bool has_lagged = false; !local.stopping(); test::sleep_ms(1)) {
      model.w[0] += 1;
      if (member.number == 2 && local.steps() == 7 && !std::exchange(has_lagged, true)) {
        member.fate.is_silent = true;
        test::wait_until([&] { return have_gone_on.load(); });
        member.fate.is_silent = false;
      }
      local.step({.stop = members.stops(member.number == 2 && local.steps() > 8)});
      if (world.size() == 2) have_gone_on = true;
    }
    CHECK(world.size() == 3);
  };
  members.found(3, work, {.silence = 1});
  members.finish();
  CHECK(members.have_said("now joins it again"));
}
