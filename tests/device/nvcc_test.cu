// A CUDA source file can include gradwire: its formulas compile into a kernel, and its host loops still work.
// The kernel is compiled and not run.

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <gradwire/gradwire.hpp>
#include <vector>

namespace gw = gradwire;

__global__ void formulas(gw::AdamW adamw, gw::AdamW::Constants constants, gw::Sgd sgd, float* x,
                         unsigned* codes) {
  using namespace gw::detail;
  adamw(constants, x[0], x[1], x[2], x[3]);
  sgd(gw::Step{}, x[0], x[1], x[2]);
  codes[0] = QuantizeFormat<4>::code(x[0], x[1], draw(codes[0]));
  codes[1] = Fp16Format::code(x[0], Fp16Format::scale(x[1]), 0U);
  x[2] =
      QuantizeFormat<4>::value(codes[2], 1) + Fp16Format::value(codes[3], 1) + Bf16Format::value(codes[4], 1);
}

TEST_CASE("a step on the host is right when nvcc compiles it") {
  gw::run_threads(2, [](gw::Threads& world) {
    std::vector<float> w(100), g(100, static_cast<float>(1 + 2 * world.rank()));
    gw::Parameters params;
    params.add("w", w, g);
    gw::DataParallel dp(world, params, gw::TopK{.ratio = 0.5} | gw::Fp16{}, gw::Sgd{.lr = 0.25f});
    dp.step();
    CHECK((w[49] == -0.5f && w[50] == 0));
  });
}
