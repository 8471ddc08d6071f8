#include <array>
#include <cmath>
#include <thread>

#include "c/support.hpp"

using namespace test::c;

TEST_CASE("a gradient sync from C weighs by samples, unscales, skips and stops") {
  on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    gradwire_strategy* sync = gradwire_gradient_sync(world, model.parameters, "none", nullptr, error);
    const bool is_first = gradwire_rank(world) == 0;
    gradwire_step_result result{};
    model.backward(is_first ? 8 : 40);
    const gradwire_step_options scaled{8, false, is_first};
    gradwire_average(sync, is_first ? 3 : 1, &scaled, &result, error);
    CHECK(model.gradient == Floats(4, 2));
    CHECK((result.applied && !result.has_drift && result.samples == 4 && result.grad_norm == 4));
    CHECK((result.bytes_sent > 0 && gradwire_bytes_sent(sync) >= static_cast<int64_t>(result.bytes_sent)));
    CHECK(gradwire_stopping(sync));

    const gradwire_step_options skipping{0, is_first, false};
    gradwire_average(sync, 1, &skipping, &result, error);
    CHECK((!result.applied && gradwire_steps(sync) == 1 && !gradwire_stopping(sync)));
  });
}

TEST_CASE("tensors from C have their own types and options, and late gradients") {
  on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    uint16_t half = 0x4200, half_gradient = 0x3c00, bfloat = 0x4040;  // 3, 1 and 3
    float wide_gradient = 1, statistic = own_number(world);
    Floats weights(3, 4 * own_number(world)), gradient(3, 1);
    int64_t counter = gradwire_rank(world) + 7;
    gradwire_parameters* params = gradwire_host_parameters(world, GRADWIRE_F32, error);
    gradwire_tensor typed = tensor("half", &half, &half_gradient, {1}, "decay=false");
    typed.type = GRADWIRE_F16;
    add(params, typed, error);
    add(params, {"bfloat", &bfloat, nullptr, {1}, GRADWIRE_BF16, GRADWIRE_F32, "decay=0"}, error);
    add(params, tensor("plain", weights.data(), gradient.data(), {1}), error);
    add(params, tensor("slow", &weights[1], &gradient[1], {1}, "lr_scale=0.5"), error);
    add(params, tensor("frozen", &weights[2], &gradient[2], {1}, "frozen"), error);
    for (const gradwire_tensor& buffer :
         {tensor("mean", &statistic, nullptr, {1}), {"count", &counter, nullptr, {1}, GRADWIRE_I64, {}, {}}})
      gradwire_add_buffer(params, &buffer, error);
    gradwire_strategy* dp =
        gradwire_data_parallel(world, params, "none", "sgd:lr=1,weight_decay=.5", "", error);
    gradwire_rebind(params, 1, &bfloat, &wide_gradient, error);
    gradwire_step(dp, 1, nullptr, nullptr, error);
    CHECK((half == 0x4000 && bfloat == 0x4000 && counter == 7));
    CHECK(weights == Floats{1, 2.5f, 4});

    statistic = own_number(world);
    gradwire_average_buffers(dp, true, error);
    CHECK(statistic == 1.5f);
    weights[0] = 10 * own_number(world);
    const auto hashes_agree = [&] {
      std::array<uint64_t, 2> all{};
      gradwire_weights_hash(params, all.data(), error);
      gradwire_all_gather(world, all.data(), all.data(), 1, GRADWIRE_U64, error);
      return all[0] == all[1];
    };
    CHECK(!hashes_agree());
    gradwire_broadcast_weights(dp, error);
    CHECK((hashes_agree() && weights[0] == 10));
  });
}

TEST_CASE("a shape from C lets PowerSgd compress") {
  on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    Model model(world, error, 128, 128);
    gradwire_strategy* sync = gradwire_gradient_sync(world, model.parameters, "powersgd:1", nullptr, error);
    model.backward(own_number(world));
    gradwire_step_result result{};
    gradwire_average(sync, 1, nullptr, &result, error);
    CHECK(model.gradient[77] == doctest::Approx(1.5));
    CHECK(result.bytes_sent < 128 * 128 * sizeof(float) / 20);
  });
}

TEST_CASE("overlap from C, with ready on another thread") {
  on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    gradwire_strategy* dp = gradwire_data_parallel(world, model.parameters, "fp16", "sgd:lr=1", "", error);
    gradwire_begin(dp, 9, nullptr, error);
    const int64_t samples = gradwire_rank(world) == 0 ? 3 : 1;
    gradwire_set_samples(dp, samples, error);
    model.backward(own_number(world));
    std::thread([&] { CHECK(gradwire_ready(dp, 0, nullptr) == GRADWIRE_OK); }).join();
    gradwire_ready(dp, 0, error);
    refused(error, "ready was called twice");
    gradwire_begin(dp, 1, nullptr, error);
    refused(error, "after begin");
    gradwire_step(dp, samples, nullptr, nullptr, error);
    CHECK(model.is_all(-1.25f));
  });
}

TEST_CASE("local steps from C settle, average and flush") {
  on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    gradwire_strategy* local =
        gradwire_local_sgd(world, model.parameters, "none", "sgd:lr=1", nullptr, "period=2", error);
    gradwire_step_result result{};
    const auto step = [&] {
      model.backward(own_number(world));
      gradwire_step(local, 1, nullptr, &result, error);
    };
    step();
    gradwire_settle(local, error);
    CHECK((model.is_all(0) && !result.has_drift));
    gradwire_unsettle(local, error);
    CHECK(model.is_all(-own_number(world)));
    step();
    CHECK((model.is_all(-3) && result.has_drift));
    gradwire_set(local, GRADWIRE_OUTER_LR, 0.5, error);
    gradwire_set(local, GRADWIRE_LR, 4, error);
    step();
    gradwire_flush(local, &result, error);
    CHECK((model.is_all(-6) && result.applied && gradwire_steps(local) == 3));
  });
}

TEST_CASE("servers from C") {
  on_threads(3, [](gradwire_world* world, gradwire_error* error) {
    for (const bool elastic : {false, true}) {
      Model model(world, error);
      gradwire_strategy* strategy =
          elastic ? gradwire_elastic_averaging(world, model.parameters, "none", "sgd:lr=1",
                                               "period=1, alpha=0.25", error)
                  : gradwire_parameter_server(world, model.parameters, "none", "sgd:lr=1", nullptr, error);
      CHECK(gradwire_is_server(strategy) == (gradwire_rank(world) == 2));
      if (gradwire_is_server(strategy)) {
        gradwire_step(strategy, 1, nullptr, nullptr, error);
        refused(error, "Call serve there");
        gradwire_serve(strategy, error);
      } else {
        CHECK(gradwire_size(gradwire_workers(strategy)) == 2);
        model.backward(own_number(world));
        gradwire_step(strategy, 1, nullptr, nullptr, error);
        gradwire_settle(strategy, error);
        CHECK(model.is_all(elastic ? -0.75f : -1.5f));
      }
      gradwire_close_strategy(strategy, error);
    }
  });
}

TEST_CASE("an optimizer's settings from C, which a bad value leaves as they are") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    const char* typed = " AdamW : LR = 0.5,, Weight-Decay=.25\r\n beta1=7.5e-1 , AMSGrad\n";
    gradwire_strategy* dp = gradwire_data_parallel(world, model.parameters, " None", typed, " ", error);
    const auto get = [&](gradwire_setting setting) {
      double value = -1;
      gradwire_get(dp, setting, &value, error);
      return value;
    };
    gradwire_set(dp, GRADWIRE_MOMENTUM, 2, error);
    refused(error, "betas[0]");
    for (const double rate : {std::nan(""), 1e300}) {
      gradwire_set(dp, GRADWIRE_LR, rate, error);
      refused(error, "no finite float");
    }
    CHECK((get(GRADWIRE_LR) == 0.5 && get(GRADWIRE_MOMENTUM) == 0.75 && get(GRADWIRE_WEIGHT_DECAY) == 0.25));
    get(GRADWIRE_OUTER_LR);
    refused(error, "no outer optimizer");
    get(gradwire_setting(5));
    refused(error, "no gradwire_setting");
    dp = gradwire_data_parallel(world, model.parameters, "none", "adagrad", nullptr, error);
    get(GRADWIRE_MOMENTUM);
    refused(error, "no such setting");
  });
}

TEST_CASE("a bad spec or option from C is named, with what would do") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    const Model model(world, error);
    const auto refuses = [&](const char* codec, const char* optimizer, const char* options,
                             const char* words) {
      CHECK(gradwire_simulator(world, model.parameters, codec, optimizer, options, error) == nullptr);
      refused(error, words);
    };
    refuses("zip", "sgd", "", "unknown codec spec \"zip\"");
    refuses(nullptr, "sgd", "", "null pointer for the codec");
    refuses("none", nullptr, "", "null pointer for the optimizer");
    refuses("none", "", "", "unknown optimizer spec \"\"");
    refuses("none", "adamx:lr=1", "", "Use sgd, adam,");
    refuses("none", "adam:0.01", "", "no setting \"0.01\". Use NAME=VALUE with lr,");
    refuses("none", "adam:momentum=0.9", "", "beta1, beta2");
    refuses("none", "sgd:lr=0,01", "", "no setting \"01\"");
    refuses("none", "sgd:lr=1,lr=2", "", "lr twice");
    for (const char* spec : {"sgd:lr=", "sgd:lr", "sgd:lr=nan", "sgd:lr=1e39", "sgd:lr=1 momentum=0.9"})
      refuses("none", spec, "", "for lr, which must be a finite number");
    refuses("none", "sgd:lr=-1", "", "-1");
    refuses("none", "sgd", "period=4", "gradwire_simulator has no setting \"period\"");
    for (const char* options : {"workers=1.5", "workers=99999999999999999999", "seed=-1"})
      refuses("none", "sgd", options, "a whole number");
    refuses("none", "sgd", "asynchronous=maybe", "one of false, true");
    refuses("none", "sgd", "staleness=old", "one of none, divide_rate");
    refuses("none", "sgd", "pull_codec=zip", "\"zip\"");
  });
}

TEST_CASE("a bad tensor from C is refused, and takes no slot") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    Floats w(4), g(4);
    gradwire_host_parameters(world, GRADWIRE_F16, error);
    refused(error, "cannot sum in fp16");
    gradwire_parameters* params = gradwire_host_parameters(world, GRADWIRE_F32, error);
    const auto refuses = [&](const gradwire_tensor& bad, const char* words) {
      add(params, bad, error);
      refused(error, words);
    };
    refuses(tensor(nullptr, w.data(), g.data(), {4}), "null pointer for the tensor's name");
    refuses(tensor("", w.data(), g.data(), {4}), "must not be empty");
    refuses(tensor("w", nullptr, g.data(), {4}), "null pointer for the weights of tensor \"w\"");
    refuses(tensor("w", w.data(), w.data(), {4}), "in the memory of its weights");
    refuses(tensor("w", w.data(), g.data(), {}), "no shape");
    refuses(tensor("w", w.data(), g.data(), {2, 0, 2}), "[2, 0, 2]");
    refuses(tensor("w", w.data(), g.data(), {-2, -2}), "[-2, -2]");
    refuses(tensor("w", w.data(), g.data(), {INT64_MAX, 4}), "must fit in memory");
    refuses(tensor("w", w.data(), g.data(), {INT64_MAX}), "no memory can hold");
    refuses(tensor("w", w.data(), g.data(), {4}, "role=king"), "one of unspecified, hidden");
    refuses({"w", w.data(), g.data(), {4}, GRADWIRE_I32, {}, {}}, "got int32 for tensor");
    refuses({"w", w.data(), g.data(), {2}, GRADWIRE_F32, GRADWIRE_F64, {}}, "got double for tensor");
    const gradwire_tensor good = tensor("w", w.data(), g.data(), {4});
    gradwire_add_buffer(params, &good, error);
    refused(error, "got a gradient");
    gradwire_rebind(params, 0, w.data(), g.data(), error);
    refused(error, "no slot 0");
    add(params, good, error);
    refuses(good, "added twice");
  });
}

TEST_CASE("calls from C in the wrong order are refused") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    gradwire_strategy* sync = gradwire_gradient_sync(world, model.parameters, "none", nullptr, error);
    gradwire_strategy* diloco = gradwire_diloco(world, model.parameters, "adamw", nullptr, error);
    gradwire_step_result result{true, true, 1, 1, 1};
    gradwire_step(sync, 1, nullptr, &result, error);
    refused(error, "Call gradwire_average");
    CHECK(!result.applied);
    gradwire_average(diloco, 1, nullptr, nullptr, error);
    refused(error, "Call gradwire_step");
    gradwire_set(sync, GRADWIRE_LR, 1, error);
    refused(error, "no optimizer");
    gradwire_begin(diloco, 1, nullptr, error);
    refused(error, "cannot overlap");
    gradwire_serve(diloco, error);
    refused(error, "no servers");
    gradwire_ready(sync, 1, error);
    refused(error, "no slot 1");
    gradwire_average(sync, -1, nullptr, nullptr, error);
    refused(error, "samples");
    float late = 0;
    add(model.parameters, tensor("late", &late, nullptr, {1}), error);
    gradwire_average(sync, 1, nullptr, nullptr, error);
    refused(error, "added after the sync was made");
  });
}

TEST_CASE("a strategy that is closed within a step fails the other ranks at once") {
  gradwire_error first = outcome_on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    gradwire_strategy* dp = gradwire_data_parallel(world, model.parameters, "none", "sgd", nullptr, error);
    gradwire_begin(dp, 1, nullptr, error);
    if (gradwire_rank(world) == 1) gradwire_step(dp, 1, nullptr, nullptr, error);
    gradwire_close_strategy(dp, error);
  });
  expect(&first, GRADWIRE_PEER_FAILURE, "rank 0");
}

namespace {

/// Calls `function` with zeros, and with `error` as its last argument.
template <class Result, class... Arguments>
void refuses_nulls(Result (*function)(Arguments...)) {
  gradwire_error error{};
  const auto argument = [&](auto zero) {
    if constexpr (std::is_same_v<decltype(zero), gradwire_error*>) {
      return &error;
    } else {
      return zero;
    }
  };
  function(argument(Arguments())...);
  CHECK(error.code == GRADWIRE_INVALID_ARGUMENT);
}

template <class... Functions>
void all_refuse_nulls(Functions... functions) {
  (refuses_nulls(functions), ...);
}

}  // namespace

TEST_CASE("every call refuses a null handle") {
  all_refuse_nulls(gradwire_split, gradwire_ring, gradwire_barrier, gradwire_all_reduce, gradwire_broadcast,
                   gradwire_all_gather, gradwire_reduce_scatter, gradwire_all_to_all, gradwire_send,
                   gradwire_recv, gradwire_recv_any, gradwire_wait, gradwire_host_parameters, gradwire_add,
                   gradwire_add_buffer, gradwire_add_alias, gradwire_rebind, gradwire_weights_hash,
                   gradwire_gradient_sync, gradwire_data_parallel, gradwire_local_sgd, gradwire_diloco,
                   gradwire_parameter_server, gradwire_elastic_averaging, gradwire_simulator,
                   gradwire_average, gradwire_step, gradwire_begin, gradwire_set_samples, gradwire_ready,
                   gradwire_flush, gradwire_settle, gradwire_unsettle, gradwire_broadcast_weights,
                   gradwire_average_buffers, gradwire_set, gradwire_get, gradwire_serve, gradwire_add_state,
                   gradwire_carry_state, gradwire_save, gradwire_load, gradwire_checkpoints_in,
                   gradwire_resume, gradwire_start_save, gradwire_wait_for_save, gradwire_save_weights,
                   gradwire_load_weights);
  for (const auto read : {gradwire_rank, gradwire_size, gradwire_local_rank, gradwire_local_size})
    CHECK(read(nullptr) == -1);
  CHECK((gradwire_steps(nullptr) == -1 && gradwire_bytes_sent(nullptr) == -1));
  CHECK(!(gradwire_stopping(nullptr) || gradwire_is_server(nullptr) || gradwire_is_newcomer(nullptr)));
  CHECK(gradwire_workers(nullptr) == nullptr);
  CHECK(gradwire_close(nullptr, nullptr) == GRADWIRE_OK);
  CHECK(gradwire_close_strategy(nullptr, nullptr) == GRADWIRE_OK);
}
