// A swarm goes on when members die, fall silent or are cut off.

#include "swarm/courses.hpp"

namespace {

using test::Course;
using test::Floats;
using test::Member;
using test::Members;
using test::Voyage;

/// One that is cut off gives up soon.
const test::MemberOptions mortal{.timeout = 4};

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
    CHECK(voyage.members.have_said("has lost 1 of its 3 members"));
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
    CHECK(voyage.members.have_said("now joins it again"));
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
                  if (member.number == 0) test::sleep_ms(1600);
                  CHECK(dp.step().samples == 3);
                  if (member.number == 0) return test::wait_until([&] { return over.load(); });
                  CHECK(dp.step().samples == 2);
                  over = true;
                },
                {.timeout = 3, .silence = 1});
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
        [&] { return voyage.members.have_said("2 of the 3 members that min_ranks asks for, and waits"); });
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
    while (!dp.stopping()) dp.step({.stop = members.stops(member.number == 2)});
    CHECK(world.size() == 3);
  };
  members.found(3, work, {.silence = 1});
  members.finish();
}
