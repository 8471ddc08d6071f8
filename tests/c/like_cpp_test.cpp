// A run through gradwire.h has the bits of the same run in C++, so each string has reached its field.

#include <gradwire/io.hpp>
#include <gradwire/muon.hpp>

#include "c/support.hpp"

namespace gw = gradwire;
using namespace test::c;

namespace {

/// A matrix and a vector, whose gradients depend on the weights, the rank and the step.
template <class T = float>
struct Network {
  static constexpr std::size_t rows = 16, columns = 24, area = rows * columns;

  Network() {
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = static_cast<T>(i % 7) / 4 - 1;
  }

  gw::Parameters<T> in_cpp() {
    gw::Parameters<T> params;
    params.add("w", {weights.data(), area}, {gradient.data(), area}, {rows, columns});
    params.add("b", {&weights[area], rows}, {&gradient[area], rows}, {.lr_scale = 2, .compress = false});
    return params;
  }

  gradwire_parameters* in_c(gradwire_world* world, gradwire_error* error) {
    gradwire_parameters* params =
        gradwire_host_parameters(world, std::same_as<T, float> ? GRADWIRE_F32 : GRADWIRE_F64, error);
    add(params, tensor("w", weights.data(), gradient.data(), {rows, columns}), error);
    add(params, tensor("b", &weights[area], &gradient[area], {rows}, "lr_scale=2, compress=false"), error);
    return params;
  }

  void backward(int rank, int step) {
    for (std::size_t i = 0; i < weights.size(); ++i)
      gradient[i] = weights[i] - static_cast<T>((i * i + static_cast<std::size_t>(5 * rank + 3 * step)) % 11);
  }

  std::vector<T> weights = std::vector<T>(area + rows), gradient = weights;
};

constexpr int steps = 14;
using MakeInC = std::function<gradwire_strategy*(gradwire_world*, gradwire_parameters*, gradwire_error*)>;

/// Rank 0's weights. With a `checkpoint`, the first half of the run ends there, or the second starts there.
template <class T = float>
std::vector<T> run_in_c(int ranks, const MakeInC& make, const std::string& checkpoint = "", int first = 0) {
  std::vector<T> end;
  on_threads(ranks, [&](gradwire_world* world, gradwire_error* error) {
    Network<T> net;
    gradwire_strategy* strategy = make(world, net.in_c(world, error), error);
    if (gradwire_is_server(strategy)) return void(gradwire_serve(strategy, error));
    if (first > 0) gradwire_load(strategy, checkpoint.c_str(), error);
    for (int step = first; step < steps; ++step) {
      net.backward(gradwire_rank(world), step);
      gradwire_step(strategy, gradwire_rank(world) + 1, nullptr, nullptr, error);
      if (step + 1 == steps / 2 && !checkpoint.empty()) gradwire_save(strategy, checkpoint.c_str(), error);
    }
    if (gradwire_rank(world) == 0) end = net.weights;
  });
  return end;
}

template <class T = float, class Make>
std::vector<T> run_in_cpp(int ranks, const Make& make, const std::string& checkpoint = "", int first = 0) {
  std::vector<T> end;
  gw::run_threads(ranks, [&](gw::AnyBackend& world) {
    Network<T> net;
    gw::Parameters<T> params = net.in_cpp();
    auto strategy = make(world, params);
    if constexpr (requires { strategy.serve(); }) {
      if (strategy.is_server()) return strategy.serve();
    }
    if (first > 0) gw::load(checkpoint, strategy);
    for (int step = first; step < steps; ++step) {
      net.backward(world.rank(), step);
      strategy.step({.samples = world.rank() + 1});
      if (step + 1 == steps / 2 && !checkpoint.empty()) gw::save(checkpoint, strategy);
    }
    if (world.rank() == 0) end = net.weights;
  });
  CHECK(end != Network<T>().weights);
  return end;
}

using Constructor = decltype(&gradwire_data_parallel);
MakeInC in_c(Constructor make, const char* codec, const char* optimizer, const char* options) {
  return [=](gradwire_world* world, gradwire_parameters* params, gradwire_error* error) {
    return make(world, params, codec, optimizer, options, error);
  };
}

void check_data_parallel(const char* codec, const char* spec, const gw::AnyOptimizer& optimizer,
                         const char* options = "", const gw::SyncOptions& sync = {}) {
  INFO(std::string(spec), " ", std::string(options));
  CHECK(run_in_c(2, in_c(gradwire_data_parallel, codec, spec, options)) ==
        run_in_cpp(2, [&](auto& world, auto& params) {
          return gw::DataParallel(world, params, gw::parse_codec(codec), optimizer, sync);
        }));
}

}  // namespace

TEST_CASE("each optimizer's spec means what its struct does") {
  const std::vector<std::pair<const char*, gw::AnyOptimizer>> all{
      {"sgd", gw::Sgd{}},
      {"sgd:lr=.1,momentum=.8,dampening=.3,weight_decay=.2", gw::Sgd{.1f, .8f, .3f, .2f}},
      {"sgd:momentum=.8,nesterov", gw::Sgd{.momentum = .8f, .nesterov = true}},
      {"adam:lr=.1,beta1=.8,beta2=.7,eps=.01,weight_decay=.2,amsgrad",
       gw::Adam{.1f, {.8f, .7f}, .01f, .2f, true}},
      {"adamw", gw::AdamW{}},
      {"nadam:eps=.1,weight_decay=.2,momentum_decay=.3,decoupled_weight_decay",
       gw::NAdam{.eps = .1f, .weight_decay = .2f, .momentum_decay = .3f, .decoupled_weight_decay = true}},
      {"rmsprop:alpha=.8,eps=.1,weight_decay=.2,momentum=.3,centered",
       gw::RmsProp{.01f, .8f, .1f, .2f, .3f, true}},
      {"adagrad:lr_decay=.1,initial_accumulator_value=2,eps=.3", gw::Adagrad{.01f, .1f, 0, 2, .3f}},
      {"lion:beta1=.1,beta2=.8", gw::Lion{.betas = {.1f, .8f}}},
      {"signum:momentum=.5,decoupled_decay=.2", gw::Signum{.momentum = .5f, .decoupled_decay = .2f}},
      {"lamb:eps=.1,lower_bound=4,upper_bound=5", gw::Lamb{.eps = .1f, .lower_bound = 4, .upper_bound = 5}},
      {"lars:eta=.1,eps=.2", gw::Lars{.eta = .1f, .eps = .2f}},
      {"lbsgd:momentum=.5", gw::LbSgd{.momentum = .5f}},
      {"muon:nesterov=false,ns_a=3,ns_b=-4,ns_c=2,eps=100,ns_steps=3,adjust_lr_fn=match-rms-adamw,"
       "adamw.lr_scale=.5,adamw.beta1=.6,adamw.beta2=.7,adamw.eps=.1",
       gw::Muon{.nesterov = false,
                .ns_coefficients = {3, -4, 2},
                .eps = 100,
                .ns_steps = 3,
                .adjust_lr_fn = gw::Muon::AdjustLr::match_rms_adamw,
                .adamw = {.5f, {.6f, .7f}, .1f}}}};
  for (const auto& [spec, optimizer] : all) check_data_parallel("none", spec, optimizer);
}

TEST_CASE("the options of a sync mean what their struct does") {
  check_data_parallel("quantize:4", "sgd", gw::Sgd{}, "seed=18446744073709551615, feedback, clip_norm=3",
                      {.clip_norm = 3, .seed = UINT64_MAX, .feedback = true});
  check_data_parallel(
      "topk:0.1+fp16", "adam", gw::Adam{},
      "local_clip_norm=9, residual_decay=.5, mean_over_senders, correct_lag=0",
      {.local_clip_norm = 9, .residual_decay = .5f, .mean_over_senders = true, .correct_lag = false});
  check_data_parallel("sign", "sgd", gw::Sgd{}, "dense_below=1000", {.dense_below = 1000});
}

TEST_CASE("each strategy from C is that of C++") {
  const gw::AnyOptimizer sgd = gw::Sgd{.lr = .1f, .momentum = .5f};
  const char* const spec = "sgd:lr=.1,momentum=.5";
  const gw::AnyCodec fp16 = gw::Fp16{};

  CHECK(run_in_c(3, [&](auto* world, auto* params, auto* error) {
          return gradwire_local_sgd(world, params, "fp16", spec, "adam:lr=.3",
                                    "period=4, warm_up_steps=3, delay=1, fragments=2", error);
        }) == run_in_cpp(3, [&](auto& world, auto& params) {
          return gw::LocalSgd(world, params, fp16, sgd, gw::AnyOptimizer(gw::Adam{.lr = .3f}), {4, 3, 1, 2});
        }));
  CHECK(run_in_c(4, in_c(gradwire_parameter_server, "fp16", spec, "servers=2, pull_codec=topk:0.5+fp16")) ==
        run_in_cpp(4, [&](auto& world, auto& params) {
          return gw::ParameterServer(world, params, fp16, sgd,
                                     {.servers = 2, .pull_codec = gw::parse_codec("topk:0.5+fp16")});
        }));
  CHECK(run_in_c(3, in_c(gradwire_elastic_averaging, "fp16", spec, "period=3, rho=2")) ==
        run_in_cpp(3, [&](auto& world, auto& params) {
          return gw::ElasticAveraging(world, params, fp16, sgd, {.period = 3, .rho = 2});
        }));
  using enum gw::Staleness;
  for (const auto& named : {std::pair("none", none),
                            {"divide-rate", divide_rate},
                            {"dc_asgd", dc_asgd},
                            {"dc_asgd_adaptive", dc_asgd_adaptive},
                            {"dana", dana},
                            {"gap_aware", gap_aware},
                            {"automatic", automatic}}) {
    const std::string options =
        std::string("workers=3, spread=.5, asynchronous, max_delay=2, staleness=") + named.first;
    CHECK(run_in_c(1, in_c(gradwire_simulator, "fp16", spec, options.c_str())) ==
          run_in_cpp(1, [&](auto& world, auto& params) {
            return gw::Simulator(world, params, fp16, sgd, {3, .5},
                                 {.asynchronous = true, .max_delay = 2, .staleness = named.second});
          }));
  }
}

TEST_CASE("DiLoCo in double resumes in C from a checkpoint of C++, and the other way round") {
  const MakeInC erased = [](gradwire_world* world, gradwire_parameters* params, gradwire_error* error) {
    return gradwire_diloco(world, params, "adamw:lr=.1",
                           "period=4, delay=1, fragments=2, outer.lr=.7, outer.momentum=.9, outer.nesterov=0",
                           error);
  };
  const auto typed = [](auto& world, auto& params) {
    return gw::DiLoCo(world, params, gw::AdamW{.lr = .1f}, {4, 1, 2, {.lr = .7f, .momentum = .9f}});
  };
  const Folder folder;
  const std::vector<double> unbroken = run_in_cpp<double>(2, typed, folder / "cpp");
  CHECK(run_in_c<double>(2, erased, folder / "c") == unbroken);
  CHECK(run_in_c<double>(2, erased, folder / "cpp", steps / 2) == unbroken);
  CHECK(run_in_cpp<double>(2, typed, folder / "c", steps / 2) == unbroken);
}
