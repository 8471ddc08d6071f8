// Checkpoints that each format version has written still open, whole.
//
// The fixtures are the runs below, saved after five steps. Those of version 1 were written by commit 6f12f25.
// For a new version, run these tests with GRADWIRE_NEW_FIXTURES set to the folder that is to hold them.

#include <cstdlib>
#include <map>
#include <string>

#include <nlohmann/json.hpp>

#include "support/files.hpp"
#include "support/strategies.hpp"

using namespace test;

namespace {

/// Fits a matrix and a 16-bit vector to the data, and keeps a running mean of that.
struct Stored {
  Floats matrix = counting(12), gradient = Floats(16), mean = Floats(1);
  std::vector<gw::BFloat16> narrow = std::vector<gw::BFloat16>(4, gw::BFloat16(1));
  gw::Parameters<> params;

  Stored() {
    params.add("matrix", matrix, std::span(gradient).first(12), {3, 4});
    params.add("narrow", narrow, std::span(gradient).last(4), {.compress = false});
    params.add_buffer("mean", mean);
  }

  double train_batch(const Floats& data, gw::Batch batch, gw::BatchContext& context) {
    const float target = data[batch[0]];
    for (std::size_t i = 0; i < gradient.size(); ++i)
      gradient[i] = ((i < 12 ? matrix[i] : 1) - target * static_cast<float>(i + 1) / 16) / 8 *
                    static_cast<float>(context.loss_scale);
    mean[0] += (target - mean[0]) / 4;
    return matrix[0];
  }

  [[nodiscard]] gw::Score evaluate_batch(const Floats& /*data*/, gw::Batch /*batch*/) const {
    return {.loss = matrix[0]};
  }
};

gw::AnyStrategy stored_strategy(const std::string& name, gw::AnyBackend& world, gw::Parameters<>& params) {
  const gw::AnyCodec sparse = gw::TopK{0.5};
  const gw::Sgd sgd{.lr = 0.25f, .momentum = 0.5f};
  const gw::NAdam nadam{.lr = 0.125f};
  if (name == "local-sgd")
    return AnyLocal(world, params, sparse, nadam, sgd, {.period = 3, .warm_up_steps = 1});
  if (name == "server") return AnyServer(world, params, sparse, nadam, {.pull_codec = sparse});
  if (name == "elastic") return AnyElastic(world, params, sparse, sgd, {.period = 3});
  if (name == "asynchronous") return AnyServer(world, params, sparse, sgd, {.asynchronous = true});
  if (name == "simulator") return AnySimulator(world, params, sparse, sgd, {.workers = 3, .spread = 0.5});
  return AnyStep(world, params, sparse, nadam, {.clip_norm = 100});
}

struct StoredRun {
  const char* name;
  int ranks;
  int first_exact_version;  ///< From this version on, a resumed run equals an unbroken one.
};

constexpr int no_version = 1000;
constexpr std::array<StoredRun, 6> stored_runs{{{"trainer", 2, 1},
                                                {"local-sgd", 2, 1},
                                                {"server", 3, 1},
                                                {"elastic", 3, 1},
                                                {"asynchronous", 3, no_version},
                                                {"simulator", 1, 2}}};

/// Trains from the start, or from the checkpoint `from`, and saves at step 5 as `to`. Returns the matrix.
Floats train_stored(const StoredRun& run, const fs::path& from, const fs::path& to) {
  Floats trained;
  gw::run_threads(run.ranks, [&](gw::AnyBackend& world) {
    Stored model;
    gw::AnyStrategy strategy = stored_strategy(run.name, world, model.params);
    if (served(strategy)) return;
    gw::Trainer trainer(model, strategy,
                        {.epochs = 2,
                         .batch_size = 1,
                         .schedule = gw::Cosine{0.5},
                         .loss_scale = gw::LossScaleOptions{.initial = 4, .growth_interval = 4}});
    struct Saver : gw::Callback {
      fs::path path;
      [[nodiscard]] bool talks_at(std::int64_t step) const override { return step == 5; }
      void on_step(gw::Run& at, const gw::StepReport& report) override {
        if (talks_at(report.step)) gw::save(path, at);
      }
    } saver;
    saver.path = to;
    gw::EarlyStopping stopping({}, 5);
    trainer.add(stopping);
    trainer.add(saver);
    if (!from.empty()) {
      gw::load(from, trainer);
      CHECK(trainer.position().step == 5);
      gw::save(to, trainer);
    }
    trainer.fit(counting(19), counting(2));
    if (world.rank() == 0) trained = model.matrix;
  });
  return trained;
}

/// The bytes of each array of a checkpoint, read without gradwire. Those of the ranks follow each other.
std::map<std::string, std::string> arrays_in(const fs::path& folder) {
  std::map<std::string, std::string> arrays;
  for (const std::string& name : names_in(folder)) {
    const std::string bytes = text_of(folder / name);
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data(), sizeof length);
    const nlohmann::json header = nlohmann::json::parse(bytes.substr(8, length));
    for (const auto& item : header.items()) {
      if (item.key() == "__metadata__") continue;
      const auto offsets = item.value().at("data_offsets").get<std::array<std::size_t, 2>>();
      arrays[item.key()] += bytes.substr(8 + length + offsets[0], offsets[1] - offsets[0]);
    }
  }
  return arrays;
}

template <class T>
std::vector<T> values_in(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

/// Formats 1 and 2 have a server's counts in two arrays.
void check_server_counts(std::map<std::string, std::string>& stored,
                         std::map<std::string, std::string>& kept) {
  if (!stored.contains("server_counts")) return;
  const std::string prefix = kept.contains("centre_step") ? "centre_" : "";
  const auto steps = [&](const char* key) {
    return static_cast<double>(values_in<std::int64_t>(kept[prefix + key]).at(0));
  };
  CHECK(values_in<double>(stored.extract("server_counts").mapped()) ==
        Doubles{steps("step"), values_in<double>(kept["largest_rate"]).at(0), steps("step/matrix"),
                steps("step/narrow")});
  if (stored.contains("momentum_products"))
    CHECK((stored.extract("momentum_products").mapped() ==
           kept["momentum_product/matrix"] + kept["momentum_product/narrow"]));
}

}  // namespace

TEST_CASE("a checkpoint of each format version and strategy opens whole, and its run goes on") {
  const char* const new_fixtures = std::getenv("GRADWIRE_NEW_FIXTURES");  // NOLINT(concurrency-mt-unsafe)
  for (const StoredRun& run : stored_runs) {
    const Folder folder;
    const Floats unbroken =
        train_stored(run, {}, fs::path(new_fixtures != nullptr ? new_fixtures : folder.path()) / run.name);
    for (const int version : {1, 2, 3}) {
      const fs::path fixture =
          fs::path(GRADWIRE_FIXTURES) / ("version-" + std::to_string(version)) / run.name;
      INFO(fixture.string());
      const Floats resumed = train_stored(run, fixture, folder / "again");
      auto kept = arrays_in(folder / "again"), stored = arrays_in(fixture);
      // Format 1 says whether an epoch has had an exchange, which decides nothing any more. Its asynchronous
      // server has the rate of one gradient, which becomes that of all workers.
      stored.erase("trainer/shared");
      if (version == 1 && run.first_exact_version == no_version)
        CHECK(values_in<double>(kept["optimizer"]).at(0) ==
              2 * values_in<double>(stored.extract("optimizer").mapped()).at(0));
      check_server_counts(stored, kept);
      for (const auto& array : stored) CHECK_MESSAGE((kept[array.first] == array.second), array.first);
      CHECK(distance(resumed, unbroken) < (version >= run.first_exact_version ? 1e-4 : 5));
    }
  }
}
