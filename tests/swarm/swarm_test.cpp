#include "swarm/courses.hpp"

namespace {

using test::Course;
using test::Floats;
using test::Member;
using test::Members;
using test::Voyage;

/// One that is cut off gives up soon.
const test::MemberOptions mortal{.timeout = 4};

bool says(Members& members, std::string_view words) {
  return members.warnings().find(words) != std::string::npos;
}

}  // namespace

TEST_CASE("every strategy goes on through deaths at any message, and newcomers take over from the founders") {
  test::for_all_courses([](const Course& course) {
    Voyage voyage{course};
    voyage.members.found(3, voyage.work(), mortal);
    voyage.await_size(3);
    for (int victim = 0; victim < 3; ++victim) {
      voyage.members[victim].fate.writes_left =
          static_cast<std::int64_t>(test::hash_of({static_cast<float>(voyage.ledger.latest())}) % 40);
      voyage.await_size(2);
      voyage.members.start(voyage.work(), victim == 0 ? mortal : test::MemberOptions());
      voyage.await_size(3);
    }
    CHECK(voyage.finish() == 3);
    CHECK(says(voyage.members, "has lost 1 of its 3 members"));
  });
}

TEST_CASE("a step that a death has broken off is the mean of the rest, from the gradients that they had") {
  for (std::int64_t writes = 0; writes < 14; writes += 13) {
    std::array<Members, 13> runs;
    for (Members& members : runs) {
      members.found(
          3,
          [=, &members, last = writes + (&members - runs.data())](gw::AnyBackend& world, Member& member) {
            test::Model model({3000, 5});
            test::AnySync sync(world, model.params, gw::Dense{});
            if (member.number == 0) members[0].fate.writes_left = last;
            for (int step = 0; step < 4; ++step) {
              model.fill_gradient(static_cast<float>(1 << member.number));
              const gw::StepResult result = sync.average();
              CHECK(result.samples == world.size());
              CHECK(test::distance(model.g, Floats(model.g.size(), world.size() == 3 ? 7.0f / 3 : 3.0f)) <
                    1e-6);
            }
            CHECK(sync.steps() == 4);
          },
          {.timeout = 2});
    }
    for (Members& members : runs) members.finish();
  }
}

TEST_CASE("a member that has fallen silent is left behind, and joins again when it is back") {
  test::for_all_courses([](const Course& course) {
    Voyage voyage{course};
    voyage.founder_may_lag = true;
    voyage.members.found(3, voyage.work(), {.silence = 1});
    voyage.await_size(3);
    voyage.members[0].fate.is_silent = true;
    voyage.await_size(2);
    voyage.members[0].fate.is_silent = false;
    voyage.await_size(3);
    CHECK(voyage.finish() == 3);
    CHECK(says(voyage.members, "now joins it again"));
  });
}

TEST_CASE(
    "a member that computes for longer than the silence is not taken for dead, but one that never comes is") {
  Members members;
  std::atomic<bool> over = false;
  members.found(3,
                [&](gw::AnyBackend& world, Member& member) {
                  test::Bowl model;
                  test::AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
                  if (member.number == 0) test::sleep_ms(1200);
                  CHECK(dp.step().samples == 3);
                  if (member.number == 0) return test::wait_until([&] { return over.load(); });
                  CHECK(dp.step().samples == 2);
                  over = true;
                },
                {.timeout = 3, .silence = 0.5});
  members.finish();
}

TEST_CASE("of two members only the oldest goes on alone, unless it leaves in order") {
  for (const int victim : {0, 1}) {
    Voyage voyage{{"dp"}};
    for (int count = 0; count < 2; ++count) voyage.members.start(voyage.work(), {.timeout = 1.5});
    voyage.await_size(2);
    voyage.members[victim].fate.is_cut = true;
    test::check_error<gw::Timeout>([&] { voyage.members[1].end.get(); }, {"for a majority of its members"});
    voyage.await_size(1);
    CHECK(voyage.finish() == 1);
  }
  Voyage voyage{{"dp"}};
  voyage.members.found(2, voyage.work());
  voyage.await_size(2);
  voyage.to_leave = 0;
  voyage.await_size(1);
  CHECK(voyage.finish() == 1);
  CHECK(voyage.members.warnings().empty());
}

TEST_CASE("below min_ranks steps wait for a newcomer, and fail at the deadline") {
  test::for_all_courses([](const Course& course) {
    Voyage voyage{course};
    const test::MemberOptions three{.min_ranks = 3, .timeout = 4};
    voyage.members.found(3, voyage.work(), three);
    voyage.await_size(3);
    voyage.to_leave = 1;
    test::wait_until(
        [&] { return says(voyage.members, "2 of the 3 members that min_ranks asks for, and waits"); });
    test::sleep_ms(100);
    const std::int64_t stood = voyage.ledger.latest();
    test::sleep_ms(100);
    CHECK(voyage.ledger.latest() == stood);
    voyage.members.start(voyage.work(), three);
    voyage.ledger.await_more(10);
    voyage.to_leave = 0;
    for (const int number : {2, 3})
      test::check_error<gw::Timeout>([&] { voyage.members[number].end.get(); },
                                     {"of the 3 members that min_ranks asks for"});
  });
}

TEST_CASE("members that take no calls talk through one that does, and through another when that one dies") {
  Voyage voyage{{"dp", "quantize:4"}};
  voyage.members.found(2, voyage.work(), mortal);
  voyage.await_size(2);
  for (const int size : {3, 4}) {
    voyage.members.start(voyage.work(), {.takes_calls = false});
    voyage.await_size(size);
  }
  voyage.members[0].fate.is_cut = true;
  voyage.await_size(3);
  CHECK(voyage.finish() == 3);
}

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
        dp.step({.stop = member.number == 2});
        if (writes) model.w[50] += 1;
        ledger.note(dp.steps(), test::hash_of(model.w));
      }
    };
    members.found(2, work);
    ledger.await(3);
    members.start(work);
    members.finish();
    CHECK_MESSAGE(says(members, "that it cannot replay") == writes, members.warnings());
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
      sync.average({.stop = member.number == 2 && own_steps == 20});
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
      sync.average({.stop = phase == 3});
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

TEST_CASE(
    "a collective of the user's throws on all after a death, changes nothing, and can be called again") {
  Members members;
  members.found(3,
                [](gw::AnyBackend& world, Member& member) {
                  Floats values(100'000, 1);
                  world.all_reduce(values);
                  CHECK(values.back() == 3);
                  if (member.number == 0) member.fate.writes_left = 5;
                  test::check_error([&] { world.all_reduce(values); },
                                    {member.number == 0 ? "majority" : "all_reduce was broken off"});
                  if (member.number == 0) return;
                  CHECK(values == Floats(values.size(), 3));
                  CHECK(world.size() == 2);
                  world.all_reduce(values);
                  CHECK(values == Floats(values.size(), 6));
                },
                {.timeout = 1.5});
  members.finish();
}

TEST_CASE("a member that is left behind in a collective is alone until its next step") {
  Members members;
  std::atomic<bool> have_gone_on = false;
  const auto work = [&](gw::AnyBackend& world, Member& member) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
    dp.step();
    Floats values{1};
    if (member.number == 2) {
      member.fate.is_silent = true;
      test::wait_until([&] { return have_gone_on.load(); });
      member.fate.is_silent = false;
    }
    test::check_error<gw::PeerFailure>([&] { world.all_reduce(values); }, {"Call it again"});
    world.all_reduce(values);
    have_gone_on = true;
    CHECK(values[0] == (member.number == 2 ? 1 : 2));
    CHECK(world.size() == values[0]);
    while (!dp.stopping()) dp.step({.stop = member.number == 2});
    CHECK(world.size() == 3);
  };
  members.found(3, work, {.silence = 0.5});
  members.finish();
}

TEST_CASE("what a swarm cannot do, it refuses by name") {
  gw::Swarm swarm({.listen = "127.0.0.1:0"});
  gw::AnyBackend& world = swarm;
  test::Bowl model, other;
  const auto refuses = [](gw::detail::FunctionRef<void()> action, const char* words) {
    test::check_error<gw::InvalidArgument>(action, {words});
  };
  refuses([&] { static_cast<void>(world.split(0)); }, "split needs ranks that stay");
  refuses([&] { const gw::Ring ring(world); }, "Ring needs ranks that stay");
  refuses([&] { world.recv_any(model.w); }, "recv_any needs ranks that stay");
  refuses([&] { const test::AnyServer ps(world, model.params, gw::Dense{}, gw::Sgd{}); },
          "ParameterServer needs ranks that stay");
  refuses([&] { const test::AnySimulator simulator(world, model.params, gw::Dense{}, gw::Sgd{}, {}); },
          "needs ranks that stay");
  refuses([&] { const test::AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{}, {.shard = true}); },
          "cannot shard");
  refuses(
      [&] {
        const test::AnyLocal local(world, model.params, gw::Dense{}, gw::Sgd{}, {.host_as_worker = true});
      },
      "host_as_worker");
  test::AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
  refuses([&] { const test::AnySync sync(world, other.params, gw::Dense{}); },
          "one sync or strategy at a time");
  dp.begin();
  refuses([&] { world.barrier(); }, "between begin and the end of its step");
  CHECK(dp.step().applied);

  refuses([] { const gw::Swarm open({}); }, "need a secret");
  refuses([] { const gw::Swarm none({.listen = "127.0.0.1:0", .min_ranks = 0}); }, "min_ranks");
  refuses([] { const gw::Swarm typo({.listen = "127.0.0.1:0", .join = {"127.0.0.1:port"}}); },
          "a port from 1 to 65535");
}

TEST_CASE("only an empty join founds a run, and only the secret opens one") {
  const std::string address = "127.0.0.1:" + std::to_string(test::free_port());
  const gw::BackendOptions brief{.timeout = gw::Seconds(0.3)};
  test::check_error<gw::Timeout>([&] { const gw::Swarm own({.listen = address, .join = {address}}, brief); },
                                 {"cannot reach the members"});
  const gw::Swarm founder({.listen = address, .secret = "a secret of 16 bytes"},
                          {.log = [](std::string_view /*line*/) {}});
  for (const char* secret : {"", "another secret of 16 bytes"})
    test::check_error<gw::PeerFailure>(
        [&] { const gw::Swarm stranger({.listen = "127.0.0.1:0", .join = {address}, .secret = secret}); },
        {"turned away"});
  const gw::Swarm friendly({.listen = "127.0.0.1:0", .join = {address}, .secret = "a secret of 16 bytes"});
  CHECK(friendly.is_newcomer());
  CHECK_FALSE(founder.is_newcomer());
}
