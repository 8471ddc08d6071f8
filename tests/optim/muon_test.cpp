// Muon against its oracles, and what the step promises to any optimizer that takes matrices whole.

#include <gradwire/muon.hpp>

#include "optim/torch_values.hpp"
#include "support/files.hpp"
#include "support/strategies.hpp"

using test::AnyStep;
using test::Doubles;
using test::Floats;

namespace {

static_assert(gw::MatrixOptimizer<gw::Muon> && gw::MatrixOptimizer<gw::Muon, double> &&
              !gw::MatrixOptimizer<gw::AdamW>);

/// Of an m x k and a k x n matrix. With `turned`, the second is given as n x k.
Doubles product(const Doubles& a, const Doubles& b, std::size_t m, bool turned = false) {
  const std::size_t k = a.size() / m, n = b.size() / k;
  Doubles c(m * n);
  for (std::size_t i = 0; i < c.size(); ++i) {
    for (std::size_t l = 0; l < k; ++l) c[i] += a[i / n * k + l] * b[turned ? i % n * k + l : l * n + i % n];
  }
  return c;
}

/// Muon as its paper writes it, in double. A tall matrix needs no transposing here.
struct PlainMuon {
  gw::Muon settings;
  std::size_t rows;
  Doubles weights, momentum = Doubles(weights.size());

  void step(const Floats& gradient) {
    const double mu = settings.momentum, lr = settings.lr;
    Doubles x(weights.size());
    for (std::size_t i = 0; i < x.size(); ++i) {
      momentum[i] = mu * momentum[i] + (1 - mu) * double{gradient[i]};
      x[i] = settings.nesterov ? (1 - mu) * double{gradient[i]} + mu * momentum[i] : momentum[i];
    }
    const double norm = std::max(test::norm_of(x), 1e-7);
    for (double& value : x) value /= norm;
    for (int iteration = 0; iteration < settings.ns_steps; ++iteration) {
      const Doubles gram = product(x, x, rows, true), once = product(gram, x, rows),
                    twice = product(gram, once, rows);
      for (std::size_t i = 0; i < x.size(); ++i) x[i] = 3.4445 * x[i] - 4.775 * once[i] + 2.0315 * twice[i];
    }
    const auto r = static_cast<double>(rows), c = static_cast<double>(x.size()) / r;
    const double scale = settings.adjust_lr_fn == gw::Muon::AdjustLr::original
                             ? std::sqrt(std::max(1.0, r / c))
                             : 0.2 * std::sqrt(std::max(r, c));
    for (std::size_t i = 0; i < x.size(); ++i)
      weights[i] = weights[i] * (1 - lr * double{settings.weight_decay}) - lr * scale * x[i];
  }
};

/// Tensors of any shapes and options, end to end.
template <class E = float>
struct Shaped {
  std::vector<E> w, g;
  gw::Parameters<> params;

  explicit Shaped(const std::vector<std::pair<gw::Shape, gw::TensorOptions>>& tensors) {
    for (const auto& tensor : tensors) w.resize(w.size() + gw::detail::element_count(tensor.first).value());
    g.resize(w.size());
    std::size_t at = 0;
    for (const auto& [shape, options] : tensors) {
      const std::size_t count = gw::detail::element_count(shape).value();
      params.add(gw::detail::text("t", params.tensors().size()), std::span(w).subspan(at, count),
                 std::span(g).subspan(at, count), shape, options);
      at += count;
    }
  }

  void set_gradient(const Floats& values) {
    std::ranges::transform(values, g.begin(), [](float x) { return E(x); });
  }
  [[nodiscard]] Floats weights() const { return {w.begin(), w.end()}; }
};

const std::vector<std::pair<gw::Shape, gw::TensorOptions>> small_transformer{
    {{50, 8}, {.role = gw::Role::embedding}},
    {{24, 8}, {}},
    {{8}, {}},
    {{8, 8}, {}},
    {{32, 8}, {.lr_scale = 2}},
    {{8, 32}, {.decay = false}},
    {{5, 3, 3, 3}, {}},
    {{4, 4}, {.frozen = true}},
    {{130, 140}, {}}};

/// Plain descent on whole matrices. `error` stands for a BLAS that rounds its own way.
struct MatrixDescent {
  float lr = 1, error = 0, inertia = 0;
  static constexpr std::array state{"velocity"};

  [[nodiscard]] gw::Sgd others() const { return {.lr = lr}; }
  void update_matrix(gw::Host& /*host*/, const gw::Step& step, gw::Matrix<float> weights,
                     gw::Matrix<float> gradient, gw::Matrix<float> velocity) const {
    for (std::size_t i = 0; i < weights.values().size(); ++i) {
      velocity.data[i] = inertia * velocity.data[i] + gradient.data[i];
      weights.data[i] -= step.lr * velocity.data[i] * (1 + error);
    }
  }
};

}  // namespace

TEST_CASE(
    "Muon follows a loop in double, on wide, tall and square matrices, kernels, and gradients of low rank") {
  const std::array variants{
      gw::Muon{.lr = 0.1f},
      gw::Muon{
          .lr = 0.1f, .nesterov = false, .ns_steps = 7, .adjust_lr_fn = gw::Muon::AdjustLr::match_rms_adamw}};
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    for (const gw::Shape& shape :
         {gw::Shape{2, 2}, {12, 50}, {50, 12}, {20, 20}, {21, 30}, {6, 3, 3, 3}, {200, 130}}) {
      for (const gw::Muon& muon : variants) {
        INFO(gw::detail::describe(shape), ", ", muon.ns_steps, " iterations");
        Shaped model({{shape, {}}});
        std::ranges::copy(test::normal(model.w.size(), 1), model.w.begin());
        PlainMuon plain{muon, static_cast<std::size_t>(shape.extents()[0]), {model.w.begin(), model.w.end()}};
        AnyStep dp(world, model.params, gw::Dense{}, muon);
        for (std::size_t step = 0; step < 6; ++step) {
          const Floats gradient = step < 2 ? Floats(model.w.size(), static_cast<float>(step))
                                           : test::normal(model.w.size(), step);
          model.set_gradient(gradient);
          plain.step(gradient);
          dp.step();
          CHECK(test::distance(model.w, plain.weights) < (muon.ns_steps == 5 ? 1e-5 : 1e-4));
        }
      }
    }
  });
}

TEST_CASE("Muon agrees with torch.optim.Muon as far as its bfloat16 goes") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const std::array<std::tuple<std::string, gw::Shape, gw::Muon>, 2> cases{
        {{"wide", {4, 9}, {}},
         {"tall",
          {9, 4},
          {.lr = 0.02f,
           .momentum = 0.8f,
           .nesterov = false,
           .adjust_lr_fn = gw::Muon::AdjustLr::match_rms_adamw}}}};
    for (const auto& [name, shape, muon] : cases) {
      Shaped model({{shape, {}}});
      AnyStep dp(world, model.params, gw::Dense{}, muon);
      for (std::size_t t = 1; t <= 20; ++t) {
        for (std::size_t i = 0; i < model.g.size(); ++i)
          model.g[i] = (static_cast<float>((37 * i * i + 101 * t + 13 * i * t) % 201) - 100) / 128;
        dp.step();
      }
      const Doubles& theirs = torch_values::muon.at(name);
      CHECK(test::distance(model.w, theirs) < 0.02 * test::distance(theirs, Doubles(theirs.size())));
    }
  });
}

TEST_CASE("Muon leaves vectors, embeddings and heads to an AdamW that follows its rate") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    const std::vector<std::pair<gw::Shape, gw::TensorOptions>> tensors{
        {{7}, {}},
        {{1, 1, 9}, {}},
        {{9, 1}, {}},
        {{6, 5}, {.role = gw::Role::embedding}},
        {{6, 5}, {.decay = false, .role = gw::Role::head}}};
    Shaped ours(tensors), plain(tensors);
    AnyStep muon(world, ours.params, gw::Dense{}, gw::Muon{.adamw = {.lr_scale = 0.5f}});
    AnyStep adam(world, plain.params, gw::Dense{}, gw::AdamW{.betas = {0.9f, 0.95f}, .weight_decay = 0.1f});
    for (std::size_t step = 0; step < 4; ++step) {
      adam.optimizer().lr = (muon.optimizer().lr = 0.25f / static_cast<float>(step + 1)) / 2;
      for (auto* model : {&ours, &plain})
        model->set_gradient(test::gradient_of(test::rank_of(world), step, ours.g.size()));
      muon.step();
      adam.step();
    }
    CHECK(test::same_bits(ours.w, plain.w));
  });
}

TEST_CASE_TEMPLATE("each dense matrix has one owner, and the bits are those of ranks that all update it", E,
                   float, gw::BFloat16) {
  test::on_every_backend([](gw::AnyBackend& world) {
    for (const int bucket_bytes : {1000, 4 << 20}) {
      Shaped<E> owned(small_transformer), shared(small_transformer);
      const gw::Muon muon{.lr = 0.1f};
      AnyStep by_owner(world, owned.params, gw::Dense{}, muon,
                       {.clip_norm = 20, .bucket_bytes = bucket_bytes});
      AnyStep by_all(world, shared.params, gw::Dense{}, muon,
                     {.clip_norm = 20, .bucket_bytes = bucket_bytes, .shard = false});
      for (std::size_t step = 0; step < 3; ++step) {
        Floats gradient = test::gradient_of(test::rank_of(world), step, owned.g.size());
        if (step == 1 && world.rank() == 0) gradient[500] = test::nan();
        for (auto* model : {&owned, &shared}) model->set_gradient(gradient);
        CHECK(by_owner.step().applied == (step != 1));
        by_all.step();
      }
      CHECK(test::same_bits(owned.weights(), shared.weights()));
      CHECK(test::same_on_all_ranks(world, owned.weights()));
      int own = 0;
      by_owner.visit_state([&](const gw::State& state) { own += state.name == "momentum" ? 1 : 0; });
      std::array matrices_and_owners{own, own > 0 ? 1 : 0};
      world.all_reduce(matrices_and_owners);
      CHECK(matrices_and_owners == std::array{6, std::min(world.size(), 6)});
    }
  });
}

TEST_CASE("an optimizer of whole matrices gets the mean that any other does, from every kind of exchange") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        for (const char* spec : {"none", "quantize:8", "topk:0.02", "topk:0.5", "powersgd:2"}) {
          INFO(std::string(spec));
          Shaped whole(small_transformer), by_element(small_transformer);
          AnyStep ours(world, whole.params, gw::parse_codec(spec), MatrixDescent{}, {.clip_norm = 20});
          AnyStep plain(world, by_element.params, gw::parse_codec(spec), gw::Sgd{.lr = 1}, {.clip_norm = 20});
          for (auto* model : {&whole, &by_element})
            model->params.rebind({3}, model->params[{3}].weights.as<float>(), {});
          for (std::size_t step = 0; step < 3; ++step) {
            for (auto* model : {&whole, &by_element})
              model->set_gradient(test::gradient_of(test::rank_of(world), step, whole.g.size()));
            if (step == 2) ours.begin();
            ours.step();
            plain.step();
          }
          CHECK(test::distance(whole.w, by_element.w) < 1e-6);
          CHECK(test::same_on_all_ranks(world, whole.w));
        }
      },
      test::of_size(3));
}

TEST_CASE("Muon resumes on any number of ranks") {
  const test::Folder folder;
  const auto run = [&](int ranks, std::size_t first, std::size_t end) {
    Floats weights;
    gw::run_threads(ranks, [&](gw::AnyBackend& world) {
      Shaped model(small_transformer);
      AnyStep dp(world, model.params, gw::Dense{}, gw::Muon{.lr = 0.1f});
      if (first > 0) gw::load(folder / "run", dp);
      for (std::size_t step = first; step < end; ++step) {
        model.set_gradient(test::normal(model.g.size(), step));
        dp.step();
      }
      if (first == 0) gw::save(folder / "run", dp);
      if (world.rank() == 0) weights = model.w;
    });
    return weights;
  };
  const Floats unbroken = run(2, 0, 4);
  run(2, 0, 2);
  CHECK(test::same_bits(run(2, 2, 4), unbroken));
  for (const int ranks : {1, 4}) CHECK(test::distance(run(ranks, 2, 4), unbroken) < 1e-5);
}

TEST_CASE(
    "ranks whose products round differently may own matrices or step alone, and may not share a codec's "
    "mean") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Shaped model(small_transformer);
    const MatrixDescent own_blas{.error = world.rank() == 0 ? 0 : 1e-7f};
    AnyStep dense(world, model.params, gw::Dense{}, own_blas);
    test::AnyLocal local(world, model.params, gw::TwoBit{}, own_blas, gw::Sgd{.lr = 1}, {.period = 1});
    for (std::size_t step = 0; step < 4; ++step) {
      model.set_gradient(test::gradient_of(test::rank_of(world), step, model.g.size()));
      CHECK((step < 2 ? dense.step() : local.step()).applied);
      CHECK(test::same_on_all_ranks(world, model.w));
    }
    test::check_error<gw::Mismatch>(
        [&] { test::AnyLocal(world, model.params, gw::Dense{}, own_blas, gw::Sgd{}, {.warm_up_steps = 1}); },
        {"BLAS"});
    test::check_error<gw::Mismatch>([&] { AnyStep(world, model.params, gw::Fp16{}, own_blas); },
                                    {"ranks 0 and 1", "BLAS"});
  });
}

TEST_CASE("what cannot work with whole matrices is refused") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    Shaped model(small_transformer);
    const auto refuses = [](gw::detail::FunctionRef<void()> action, const char* words) {
      test::check_error<gw::InvalidArgument>(action, {words});
    };
    refuses([&] { test::AnyServer(world, model.params, gw::Dense{}, gw::Muon{}); }, "needs whole matrices");
    refuses([&] { AnyStep(world, model.params, gw::Dgc{}, MatrixDescent{.inertia = 0.5f}); },
            "would add its own");
    refuses([] { gw::AnyOptimizer(gw::Muon{.ns_steps = -1}); }, "ns_steps is -1");
    refuses([] { gw::AnyOptimizer(gw::Muon{.adamw = {.betas = {1, 0}}}); }, "betas[0] is 1");
    CHECK(AnyStep(world, model.params, gw::Dgc{}, gw::Muon{}).step().applied);
    AnyStep dp(world, model.params, gw::Dense{}, gw::AdamW{});
    dp.optimizer() = gw::Muon{};
    refuses([&] { dp.step(); }, "Muon cannot take the place of AdamW");
    AnyStep unequal(world, model.params, gw::Dense{}, gw::Muon{.ns_steps = 4 + world.rank()});
    test::check_error<gw::Mismatch>([&] { unequal.step(); }, {"disagree on the optimizer"});
    const gw::AnyOptimizer either = world.rank() == 0 ? gw::AnyOptimizer(gw::Muon{}) : gw::AdamW{};
    test::check_error<gw::Mismatch>([&] { AnyStep(world, model.params, gw::Dense{}, either); },
                                    {"takes whole matrices"});
  });
}
