#include <limits>

#include "c/support.hpp"

using namespace test::c;

TEST_CASE("a checkpoint from C has the weights, the optimizer and the program's state") {
  const Folder folder;
  for (const int ranks : {2, 1}) {
    on_threads(ranks, [&](gradwire_world* world, gradwire_error* error) {
      Model model(world, error);
      gradwire_strategy* dp =
          gradwire_data_parallel(world, model.parameters, "none", "sgd:lr=1,momentum=0.5", nullptr, error);
      gradwire_checkpoints* checkpoints =
          gradwire_checkpoints_in(dp, (folder / "run").c_str(), "keep=1", error);
      Floats state(4);
      gradwire_add_state(dp, "own", state.data(), 1, GRADWIRE_F32, GRADWIRE_OWN, error);
      gradwire_add_state(dp, "same", &state[1], 1, GRADWIRE_F32, GRADWIRE_SAME, error);
      gradwire_add_state(dp, "mean", &state[2], 1, GRADWIRE_F32, GRADWIRE_AVERAGED, error);
      gradwire_add_state(dp, "sum", &state[3], 1, GRADWIRE_F32, GRADWIRE_SUMMED, error);
      gradwire_add_state(dp, "sum", &state[3], 1, GRADWIRE_F32, GRADWIRE_SUMMED, error);
      refused(error, "one of its own");
      bool found = ranks == 2;
      gradwire_resume(checkpoints, &found, error);
      CHECK(found == (ranks == 1));
      if (found) CHECK(state == Floats{1, 9, 1.5f, 3});

      std::fill(state.begin(), state.end(), own_number(world));
      state[1] = 9;
      model.backward(1);
      gradwire_step(dp, 1, nullptr, nullptr, error);
      CHECK(model.is_all(found ? -2.5f : -1));
      gradwire_start_save(checkpoints, gradwire_steps(dp), error);
    });
  }
  CHECK(std::filesystem::exists(folder / "run/step-000000002"));
  CHECK(!std::filesystem::exists(folder / "run/step-000000001"));
}

TEST_CASE("after a load from C has failed, a program that checks nothing still saves nothing") {
  const Folder folder;
  const std::string path = folder / "latest", file = path + "/model.safetensors";
  on_threads(1, [&](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    gradwire_strategy* sync = gradwire_gradient_sync(world, model.parameters, "none", nullptr, error);
    model.weights[3] = 5;
    gradwire_save(sync, path.c_str(), error);
    model.weights[3] = 0;
    gradwire_load(sync, path.c_str(), error);
    CHECK(model.weights[3] == 5);

    std::filesystem::resize_file(file, 20);
    gradwire_load(sync, path.c_str(), error);
    gradwire_save(sync, path.c_str(), error);
    CHECK(std::filesystem::file_size(file) == 20);
    expect(error, GRADWIRE_DAMAGED_FILE, "model.safetensors");

    gradwire_save(sync, nullptr, error);
    refused(error, "null pointer for the path");
    gradwire_begin(sync, 1, nullptr, error);
    gradwire_save(sync, (folder / "within").c_str(), error);
    refused(error, "after begin");
    gradwire_average(sync, 1, nullptr, nullptr, error);
  });
}

TEST_CASE("closing from C reports a save that has failed in the background") {
  const Folder folder;
  gradwire_error last = outcome_on_threads(1, [&](gradwire_world* world, gradwire_error* error) {
    Model model(world, error);
    gradwire_strategy* dp = gradwire_data_parallel(world, model.parameters, "none", "sgd", nullptr, error);
    gradwire_checkpoints* checkpoints = gradwire_checkpoints_in(dp, (folder / "run").c_str(), nullptr, error);
    gradwire_start_save(checkpoints, gradwire_steps(dp), error);
    gradwire_wait_for_save(checkpoints, error);
    model.weights[0] = std::numeric_limits<float>::infinity();
    CHECK(gradwire_start_save(checkpoints, gradwire_steps(dp), error) == GRADWIRE_OK);
  });
  CHECK(last.code != GRADWIRE_OK);
  CHECK(std::string(last.message).find("\"w\"") != std::string::npos);
}

TEST_CASE("weights alone from C, by name") {
  const Folder folder;
  const std::string path = folder / "model.safetensors";
  on_threads(1, [&](gradwire_world* world, gradwire_error* error) {
    Model saved(world, error, 2, 3), loaded(world, error, 3, 2);
    std::copy_n(Floats{1, 2, 3, 4, 5, 6}.begin(), 6, saved.weights.begin());
    gradwire_add_alias(saved.parameters, 0, "tied", error);
    gradwire_save_weights(saved.parameters, path.c_str(), nullptr, error);
    gradwire_load_weights(loaded.parameters, path.c_str(), nullptr, error);
    refused(error, "[3, 2]");
    float extra = 0;
    add(loaded.parameters, tensor("extra", &extra, nullptr, {1}), error);
    gradwire_load_weights(loaded.parameters, path.c_str(), "ignore=e*, transpose=w", error);
    CHECK(loaded.weights == Floats{1, 4, 2, 5, 3, 6});
    Floats tied(6);
    gradwire_parameters* other = gradwire_host_parameters(world, GRADWIRE_F32, error);
    add(other, tensor("tied", tied.data(), nullptr, {2, 3}), error);
    gradwire_load_weights(other, path.c_str(), "strict=false", error);
    CHECK(tied == saved.weights);
    gradwire_save_weights(saved.parameters, (folder / "shards").c_str(), "shard_bytes=16", error);
    CHECK(std::filesystem::exists(folder / "shards/model.safetensors.index.json"));
  });
}
