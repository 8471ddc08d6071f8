#include <gradwire/optim/schedule.hpp>

#include "optim/torch_values.hpp"
#include "support/checks.hpp"

using doctest::Approx;

TEST_CASE("schedules, alone and composed, give the factors of torch's") {
  const std::map<std::string, gw::Schedule> schedules{
      {"multi-step", gw::MultiStep{{3, 7}, 0.5}},
      {"exponential", gw::Exponential{0.9}},
      {"steps", gw::Exponential{.gamma = 0.5, .every = 4}},
      {"polynomial", gw::Polynomial{.power = 2}},
      {"cosine", gw::Cosine{.floor = 0.1}},
      {"restarts", gw::CosineRestarts{.period = 4, .floor = 0.1}},
      {"growing restarts", gw::CosineRestarts{.period = 2, .multiplier = 2}},
      {"warm-up, then cosine", gw::WarmUp{.length = 5, .from = 0.2, .then = gw::Cosine{}}},
      {"warm-up times exponential", gw::WarmUp{5, 0.2} * gw::Exponential{0.9}}};
  REQUIRE(schedules.size() == torch_values::factors.size());
  for (const auto& entry : schedules) {
    test::Doubles factors;
    for (int step = 0; step < 15; ++step) factors.push_back(entry.second(step, 15));
    CHECK_MESSAGE(test::distance(factors, torch_values::factors.at(entry.first)) < 1e-8, entry.first);
  }
}

TEST_CASE("a cosine restarts at each listed moment, with a peak that falls") {
  const gw::CosineRestartsAt schedule{.restarts = {6, 2}, .factor = 0.5};
  test::Doubles factors;
  for (const double at : {0, 1, 2, 4, 6, 8, 10}) factors.push_back(schedule(at, 10));
  CHECK(test::distance(factors, test::Doubles{1, 0.5, 0.5, 0.25, 0.25, 0.125, 0}) < 1e-12);
}

TEST_CASE("a restart comes at its very step, however late") {
  for (std::int64_t at = 0, period = 3; period < 1'000'000'000'000'000; at += period, period *= 3)
    CHECK(gw::CosineRestarts{.period = 3, .multiplier = 3}(static_cast<double>(at), -1) == 1);
}

TEST_CASE("each part of a switch sees its own stretch as the run, and a decay ends at its floor") {
  const gw::Switch schedule{gw::Polynomial{}, 4, gw::Cosine{.floor = 0.2}};
  CHECK(schedule(1, 10) == 0.75);
  CHECK(schedule(7, 10) == Approx(0.6));
  CHECK(schedule(12, 10) == Approx(0.2));
  CHECK(gw::WarmUp{}(0, 10) == 1);
}

TEST_CASE("a bad setting, or an unknown length where one is needed, is named") {
  const auto refuses = [](const gw::Schedule& schedule, const std::string& words) {
    test::check_error<gw::InvalidArgument>([&] { schedule(5, -1); }, {words});
  };
  refuses(gw::WarmUp{.length = 2, .then = gw::Cosine{}}, "Cosine needs the length of the run");
  refuses(gw::CosineRestarts{.period = 0}, "period is 0");
  refuses(gw::CosineRestarts{.multiplier = 0}, "multiplier is 0");
  refuses(gw::Exponential{.every = -1}, "every is -1");
}

TEST_CASE("the rate scales with the ranks that contribute") {
  using gw::RateScaling;
  CHECK(RateScaling{}(0.1, 4, 25) == 0.1);
  CHECK(RateScaling{RateScaling::linear}(0.1, 4, 25) == Approx(0.4));
  CHECK(RateScaling{RateScaling::square_root}(0.1, 4, 25) == Approx(0.2));
  CHECK(RateScaling{RateScaling::damped, 1}(0.1, 4, 25) == Approx(0.32));
  CHECK(RateScaling{RateScaling::damped, 0.3}(0.1, 4, 25) == 0.3);
  CHECK(RateScaling{RateScaling::damped, 0.05}(0.1, 1, 100) == Approx(0.025));
}
