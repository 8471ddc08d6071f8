// The mean, on every backend and through every codec.

#include "support/codecs.hpp"
#include "support/exchanges.hpp"
#include "support/model.hpp"

using namespace test;

namespace {

using Sync = gw::GradientSync<gw::AnyBackend, gw::AnyCodec>;

/// Buckets of one tensor and of several, with counts that no number of ranks divides.
const std::vector<std::size_t>& sizes() {
  static const std::vector<std::size_t> list{1, 3001, 0, 7, 300, 1200};
  return list;
}
constexpr gw::SyncOptions small_buckets{.bucket_bytes = 8000};

void with_every_codec(const std::function<void(gw::AnyBackend&, const gw::AnyCodec&)>& body,
                      const Worlds& worlds = {}) {
  on_every_backend(
      [&](gw::AnyBackend& world) {
        for (const std::string& spec : codecs_of_syncs()) {
          INFO(spec);
          body(world, gw::parse_codec(spec));
        }
      },
      worlds);
}

/// What a step may lose without feedback, for standard normal gradients.
double tolerance(const gw::AnyCodec& codec) {
  const std::string spec = codec.describe();
  if (spec == "fp16") return 0.005;
  if (spec == "bf16") return 0.04;
  if (spec == "quantize:8") return 0.08;
  if (spec == "quantize:4") return 1.4;
  return spec == "quantize:2" ? 10 : 1e-6;
}

}  // namespace

TEST_CASE("all ranks get the same mean, and its norm") {
  with_every_codec([](gw::AnyBackend& world, const gw::AnyCodec& codec) {
    Model model(sizes());
    Sync sync(world, model.params, codec, small_buckets);
    model.set_gradient(gradient_of(rank_of(world), 0, model.g.size()));
    const gw::StepResult result = sync.average();
    CHECK(result.applied);
    CHECK(result.samples == world.size());
    CHECK(result.grad_norm == doctest::Approx(norm_of({model.g.begin(), model.g.end()})).epsilon(1e-6));
    CHECK(same_on_all_ranks(world, model.g));
    CHECK(same_on_all_ranks(world, Doubles{result.grad_norm}));
    if (!codec.traits().feedback)
      CHECK(distance(model.g, mean_gradient(size_of(world), 0, model.g.size())) < tolerance(codec));
  });
}

TEST_CASE("with feedback nothing is lost, whatever samples, loss scales and pointers do") {
  with_every_codec([](gw::AnyBackend& world, const gw::AnyCodec& codec) {
    if (codec.traits().correction) return;  // It delivers velocities.
    Model model(sizes());
    const std::size_t count = model.g.size();
    Sync sync(world, model.params, codec, {.bucket_bytes = 8000, .feedback = true});
    Doubles put_in(count), delivered(count);
    std::array<Floats, 5> homes;  // All live on, so no address comes twice.
    for (std::size_t step = 0; step < 5; ++step) {
      const auto samples_of = [&](std::size_t rank) { return rank == 0 ? 4 : (rank + step) % 3; };
      const float loss_scale = std::ldexp(1.0f, 10 - static_cast<int>(step + rank_of(world)));
      Floats& moved = homes.at(step) = gradient_of(rank_of(world), step, count);
      std::ranges::transform(moved, moved.begin(), [&](float value) { return value * loss_scale; });
      for (std::size_t i = 0; i < sizes().size(); ++i)
        model.params.rebind({i}, model.weights(i), model.ranges[i].of(std::span(moved)));

      const gw::StepResult result =
          sync.average({.samples = samples_of(rank_of(world)), .loss_scale = loss_scale});
      for (std::size_t i = 0; i < count; ++i) delivered[i] += double{moved[i]};
      for (std::size_t rank = 0; rank < size_of(world); ++rank) {
        const Floats gradient = gradient_of(rank, step, count);
        const double share = static_cast<double>(samples_of(rank)) / static_cast<double>(result.samples);
        for (std::size_t i = 0; i < count; ++i) put_in[i] += share * double{gradient[i]};
      }
    }
    Floats residual = model.state(sync, "residual");
    world.all_reduce(residual, gw::Op::mean);
    for (std::size_t i = 0; i < count; ++i) delivered[i] += double{residual[i]};
    CHECK(distance(delivered, put_in) < 1e-4);
  });
}

TEST_CASE("one gradient, then zeros: all of it arrives in time") {
  with_every_codec(
      [](gw::AnyBackend& world, const gw::AnyCodec& codec) {
        if (!codec.traits().feedback || codec.traits().correction) return;
        Model model({400});
        Sync sync(world, model.params, codec);
        Doubles delivered(400);
        const int steps =
            codec.describe() == "sign" ? 3000 : 200;  // It takes a 256th of a lone value a step.
        for (int step = 0; step < steps; ++step) {
          step == 0 ? model.set_gradient(gradient_of(rank_of(world), 0, 400)) : model.fill_gradient(0);
          sync.average();
          for (std::size_t i = 0; i < 400; ++i) delivered[i] += double{model.g[i]};
        }
        const bool holds_back = codec.describe().find("threshold:0.5") != std::string::npos;
        CHECK(distance(delivered, mean_gradient(size_of(world), 0, 400)) < (holds_back ? 0.5 : 1e-4));
      },
      {.sizes = {1, 3}});
}

TEST_CASE("over 2,000 steps of zeros, no residual or velocity ends as slow subnormals") {
  with_every_codec(
      [](gw::AnyBackend& world, const gw::AnyCodec& codec) {
        Model model({400, 7});
        Sync sync(world, model.params, codec, {.feedback = true, .dense_below = 8});
        for (int step = 0; step < 2000; ++step) {
          step == 0 ? model.set_gradient(normal(407, 1)) : model.fill_gradient(0);
          sync.average();
        }
        CHECK(count_subnormals(model.state(sync, "residual")) +
                  count_subnormals(model.state(sync, "velocity")) ==
              0);
      },
      {.sizes = {1}, .built_in_only = true, .over_tcp = false});
}

TEST_CASE("the inputs that have broken other libraries give their means") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const Exchange& exchange : known_exchanges(rank_of(world))) {
          INFO(exchange.spec, " of ", exchange.gradient[0]);
          Model model({exchange.gradient.size()});
          Sync sync(world, model.params, gw::parse_codec(exchange.spec));
          model.set_gradient(exchange.gradient);
          CHECK(sync.average({.samples = exchange.samples}).applied);
          CHECK(exchange.gives(model.g));
        }
      },
      {.sizes = {4}});
}

TEST_CASE("constants come through: sums do not overflow the wire type, and scales do not divide by zero") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const std::string spec :
             {"none", "fp16", "quantize:8", "quantize:4", "quantize:2", "topk:1", "threshold:1+fp16"}) {
          Model model({1000, 600'000 / size_of(world)});
          Sync sync(world, model.params, gw::parse_codec(spec));
          for (const float value : {30'000.0f, 100.0f, 3.5f, 0.0f, 0x1.8p127f}) {
            INFO(spec, " of ", value);
            model.fill_gradient(value);
            CHECK(sync.average().applied);
            CHECK(distance(model.g, Floats(model.g.size(), value)) <= 1e-6 * double{value});
          }
        }
      },
      {.sizes = {1, 4}});
}

TEST_CASE("when nothing reaches the threshold, the step ends and the residual keeps it all") {
  on_every_backend([](gw::AnyBackend& world) {
    Model model({50});
    gw::GradientSync sync(world, model.params, gw::Threshold{.tau = 1});
    model.fill_gradient(0.25f);
    CHECK(sync.average().applied);
    CHECK(model.g == Floats(50, 0));
    CHECK(model.state(sync, "residual") == Floats(50, 0.25f));

    model.fill_gradient(world.rank() == 0 ? 0.75f : 0);
    sync.average();
    CHECK(distance(model.g, Doubles(50, 1.0 / world.size())) < 1e-7);
    CHECK(model.state(sync, "residual") == Floats(50, world.rank() == 0 ? 0 : 0.25f));
  });
}

TEST_CASE("an inf or NaN on one rank fills all gradients with NaN, and changes no residual") {
  with_every_codec(
      [](gw::AnyBackend& world, const gw::AnyCodec& codec) {
        Model model(sizes());
        Sync sync(world, model.params, codec, small_buckets);
        model.set_gradient(gradient_of(rank_of(world), 0, model.g.size()));
        sync.average();
        const auto before = all_state(sync);
        for (const std::size_t place : {std::size_t{0}, std::size_t{2000}, model.g.size() - 1}) {
          model.fill_gradient(1);
          if (world.rank() == world.size() - 1) model.g[place] = place == 0 ? infinity() : nan();
          const gw::StepResult result = sync.average();
          CHECK(!result.applied);
          CHECK(!gw::detail::is_finite(result.grad_norm));
          CHECK(std::ranges::all_of(model.g, is_nan));
          CHECK(all_state(sync) == before);
        }
      },
      {.sizes = {1, 3}});
}

TEST_CASE(
    "one rank's skip, or no samples at all, changes no state, and leaves the same gradients on all ranks") {
  with_every_codec(
      [](gw::AnyBackend& world, const gw::AnyCodec& codec) {
        Model model({100});
        Sync sync(world, model.params, codec);
        const auto before = all_state(sync);
        model.fill_gradient(0.25f);
        CHECK(!sync.average({.skip = world.rank() == 1}).applied);
        CHECK(std::ranges::all_of(model.g, is_nan));
        CHECK(!sync.average({.samples = 0}).applied);
        CHECK(same_bits(model.g, Floats(100, 0)));
        CHECK(all_state(sync) == before);
      },
      {.sizes = {3}});
}

TEST_CASE("clipping scales the mean to the limit, and reports the norm before") {
  on_every_backend([](gw::AnyBackend& world) {
    Model model(sizes());
    gw::GradientSync sync(world, model.params, gw::Dense{}, {.clip_norm = 2, .bucket_bytes = 8000});
    Doubles mean = mean_gradient(size_of(world), 0, model.g.size());
    const double norm = norm_of(mean);
    for (double& value : mean) value *= 2 / norm;
    model.set_gradient(gradient_of(rank_of(world), 0, model.g.size()));
    CHECK(sync.average().grad_norm == doctest::Approx(norm).epsilon(1e-6));
    CHECK(distance(model.g, mean) < 1e-7);
    model.fill_gradient(0.01f);
    sync.average();
    CHECK(distance(model.g, Floats(model.g.size(), 0.01f)) < 1e-8);
  });
}

TEST_CASE("stochastic rounding differs by rank, step and seed, and repeats for one seed") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const auto two_steps = [&](int seed) {
          Model model({256});
          gw::GradientSync sync(world, model.params, gw::Quantize<2>{}, {.seed = seed, .feedback = true});
          std::array<Floats, 2> means;
          for (Floats& mean : means) {
            model.fill_gradient(0.5f);
            model.g[0] = 1;
            sync.average();
            mean = model.g;
            const Floats residual = model.state(sync, "residual");
            CHECK(same_on_all_ranks(world, residual) == (world.rank() == 0));
            sync.visit_state([](const gw::State& state) {
              if (state.name == "residual") gw::Host::zero(state.values.bytes());
            });
          }
          return means;
        };
        const auto means = two_steps(1);
        CHECK(means[0] != means[1]);
        CHECK(means == two_steps(1));
        CHECK(means != two_steps(2));
      },
      {.sizes = {3}});
}

TEST_CASE("every backend sends the bytes of the formulas") {
  on_every_backend([](gw::AnyBackend& world) {
    const std::size_t ranks = size_of(world), count = 256 * 84 * 5, control = 80 * (ranks - 1);
    const auto bytes_of_a_step = [&](const char* spec) {
      Model model({count});
      Sync sync(world, model.params, gw::parse_codec(spec));
      model.set_gradient(gradient_of(rank_of(world), 0, count));
      return sync.average().bytes_sent;
    };
    CHECK(bytes_of_a_step("none") == 2 * 4 * count * (ranks - 1) / ranks + control);
    CHECK(bytes_of_a_step("quantize:4") == 2 * (count / 2 + count / 64) * (ranks - 1) / ranks + control);
    CHECK(bytes_of_a_step("topk:0.01") == gw::TopK{0.01}.max_bytes(count) * (ranks - 1) + control);
  });
}

TEST_CASE("several syncs and the caller's collectives share a world, from two threads too") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Model first({5000}), second({3000});
        gw::GradientSync one(world, first.params);
        gw::GradientSync other(world, second.params, gw::Bf16{});
        const auto run = [&](auto& sync, Model<>& model, float unit) {
          for (int step = 1; step <= 20; ++step) {
            model.fill_gradient(unit * static_cast<float>(step * world.rank()));
            sync.average();
            CHECK(model.g.back() == doctest::Approx(unit * static_cast<float>(step)));
          }
        };
        std::thread background([&] { run(other, second, -1); });
        run(one, first, 2);
        world.barrier();
        background.join();
      },
      {.sizes = {3}});
}

TEST_CASE("a residual that outgrows a 16-bit gradient stays finite, and still arrives") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        std::vector<gw::Half> w(4), g(4);
        gw::Parameters params;
        params.add("w", w, g);
        gw::GradientSync sync(world, params, gw::TopK{.ratio = 0.25});
        Doubles delivered(4);
        for (int step = 0; step < 20; ++step) {
          std::ranges::fill(g, gw::Half(step < 4 ? 32'768.0f : 0.0f));
          CHECK(sync.average().applied);
          for (std::size_t i = 0; i < 4; ++i) delivered[i] += double{float{g[i]}};
        }
        CHECK(distance(delivered, Doubles(4, 4 * 32'768)) <= 32);
      },
      {.sizes = {1, 2}});
}

TEST_CASE("a sync and its Parameters can be moved, and options need no codec") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        Floats w(4), g(4, 3), late(4, 4);
        auto first = std::make_unique<gw::Parameters<>>();
        const gw::Slot slot = first->add("w", w, g);
        gw::GradientSync made(world, *first, {.clip_norm = 2});
        gw::Parameters params = *first;
        first.reset();
        auto sync = std::move(made);
        params.rebind(slot, w, late);
        CHECK(sync.average().grad_norm == doctest::Approx(8));
        CHECK(distance(late, Floats(4, 1)) < 1e-6);
      },
      {.sizes = {2}});
}

TEST_CASE("gradients give the same bits whether they lie end to end or apart") {
  with_every_codec(
      [](gw::AnyBackend& world, const gw::AnyCodec& codec) {
        Model flat(sizes()), scattered(sizes());
        flat.set_gradient(gradient_of(rank_of(world), 0, flat.g.size()));
        std::vector<Floats> apart(sizes().size());
        for (std::size_t i = 0; i < apart.size(); ++i) {
          apart[i].assign(flat.gradient(i).begin(), flat.gradient(i).end());
          scattered.params.rebind({i}, scattered.weights(i), apart[i]);
        }
        Sync(world, flat.params, codec, small_buckets).average();
        Sync(world, scattered.params, codec, small_buckets).average();
        for (std::size_t i = 0; i < apart.size(); ++i) CHECK(std::ranges::equal(apart[i], flat.gradient(i)));
      },
      {.sizes = {3}, .built_in_only = true, .over_tcp = false});
}
