// What a swarm cannot do, and whom it does not let in.

#include "swarm/courses.hpp"

TEST_CASE("what a swarm cannot do, it refuses by name") {
  gw::Swarm swarm({.listen = "127.0.0.1:0"});
  gw::AnyBackend& world = swarm;
  test::Bowl model, other;
  const auto refuses = [](gw::detail::FunctionRef<void()> action, const char* words) {
    test::check_error<gw::InvalidArgument>(action, {words});
  };
  refuses([&] { static_cast<void>(world.split(0)); }, "split needs ranks that stay");
  refuses([&] { const gw::Sampler sampler(world, {}); }, "changing ranks");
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
  struct Hider : gw::AnyBackend {
  } hider{world};
  refuses([&] { const gw::GradientSync sync(hider, model.params); }, "a class that hides it");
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
  const std::string foreign = "127.0.0.1:" + std::to_string(test::free_port());
  const gw::Swarm other_job({.listen = foreign}, {.log = [](std::string_view /*line*/) {}});
  const gw::Swarm friendly(
      {.listen = "127.0.0.1:0", .join = {foreign, address}, .secret = "a secret of 16 bytes"});
  CHECK(friendly.is_newcomer());
  CHECK_FALSE(founder.is_newcomer());
}

TEST_CASE("a member that was left behind joins no other run that has got its members' ports") {
  test::Members members;
  std::atomic<bool> have_gone_on = false, knows = false, has_successor = false;
  const auto work = [&](gw::AnyBackend& world, test::Member& member) {
    test::Bowl model;
    test::AnyStep dp(world, model.params, gw::Dense{}, gw::Sgd{});
    dp.step();
    const bool lags = member.number == 2;
    member.fate.is_silent = lags;
    if (lags) test::wait_until([&] { return have_gone_on.load(); });
    member.fate.is_silent = false;
    test::check_error<gw::PeerFailure>([&] { world.all_reduce(model.g); }, {"Call it again"});
    (lags ? knows : have_gone_on) = true;
    test::wait_until([&] { return (lags ? has_successor : knows).load(); });
    if (lags) test::check_error<gw::Timeout>([&] { dp.step(); }, {"cannot reach the members"});
  };
  members.found(3, work, {.timeout = 3, .silence = 1});
  for (const int number : {0, 1}) members[number].end.get();
  const gw::Swarm successor({.listen = "127.0.0.1:" + std::to_string(members[0].port)});
  has_successor = true;
  members.finish();
}
