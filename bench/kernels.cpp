// Each codec and optimizer on 25M floats and one core, beside memcpy and what a user would otherwise write.
// GB/s counts the 100 MB of gradient once, however often a kernel passes over memory.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstring>
#include <gradwire/gradwire.hpp>
#include <random>
#include <string>
#include <vector>

#include "hand_written.hpp"

namespace gw = gradwire;

namespace {

constexpr std::size_t count = 25'000'000;

/// All benchmarks work in the same memory, so that none is favoured by where its pages lie.
struct Arrays {
  gw::Host host;
  gw::Buffer<float> gradient = host.allocate<float>(count);
  std::array<gw::Buffer<float>, 3> work{floats(), floats(), floats()};
  gw::Buffer<std::byte> message = gw::detail::zeros<std::byte>(host, gw::Threshold{}.max_bytes(count));

  Arrays() {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run measures the same input
    std::normal_distribution<float> normal(0, 0.004f);  // About 1% reach the threshold of 0.01.
    std::ranges::generate(gradient, [&] { return normal(random); });
  }

  [[nodiscard]] gw::Buffer<float> floats() const { return gw::detail::zeros<float>(host, count); }
};

Arrays& arrays() {
  static Arrays shared;
  for (const gw::Buffer<float>& buffer : shared.work) std::ranges::fill(buffer, 0.0f);
  return shared;
}

/// `prepare` returns the work to time.
template <std::invocable<Arrays&> Prepare>
void add([[maybe_unused]] const std::string& name, Prepare prepare) {
  [[maybe_unused]] const auto measure = [prepare](benchmark::State& state) {
    auto work = prepare(arrays());
    work();
    while (state.KeepRunning()) {
      work();
      benchmark::ClobberMemory();
    }
    state.counters["GB/s"] = {4e-9 * count, benchmark::Counter::kIsIterationInvariantRate};
  };
#ifndef __clang_analyzer__  // It takes the registry for a leak.
  benchmark::RegisterBenchmark(name.c_str(), measure)->Unit(benchmark::kMillisecond)->UseRealTime();
#endif
}

void add_codec(const std::string& spec) {
  const gw::AnyCodec codec = gw::parse_codec(spec);
  add("encode/" + spec,
      [=](Arrays& a) { return [&a, codec] { codec.encode(a.host, a.gradient, a.message, 1); }; });
  add("decode_add/" + spec, [=](Arrays& a) {
    const auto message = a.message.span().first(codec.encode(a.host, a.gradient, a.message, 1));
    return [&a, codec, message] { codec.decode_add(a.host, message, 0.5f, a.work[0]); };
  });
}

void add_optimizer(const std::string& name, const gw::AnyOptimizer& optimizer) {
  add("update/" + name, [=](Arrays& a) {
    return [&a, optimizer] {
      const std::array ranges{gw::detail::UpdateRange<float>{a.work[0], a.gradient, 0, 10, {}}};
      const std::array states{a.work[1].span(), a.work[2].span()};
      const gw::detail::Verdict apply;
      optimizer.update(a.host,
                       {ranges, std::span(states).first(optimizer.layout().state_names.size()), &apply});
    };
  });
}

void add_peers() {
  add("peer/memcpy",
      [](Arrays& a) { return [&a] { std::memcpy(a.work[0].data(), a.gradient.data(), 4 * count); }; });
  // It only finds the threshold: no residual, and no indices.
  add("peer/nth_element", [](Arrays& a) {
    return [&a] {
      std::ranges::transform(a.gradient, a.work[0].begin(), [](float x) { return std::abs(x); });
      std::nth_element(a.work[0].begin(), a.work[0].begin() + count / 100, a.work[0].end(), std::greater{});
    };
  });
  add("peer/adamw_O3_native",
      [](Arrays& a) { return [&a] { hand_written_adamw(a.work[0], a.gradient, a.work[1], a.work[2]); }; });
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  add_peers();
  for (const char* spec : {"none", "fp16", "bf16", "quantize:8", "quantize:4", "quantize:2", "topk:0.01",
                           "topk:0.01+fp16", "threshold:0.01"}) {
    add_codec(spec);
  }
  add_optimizer("sgd", gw::Sgd{});
  add_optimizer("sgd_momentum", gw::Sgd{.momentum = 0.9f});
  add_optimizer("adam", gw::Adam{});
  add_optimizer("adamw", gw::AdamW{});
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
