// The GPU's kernels beside a device-to-device copy: gpu_kernels [FLOATS]...
// GB/s counts the bytes that a kernel must read and write. bench/race_gpu adds PyTorch.

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <gradwire/cuda.cuh>
#include <iomanip>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "timing.hpp"

namespace gw = gradwire;

namespace {

class Bench {
 public:
  explicit Bench(std::size_t count) : count_(count) {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run measures the same input
    std::normal_distribution<float> normal(0, 0.004f);  // About 1% reach the threshold of 0.01.
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return normal(random); });
    gpu_.upload(std::as_bytes(std::span(values)), std::as_writable_bytes(gradient_.span()));
    const gw::detail::Verdict apply;
    gpu_.upload(std::as_bytes(std::span(&apply, 1)), verdict_.span());
  }

  void run() {
    report("copy", 8, [&] { gw::detail::convert<float>(gpu_, gradient_.span(), work_[0].span()); });
    const auto halves = gw::detail::elements_in<__half>(message_.span()).first(count_);
    report("convert/to_half", 6, [&] { gw::detail::convert<float>(gpu_, gradient_.span(), halves); });
    report("convert/from_half", 6, [&] { gw::detail::convert<float>(gpu_, halves, work_[0].span()); });
    for (const char* spec : {"fp16", "bf16", "quantize:8", "quantize:4", "quantize:2"}) block_codec(spec);
    for (const char* spec : {"topk:0.01", "threshold:0.01"}) with_residual(spec);
    for (const int tensors : {1, 200}) adamw(tensors);
  }

 private:
  void block_codec(const std::string& spec) {
    const auto codec = gw::parse_codec<gw::Cuda>(spec);
    const auto message = message_.span().first(codec.max_bytes(count_));
    const double coded = static_cast<double>(message.size()) / static_cast<double>(count_);
    report("encode/" + spec, 4 + coded, [&] { codec.encode(gpu_, gradient_, message, 1); });
    report("decode_add/" + spec, 8 + coded, [&] { codec.decode_add(gpu_, message, 0.5f, work_[0]); });
  }

  /// What a step does: add the residual, test that all is finite, encode, and keep what was not sent.
  void with_residual(const std::string& spec) {
    const auto codec = gw::parse_codec<gw::Cuda>(spec);
    const auto faults = gw::detail::zeros<double>(gpu_, 1);
    report("with_residual/" + spec, 12, [&] {
      gw::detail::weigh(gpu_, gradient_.span(), 1, work_[0], work_[1], faults.data());
      const std::size_t bytes = codec.encode(gpu_, work_[1], message_, 1);
      codec.decode_add(gpu_, message_.span().first(bytes), -1, work_[1]);
    });
  }

  void adamw(int tensors) {
    const gw::detail::Partition parts{count_, tensors, 64};
    std::vector<gw::detail::UpdateRange<float>> ranges;
    ranges.reserve(static_cast<std::size_t>(tensors));
    for (int i = 0; i < tensors; ++i)
      ranges.push_back({parts[i].of(work_[0].span()), parts[i].of(gradient_.span()), parts[i].begin, 10, {}});
    const std::array states{work_[1].span(), work_[2].span()};
    const gw::detail::UpdateJob<float> job{
        ranges, states, gw::detail::elements_in<gw::detail::Verdict>(verdict_.span()).data()};
    report("adamw/" + std::to_string(tensors), 28,
           [&] { gw::detail::updater(gw::AdamW{}).update(gpu_, job); });
  }

  /// The median of some rounds. A round queues many calls, so that the time of its one wait does not count.
  void report(const std::string& name, double bytes_per_value, const std::function<void()>& work) {
    for (const gw::Buffer<float>& buffer : work_) gpu_.zero(std::as_writable_bytes(buffer.span()));
    const int calls = count_ < 1'000'000 ? 1 : 30;
    std::vector<double> times(7);
    for (double& time : times) {
      gpu_.wait();
      time = timing::seconds_of([&] {
        for (int call = 0; call < calls; ++call) work();
        gpu_.wait();
      });
    }
    const double seconds = timing::median(times) / calls,
                 rate = bytes_per_value * static_cast<double>(count_) / seconds;
    if (name == "copy") copy_rate_ = rate;
    std::cout << std::left << std::setw(30) << name << std::right << std::setw(11) << count_ << std::fixed
              << std::setprecision(1) << std::setw(12) << 1e6 * seconds << std::setw(9) << rate / 1e9
              << std::setprecision(3) << std::setw(9) << rate / copy_rate_ << '\n';
  }

  [[nodiscard]] gw::Buffer<float> floats() const { return gpu_.allocate<float>(count_); }

  gw::Cuda gpu_;
  std::size_t count_;
  gw::Buffer<float> gradient_ = floats();
  std::array<gw::Buffer<float>, 3> work_{floats(), floats(), floats()};
  gw::Buffer<std::byte> message_ = gpu_.allocate<std::byte>(gw::Threshold{}.max_bytes(count_) + 64);
  gw::Buffer<std::byte> verdict_ = gpu_.allocate<std::byte>(sizeof(gw::detail::Verdict));
  double copy_rate_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> words(argv + 1, argv + argc);
  if (words.empty()) words = {"25e6", "250e6"};
  std::vector<std::size_t> counts;
  for (const std::string& word : words) {
    const double count = gw::detail::parse_number(word).value_or(0);
    if (count < 1 || count > 4e9 || count != std::floor(count))
      throw gw::InvalidArgument("usage: gpu_kernels [FLOATS]..., each a whole number from 1 to 4e9, not " +
                                word);
    counts.push_back(static_cast<std::size_t>(count));
  }
  const gw::Cuda present;
  std::cout << "kernel                             floats          us     GB/s  of copy\n";
  for (const std::size_t count : counts) Bench(count).run();
} catch (const gw::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
