#include <gradwire/optim/adaptive.hpp>
#include <gradwire/optim/any_optimizer.hpp>
#include <gradwire/optim/layerwise.hpp>
#include <gradwire/optim/probe.hpp>
#include <gradwire/optim/sgd.hpp>
#include <gradwire/optim/sign_descent.hpp>

#include "optim/torch_values.hpp"
#include "support/checks.hpp"

using gw::detail::fingerprint;
using test::check_error;

namespace {

static_assert(gw::Optimizer<gw::Sgd> && gw::Optimizer<gw::AdamW> && gw::Optimizer<gw::AnyOptimizer>);
static_assert(!gw::Optimizer<gw::Step>, "a rate alone is not enough");

/// One element in double, stepped as torch.optim's documentation or the paper says.
struct Reference {
  double w = 0, m = 0, v = 0, largest_v = 0;

  void step(const gw::Sgd& o, double g, int t) {
    const double momentum = o.momentum;
    g += double{o.weight_decay} * w;
    if (momentum != 0) {
      m = t == 1 ? g : momentum * m + (1 - double{o.dampening}) * g;
      g = o.nesterov ? g + momentum * m : m;
    }
    w -= double{o.lr} * g;
  }

  void step(const gw::Lion& o, double g, int /*t*/) {
    const double lr = o.lr, beta1 = o.betas[0], beta2 = o.betas[1];
    w = w * (1 - lr * double{o.weight_decay}) - lr * gw::sign(beta1 * m + (1 - beta1) * g);
    m = beta2 * m + (1 - beta2) * g;
  }

  void step(const gw::Signum& o, double g, int /*t*/) {
    const double lr = o.lr, momentum = o.momentum, decay = o.weight_decay;
    m = momentum == 0 ? g : momentum * m + (1 - momentum) * (g + decay * w);
    w = (1 - lr * (double{o.decoupled_decay} + (momentum == 0 ? decay : 0))) * w - lr * gw::sign(m);
  }

  template <class O>
  void step(const O& o, double g, int t) {
    const double lr = o.lr, beta1 = o.betas[0], beta2 = o.betas[1], decay = o.weight_decay;
    std::same_as<O, gw::AdamW> ? w *= 1 - lr* decay : g += decay * w;
    m = beta1 * m + (1 - beta1) * g;
    v = beta2 * v + (1 - beta2) * g * g;
    largest_v = std::max(largest_v, v);
    const double spread = std::sqrt((o.amsgrad ? largest_v : v) / (1 - std::pow(beta2, t)));
    w -= lr * m / (1 - std::pow(beta1, t)) / (spread + double{o.eps});
  }
};

constexpr std::size_t count = 37;

template <class T>
struct Arrays {
  std::vector<T> w = converted(test::normal(count, 0));
  std::array<std::vector<T>, 3> states{std::vector<T>(count), std::vector<T>(count), std::vector<T>(count)};

  static std::vector<T> converted(const test::Floats& values) { return {values.begin(), values.end()}; }

  template <class O>
  void step(const O& optimizer, const test::Floats& gradient, int t, gw::Isa isa,
            gw::TensorOptions options = {}) {
    const std::vector<T> g = converted(gradient);
    const std::array ranges{gw::detail::UpdateRange<T>{w, g, 0, t, options}};
    const std::array<std::span<T>, 3> spans{states[0], states[1], states[2]};
    const auto& updater = gw::detail::updater(optimizer);
    const gw::detail::Verdict apply;
    updater.update(gw::Host(isa),
                   gw::detail::UpdateJob<T>{
                       ranges, std::span(spans).first(updater.layout().state_names.size()), &apply});
  }
};

template <class T, class O>
void check_against_reference(const O& optimizer) {
  for (const gw::Isa isa : test::instruction_sets()) {
    Arrays<T> arrays;
    std::vector<Reference> references(count);
    for (std::size_t i = 0; i < count; ++i) references[i].w = static_cast<double>(arrays.w[i]);
    for (int t = 1; t <= 100; ++t) {
      const test::Floats gradient = test::normal(count, static_cast<std::uint64_t>(t), t < 10 ? 1 : 0.1f);
      arrays.step(optimizer, gradient, t, isa);
      for (std::size_t i = 0; i < count; ++i) references[i].step(optimizer, double{gradient[i]}, t);
    }
    test::Doubles expected;
    for (const Reference& reference : references) expected.push_back(reference.w);
    CHECK(test::distance(arrays.w, expected) < (sizeof(T) == 4 ? 1e-5 : 1e-12));
  }
}

}  // namespace

TEST_CASE_TEMPLATE("optimizers follow their formulas over 100 steps", T, float, double) {
  check_against_reference<T>(gw::Sgd{.lr = 0.1f, .weight_decay = 0.01f});
  check_against_reference<T>(gw::Sgd{.lr = 0.05f, .momentum = 0.9f});
  check_against_reference<T>(
      gw::Sgd{.lr = 0.05f, .momentum = 0.9f, .dampening = 0.5f, .weight_decay = 0.01f});
  check_against_reference<T>(gw::Sgd{.lr = 0.05f, .momentum = 0.9f, .nesterov = true});
  check_against_reference<T>(gw::Adam{});
  check_against_reference<T>(
      gw::Adam{.lr = 0.01f, .betas = {0.8f, 0.9f}, .eps = 1e-2f, .weight_decay = 0.1f});
  check_against_reference<T>(gw::AdamW{.lr = 0.01f});
  check_against_reference<T>(
      gw::AdamW{.lr = 0.01f, .betas = {0.9f, 0.9f}, .weight_decay = 0.1f, .amsgrad = true});
}

TEST_CASE("Lion and Signum follow their formulas, and a zero moves nothing") {
  check_against_reference<float>(gw::Lion{.lr = 0.01f, .weight_decay = 0.1f});
  check_against_reference<float>(gw::Signum{.weight_decay = 0.01f, .decoupled_decay = 0.1f});
  check_against_reference<float>(gw::Signum{.momentum = 0, .weight_decay = 0.2f, .decoupled_decay = 0.1f});
  Arrays<float> arrays;
  arrays.step(gw::Lion{}, test::Floats(count), 1, gw::best_isa());
  arrays.step(gw::Signum{.weight_decay = 1, .decoupled_decay = 1}, test::Floats(count), 1, gw::best_isa(),
              {.decay = false});
  CHECK(arrays.w == Arrays<float>().w);
}

TEST_CASE("optimizers match PyTorch's own results within 1e-5, after 1, 10 and 100 steps") {
  const std::map<std::string, gw::AnyOptimizer> optimizers{
      {"sgd", gw::Sgd{.lr = 0.05f, .momentum = 0.9f, .dampening = 0.25f, .weight_decay = 0.01f}},
      {"nesterov", gw::Sgd{.lr = 0.05f, .momentum = 0.9f, .nesterov = true}},
      {"adam", gw::Adam{.lr = 0.01f, .weight_decay = 0.1f, .amsgrad = true}},
      {"adamw", gw::AdamW{}},
      {"rmsprop", gw::RmsProp{}},
      {"rmsprop with momentum",
       gw::RmsProp{.alpha = 0.9f, .eps = 1e-3f, .weight_decay = 0.1f, .momentum = 0.5f}},
      {"rmsprop centered", gw::RmsProp{.centered = true}},
      {"nadam", gw::NAdam{}},
      {"nadam with decay", gw::NAdam{.lr = 0.01f, .weight_decay = 0.1f, .momentum_decay = 0.5f}},
      {"nadam decoupled",
       gw::NAdam{.betas = {0.99f, 0.9f}, .weight_decay = 0.5f, .decoupled_weight_decay = true}},
      {"adagrad", gw::Adagrad{}},
      {"adagrad with all", gw::Adagrad{0.1f, 0.05f, 0.1f, 0.5f, 1e-2f}}};
  REQUIRE(optimizers.size() == torch_values::weights.size());
  for (const auto& entry : optimizers) {
    for (const gw::Isa isa : test::instruction_sets()) {
      Arrays<float> arrays;
      test::Floats gradient(count), found;
      for (int i = 0; i < 5; ++i)
        arrays.w[static_cast<std::size_t>(i)] = static_cast<float>(i * 53 % 41 - 20) / 16;
      for (int t = 1; t <= 100; ++t) {
        for (int i = 0; i < 5; ++i)
          gradient[static_cast<std::size_t>(i)] =
              static_cast<float>((37 * i + 101 * t + 13 * i * t) % 201 - 100) / (t < 10 ? 128.0f : 1024.0f);
        arrays.step(entry.second, gradient, t, isa);
        if (t == 1 || t == 10 || t == 100) found.insert(found.end(), arrays.w.begin(), arrays.w.begin() + 5);
      }
      CHECK_MESSAGE(test::distance(found, torch_values::weights.at(entry.first)) < 1e-5, entry.first);
    }
  }
}

TEST_CASE("centered RmsProp stays finite on a constant gradient, whose variance is all rounding") {
  Arrays<float> arrays;
  for (int t = 1; t <= 300; ++t)
    arrays.step(gw::RmsProp{.alpha = 0.7f, .centered = true}, test::normal(count, 1), t, gw::best_isa());
  CHECK(std::ranges::none_of(arrays.w, test::is_nan));
}

TEST_CASE("an AnyOptimizer's momentum and decay can change, where it has them") {
  Arrays<float> plain, changed;
  gw::AnyOptimizer erased = gw::Sgd{};
  erased.momentum = 0.5f;
  erased.weight_decay = 0.25f;
  for (int t = 1; t <= 2; ++t) {
    plain.step(gw::Sgd{.momentum = 0.5f, .weight_decay = 0.25f}, test::normal(count, 1), t, gw::best_isa());
    changed.step(erased, test::normal(count, 1), t, gw::best_isa());
  }
  CHECK(test::same_bits(plain.w, changed.w));
  CHECK(gw::AnyOptimizer(gw::Adam{}).momentum == 0.9f);
  erased = gw::Adagrad{};
  CHECK(!erased.momentum);
  erased.momentum = 0.5f;
  check_error<gw::InvalidArgument>([&] { erased.validate(); }, {"no momentum"});
}

TEST_CASE("defaults are those of torch.optim") {
  CHECK((gw::Sgd{}.lr == 1e-3f && gw::Sgd{}.momentum == 0 && gw::Sgd{}.weight_decay == 0));
  CHECK((gw::Adam{}.lr == 1e-3f && gw::Adam{}.betas == std::array{0.9f, 0.999f} && gw::Adam{}.eps == 1e-8f));
  CHECK((gw::Adam{}.weight_decay == 0 && gw::AdamW{}.weight_decay == 0.01f));
}

TEST_CASE("a tensor's options scale the rate and turn off decay, in AnyOptimizer too") {
  Arrays<float> plain, optioned;
  gw::AnyOptimizer erased = gw::AdamW{.weight_decay = 0.5f};
  erased.lr = 0.5f;
  plain.step(gw::AdamW{.lr = 0.125f, .weight_decay = 0}, test::normal(count, 1), 1, gw::best_isa());
  optioned.step(erased, test::normal(count, 1), 1, gw::best_isa(), {.lr_scale = 0.25f, .decay = false});
  CHECK(test::same_bits(plain.w, optioned.w));
}

TEST_CASE("moments that decay for 2000 steps end as zeros, not as slow subnormals") {
  for (const gw::Isa isa : test::instruction_sets()) {
    Arrays<float> arrays;
    const gw::Adam adam{.betas = {0.9f, 0.9f}};
    for (int t = 1; t <= 2000; ++t) arrays.step(adam, test::Floats(count, t == 1 ? 1 : 0), t, isa);
    CHECK(test::same_bits(arrays.states[0], test::Floats(count, 0)));
    CHECK(test::same_bits(arrays.states[1], test::Floats(count, 0)));
  }
  const volatile float tiny = 1e-38f;
  CHECK_MESSAGE((gw::to_bits(tiny * 0.25f) != 0) == test::has_subnormals,
                "the caller's own arithmetic is as it was");
}

TEST_CASE("the fingerprint changes with every setting") {
  const gw::Isa isa = gw::best_isa();
  std::vector<std::uint64_t> prints;
  for (const gw::AnyOptimizer& optimizer :
       std::vector<gw::AnyOptimizer>{gw::Sgd{},
                                     gw::Sgd{.lr = 1.0001e-3f},
                                     gw::Sgd{.momentum = 0.9f},
                                     gw::Sgd{.momentum = 0.9001f},
                                     gw::Sgd{.momentum = 0.9f, .dampening = 0.01f},
                                     gw::Sgd{.weight_decay = 1e-4f},
                                     gw::Sgd{.momentum = 0.9f, .nesterov = true},
                                     gw::Adam{},
                                     gw::Adam{.betas = {0.91f, 0.999f}},
                                     gw::Adam{.betas = {0.9f, 0.9991f}},
                                     gw::Adam{.eps = 1.1e-8f},
                                     gw::Adam{.weight_decay = 0.01f},
                                     gw::Adam{.amsgrad = true},
                                     gw::AdamW{},
                                     gw::AdamW{.weight_decay = 0.011f},
                                     gw::Lion{},
                                     gw::Lion{.betas = {0.91f, 0.99f}},
                                     gw::Signum{},
                                     gw::Lamb{},
                                     gw::Lamb{.weight_decay = 0.1f},
                                     gw::Lars{},
                                     gw::Lars{.eta = 2e-3f},
                                     gw::LbSgd{}}) {
    CHECK(std::ranges::count(prints, fingerprint<float>(optimizer, isa)) == 0);
    prints.push_back(fingerprint<float>(optimizer, isa));
  }
  CHECK(prints[0] == fingerprint<float>(gw::Sgd{}, isa));
}

TEST_CASE("a bad setting is named") {
  const auto refuses = [](auto optimizer, const std::string& words) {
    check_error<gw::InvalidArgument>([&] { static_cast<void>(gw::AnyOptimizer(optimizer)); }, {words});
  };
  refuses(gw::Sgd{.lr = -0.1f}, "lr is -0.1");
  refuses(gw::AdamW{.lr = test::infinity()}, "lr is inf");
  refuses(gw::Sgd{.momentum = -1}, "momentum is -1");
  refuses(gw::Sgd{.nesterov = true}, "nesterov needs a momentum");
  refuses(gw::Adam{.betas = {0.9f, 1}}, "betas[1] is 1");
  refuses(gw::Adam{.eps = -1}, "eps is -1");
  refuses(gw::AdamW{.weight_decay = -2}, "weight_decay is -2");
  refuses(gw::NAdam{.betas = {-1, 0}}, "NAdam's betas[0] is -1");
  refuses(gw::RmsProp{.alpha = 2}, "alpha is 2");
  refuses(gw::Lamb{.lower_bound = 2, .upper_bound = 1}, "upper_bound");
}
