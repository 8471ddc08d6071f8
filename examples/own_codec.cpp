// A codec of one's own: it sends only the value with the largest magnitude. Feedback sends the rest later.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <gradwire/gradwire.hpp>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace gw = gradwire;

struct Largest {
  struct Message {
    std::uint32_t index;
    float value;
  };

  static constexpr bool feedback = true;

  static std::size_t max_bytes(std::size_t /*count*/) { return sizeof(Message); }

  static std::size_t encode(gw::Host& /*device*/, std::span<const float> values, std::span<std::byte> bytes,
                            std::uint64_t /*seed*/) {
    const auto largest = std::ranges::max_element(values, {}, [](float x) { return std::abs(x); });
    const Message message{static_cast<std::uint32_t>(largest - values.begin()), *largest};
    std::memcpy(bytes.data(), &message, sizeof message);
    return sizeof message;
  }

  static void decode_add(gw::Host& /*device*/, std::span<const std::byte> bytes, float factor,
                         std::span<float> sums) {
    Message message{};
    std::memcpy(&message, bytes.data(), sizeof message);
    sums[message.index] += factor * message.value;
  }
};

int main() try {
  gw::run_threads(2, [](gw::Threads& world) {
    std::vector<float> w(3), grad(3);
    gw::Parameters params;
    params.add("w", w, grad);
    gw::DataParallel dp(world, params, Largest{}, gw::Sgd{.lr = 0.1f});
    bool applied = false;
    for (int step = 0; step < 300; ++step) {
      for (std::size_t i = 0; i < 3; ++i) grad[i] = w[i] - static_cast<float>(i + 1);  // Toward 1, 2, 3.
      applied = dp.step().applied;
    }
    if (!applied) throw std::runtime_error("training has diverged.");
    if (world.rank() == 0) std::cout << "w = " << w[0] << ", " << w[1] << ", " << w[2] << '\n';
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
