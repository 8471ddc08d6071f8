// Every codec and optimizer, a user's own too, from its one formula on both devices.

#include "support/awkward.hpp"
#include "support/codecs.hpp"
#include "support/gpus.cuh"

using test::Floats;
using test::OnGpu;

namespace {

/// A user's format: the sign, and half of the block's largest magnitude.
struct SignFormat {
  static constexpr unsigned bits = 1;

  GRADWIRE_INLINE static float scale(float largest) { return largest / 2; }

  template <class V, class U>
  GRADWIRE_INLINE static U code(const V& x, float /*scale*/, const U& /*random*/) {
    return gw::to_bits(x) >> 31U;
  }

  template <class U>
  GRADWIRE_INLINE static auto value(const U& code, float scale) {
    return gw::from_bits(code << 31U | gw::to_bits(scale));
  }
};

struct Lion {
  float lr = 0.01f, beta1 = 0.5f, beta2 = 0.75f, weight_decay = 0.1f;

  static constexpr std::array state{"momentum"};

  template <class V>
  GRADWIRE_INLINE void operator()(const gw::Step& step, V& weight, V grad, V& momentum) const {
    weight -= step.lr * (gw::sign(beta1 * momentum + (1 - beta1) * grad) + weight_decay * weight);
    momentum = beta2 * momentum + (1 - beta2) * grad;
  }
};

void check_codec(gw::Cuda& gpu, const gw::AnyCodec& on_host, const gw::BasicAnyCodec<gw::Cuda>& on_gpu,
                 const Floats& values, std::size_t offset) {
  INFO(on_host.describe(), ", ", values.size(), " values at offset ", offset);
  gw::Host host;
  std::vector<std::byte> message(on_host.max_bytes(values.size()), std::byte{0x55});
  const OnGpu room(gpu, message, 4 * offset);
  const OnGpu input(gpu, values, offset);
  message.resize(on_host.encode(host, values, message, 7));
  const auto written = room.view().first(on_gpu.encode(gpu, input.view(), room.span(), 7));
  CHECK(test::same_bits(test::download(gpu, written), message));

  // Onto zeros, where a fused multiply-add rounds as the two apart do. The second time it adds.
  Floats sums(values.size());
  const OnGpu gpu_sums(gpu, sums, offset);
  for (const float factor : {-1.0f, 2.0f}) {
    on_host.decode_add(host, message, factor, sums);
    on_gpu.decode_add(gpu, written, factor, gpu_sums.span());
    CHECK(gpu_sums.get() == sums);
  }
}

void check_spec(gw::Cuda& gpu, const char* spec, const Floats& values, std::size_t offset) {
  check_codec(gpu, gw::parse_codec(spec), gw::parse_codec<gw::Cuda>(spec), values, offset);
}

/// Three steps on tensors of many lengths, which lie end to end and so at any address.
template <gw::Real T, gw::Device D, gw::Optimizer O>
std::vector<T> train(const D& device, const O& optimizer, std::size_t longest = 2500) {
  constexpr std::size_t tensors = 60;
  const auto length_of = [&](std::size_t tensor) { return tensor == 7 ? longest : tensor % 11; };
  std::size_t count = 0;
  for (std::size_t i = 0; i < tensors; ++i) count += length_of(i);
  const gw::Buffer<T> weights = device.template allocate<T>(count),
                      gradient = device.template allocate<T>(count);
  const auto fill = [&](const gw::Buffer<T>& buffer, std::uint64_t seed) {
    const Floats values = test::normal(count, seed);
    const std::vector<T> converted(values.begin(), values.end());
    device.upload(std::as_bytes(std::span(converted)), std::as_writable_bytes(buffer.span()));
  };
  fill(weights, 0);

  gw::Parameters<T, D> params(device);
  for (std::size_t i = 0, at = 0; i < tensors; at += length_of(i++)) {
    params.add(gw::detail::text("t", i), weights.span().subspan(at, length_of(i)),
               gradient.span().subspan(at, length_of(i)),
               gw::TensorOptions{.lr_scale = i % 3 == 0 ? 2.0f : 1.0f, .decay = i % 2 == 0});
  }
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    gw::DataParallel dp(world, params, gw::Dense{}, optimizer, {.clip_norm = 20});
    for (std::uint64_t step = 1; step <= 3; ++step) {
      fill(gradient, step);
      CHECK(dp.step().grad_norm > 20);
    }
  });
  std::vector<T> result(count);
  device.download(std::as_bytes(weights.span()), std::as_writable_bytes(std::span(result)));
  return result;
}

template <gw::Optimizer O>
void check_optimizer(const gw::Cuda& gpu, const O& optimizer) {
  const Floats expected = train<float>(gw::Host(), gw::AnyOptimizer(optimizer));
  CHECK(test::distance(train<float>(gpu, gw::BasicAnyOptimizer<float, gw::Cuda>(optimizer)), expected) <
        2e-6);
  CHECK(test::distance(test::normal(expected.size(), 0), expected) > 1e-3);
}

}  // namespace

TEST_CASE("every codec writes the host's message, and reads it to the host's values") {
  test::Gpu gpu;
  for (const char* spec : test::all_codecs) check_spec(gpu.cuda, spec, test::normal(2600, 1), 0);
}

TEST_CASE("codecs agree with the host at any length and address, and on awkward values" *
          doctest::test_suite("long")) {
  test::Gpu gpu;
  for (const char* spec : test::all_codecs) {
    for (const std::size_t count : {1UL, 17UL, 255UL, 256UL, 257UL, test::past_the_grid(gpu.cuda)})
      check_spec(gpu.cuda, spec, test::normal(count, count), count % 2);
    for (const float deviation : {1e-42f, 1e-30f, 3e37f})
      check_spec(gpu.cuda, spec, test::normal(1000, 2, deviation), 0);
    for (const char* name : {"zeros", "ties", "rising"})
      check_spec(gpu.cuda, spec, test::awkward_inputs(1000)[name], 0);
  }
}

TEST_CASE("a user's block format runs on both devices, alone and in a chain") {
  test::Gpu gpu;
  const gw::BlockCodec<SignFormat> sign;
  check_codec(gpu.cuda, sign, sign, test::normal(1000, 1), 0);
  check_codec(gpu.cuda, gw::TopK{0.5} | sign, gw::TopK{0.5} | sign, test::normal(1000, 1), 1);
}

TEST_CASE("every optimizer, and a user's own, takes the host's steps on many tensors") {
  const test::Gpu gpu;
  check_optimizer(gpu.cuda, gw::Sgd{.lr = 0.1f});
  check_optimizer(gpu.cuda, gw::Sgd{.lr = 0.1f, .momentum = 0.9f, .weight_decay = 0.1f, .nesterov = true});
  check_optimizer(gpu.cuda, gw::Adam{.lr = 0.01f, .amsgrad = true});
  check_optimizer(gpu.cuda, gw::AdamW{.lr = 0.01f, .weight_decay = 0.5f});
  check_optimizer(gpu.cuda, Lion{});
  check_optimizer(gpu.cuda, gw::Lamb{.lr = 0.01f, .weight_decay = 0.1f});
  CHECK(test::distance(train<double>(gpu.cuda, gw::AdamW{}), train<double>(gw::Host(), gw::AdamW{})) < 1e-14);
}

TEST_CASE("so do the other optimizers" * doctest::test_suite("long")) {
  const test::Gpu gpu;
  check_optimizer(gpu.cuda, gw::RmsProp{.lr = 1e-3f, .momentum = 0.5f, .centered = true});
  check_optimizer(gpu.cuda, gw::NAdam{});
  check_optimizer(gpu.cuda, gw::Adagrad{});
  check_optimizer(gpu.cuda, gw::Lion{.lr = 0.01f});
  check_optimizer(gpu.cuda, gw::Signum{});
  check_optimizer(gpu.cuda, gw::Lars{.momentum = 0.9f, .eta = 0.1f, .weight_decay = 0.1f});
  check_optimizer(gpu.cuda, gw::LbSgd{.momentum = 0.9f});
}

TEST_CASE("an update goes on past one turn of the grid" * doctest::test_suite("long")) {
  const test::Gpu gpu;
  const std::size_t longest = test::past_the_grid(gpu.cuda);
  const gw::AdamW adamw{.lr = 0.01f};
  CHECK(test::distance(train<float>(gpu.cuda, adamw, longest), train<float>(gw::Host(), adamw, longest)) <
        1e-5);
}
