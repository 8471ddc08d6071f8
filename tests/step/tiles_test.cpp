// Steps over tensors of many tiles: on several threads, and with 16-bit weights and gradients.

#include <gradwire/device/cores.hpp>
#include <set>
#include <thread>

#include "support/model.hpp"

using namespace test;

namespace {

using TiledStep = gw::DataParallel<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer>;

/// One tensor travels alone and is cut unevenly, and the others are packed.
const std::vector<std::size_t> tiled_sizes{200'020, 7, 40'000, 2001};
constexpr std::size_t tiled_count = 242'028;

/// Values that both 16-bit types hold exactly.
Floats coarse_gradient(std::size_t rank, std::size_t step) {
  const Floats pattern = gradient_of(rank, step, 10'007);
  Floats values(tiled_count);
  for (std::size_t i = 0; i < tiled_count; ++i) values[i] = std::round(16 * pattern[i % pattern.size()]) / 16;
  return values;
}

template <class W, class G>
struct TypedModel {
  std::vector<W> w = std::vector<W>(tiled_count, W(1.0f));
  std::vector<G> g = std::vector<G>(tiled_count);
  gw::Parameters<> params;

  TypedModel() {
    std::size_t at = 0;
    for (const std::size_t size : tiled_sizes) {
      params.add(gw::detail::text("t", at), std::span(w).subspan(at, size), std::span(g).subspan(at, size),
                 shape_for(size));
      at += size;
    }
  }

  /// The bytes that its last step has sent.
  std::uint64_t train(gw::AnyBackend& world, const std::string& spec, const gw::AnyOptimizer& optimizer,
                      const gw::SyncOptions& options) {
    TiledStep dp(world, params, gw::parse_codec(spec), optimizer, options);
    gw::StepResult result;
    for (std::size_t step = 0; step < 4; ++step) {
      // The fourth step's cutoff is far below the third's.
      const float scale = step == 2 ? 64 : 1;
      std::ranges::transform(coarse_gradient(rank_of(world), step), g.begin(),
                             [&](float x) { return G(scale * x); });
      result = dp.step({.samples = 1 + world.rank()});
      REQUIRE(result.applied);
    }
    return result.bytes_sent;
  }
};

/// Records the threads that encode.
struct WatchedCodec : gw::Bf16 {
  std::mutex* mutex;
  std::set<std::thread::id>* threads;

  std::size_t encode(gw::Host& host, std::span<const float> values, std::span<std::byte> room,
                     std::uint64_t seed) const {
    std::unique_lock lock(*mutex);
    threads->insert(std::this_thread::get_id());
    // The first thread waits for a second, or it might do all the work before that has woken.
    for (int polls = 0; threads->size() < 2 && polls < 10'000; ++polls) {
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      lock.lock();
    }
    if (values[0] == 13) throw gw::Error("an unlucky tile");
    return gw::Bf16::encode(host, values, room, seed);
  }
};

}  // namespace

TEST_CASE("the bits of a step do not depend on its threads") {
  for (const int ranks : {1, 2}) {
    gw::run_threads(ranks, [](gw::AnyBackend& world) {
      for (const std::string spec :
           {"none", "quantize:4", "sign", "topk:0.01+fp16", "threshold:2.5", "dgc:0.01:0", "powersgd:2"}) {
        INFO(spec);
        const gw::AnyOptimizer optimizer =
            spec == "none" || spec == "sign" ? gw::AnyOptimizer(gw::Lamb{}) : gw::AdamW{};
        TypedModel<float, float> one, several;
        one.train(world, spec, optimizer, {.clip_norm = 1, .threads = 1});
        several.train(world, spec, optimizer, {.clip_norm = 1, .threads = 3 + world.rank()});
        CHECK(same_bits(one.w, several.w));
      }
    });
  }
}

TEST_CASE("several threads encode at once, and what one of them throws ends the step") {
  std::mutex mutex;
  std::set<std::thread::id> threads;
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    Model model({1 << 18});
    gw::GradientSync sync(world, model.params, gw::AnyCodec(WatchedCodec{{}, &mutex, &threads}),
                          {.threads = 2});
    CHECK(sync.average().applied);
    CHECK(threads.size() == 2);
    model.g[3 * gw::Host::tile_length] = 13;
    check_error([&] { sync.average(); }, {"an unlucky tile"});
    check_error<gw::InvalidArgument>(
        [&] { gw::GradientSync(world, model.params, gw::AnyCodec(gw::Dense{}), {.threads = -1}); },
        {"threads is -1"});
  });
}

TEST_CASE("a rank counts the cores that it may run on, within a container's limit") {
  using gw::detail::Cores;
  CHECK(Cores::of("a", "\t0-3,8,10-11", "max 100000 ").count == 7);
  CHECK(Cores::of("a", "0-63", "250000 100000").count == 2);
  CHECK(Cores::of("a", "0-63", "50000 100000").count == 1);
  CHECK(Cores::of("a", "5", "-1 100000").count == 1);
  CHECK(Cores::of("", "", "").count == std::max(1U, std::thread::hardware_concurrency()));
  CHECK(Cores::of("a", "0-3", "").id != Cores::of("b", "0-3", "").id);
  CHECK(Cores::of("a", "0-3", "").id != Cores::of("a", "4-7", "").id);
}

TEST_CASE("a selection that is fused with the residual keeps just what the selector would") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    constexpr std::size_t count = 100'003;
    const gw::TopK codec{0.003};
    Model model({count});
    gw::GradientSync sync(world, model.params, gw::AnyCodec(codec), {.feedback = false, .threads = 3});
    gw::Host host;
    std::size_t step = 0;
    // The cutoff rises, stays, falls and vanishes, and rounding makes ties.
    for (const float scale : {1.0f, 100.0f, 100.0f, 0.01f, 0.0f, 1.0f}) {
      Floats gradient = gradient_of(0, step++, count), expected(count);
      for (float& value : gradient) value = scale * std::round(8 * value);
      std::vector<std::byte> message(codec.max_bytes(count));
      message.resize(codec.encode(host, gradient, message, 0));
      codec.decode_add(host, message, 1, expected);
      model.set_gradient(gradient);
      const double norm = sync.average().grad_norm;
      CHECK((model.g == expected));
      CHECK(norm == doctest::Approx(norm_of({expected.begin(), expected.end()})));
    }
  });
}

TEST_CASE(
    "16-bit gradients travel as they are, and give the weights that float gradients of those values give") {
  for (const int ranks : {1, 2, 3}) {
    gw::run_threads(ranks, [&](gw::AnyBackend& world) {
      const double share = tiled_count * (ranks - 1.0) / ranks;
      for (const std::string spec : {"none", "fp16", "quantize:8", "topk:0.01"}) {
        for (const bool shard : {true, false}) {
          INFO(spec, shard ? ", sharded, " : ", ", ranks, " ranks");
          TypedModel<gw::BFloat16, float> wide;
          TypedModel<gw::BFloat16, gw::BFloat16> narrow;
          TypedModel<gw::BFloat16, gw::Half> other;
          wide.train(world, spec, gw::AdamW{.lr = 0.1f}, {.shard = shard});
          const std::uint64_t bytes = narrow.train(world, spec, gw::AdamW{.lr = 0.1f}, {.shard = shard});
          CHECK(std::ranges::equal(std::as_bytes(std::span(wide.w)), std::as_bytes(std::span(narrow.w))));
          if (spec != "none") continue;
          CHECK(std::abs(static_cast<double>(bytes) - (shard ? 4 : 6) * share) < 1000);

          // One rank's gradients have another type than the others'.
          TypedModel<gw::BFloat16, gw::BFloat16> usual;
          world.rank() == 0 ? other.train(world, spec, gw::AdamW{.lr = 0.1f}, {.shard = shard})
                            : usual.train(world, spec, gw::AdamW{.lr = 0.1f}, {.shard = shard});
          CHECK(std::ranges::equal(std::as_bytes(std::span(wide.w)),
                                   std::as_bytes(std::span(world.rank() == 0 ? other.w : usual.w))));
        }
      }
    });
  }
}
