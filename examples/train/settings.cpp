#include "settings.hpp"

#include <CLI/CLI.hpp>
#include <limits>

namespace train {

std::variant<Settings, int> parse_settings(int argc, const char* const* argv, std::string_view codec_specs) {
  Settings s;
  s.data = GRADWIRE_TRAIN_DATA;
  std::optional<float> lr;
  std::int64_t seed = 0;
  bool resume = false;
  const auto one_of = [](const std::vector<std::string>& names) {
    return CLI::IsMember(names, CLI::ignore_case);
  };
  const auto at_least = [](int least) {
    return CLI::Range(least, std::numeric_limits<int>::max()).description("");
  };

  CLI::App app("Trains a Fashion-MNIST classifier data-parallel, and writes summary.json.", "gradwire-train");
  app.add_option("--backend", s.backend,
                 "Default: mpi under mpiexec, else threads; ring and nccl run over either")
      ->transform(one_of({"threads", "mpi", "ring", "nccl"}));
  app.add_option("--device", s.device, "Where the model lives. Default: cuda with nccl, else cpu")
      ->transform(one_of({"cpu", "cuda"}));
  app.add_option("--ranks", s.ranks,
                 "The number of threads (default 2; with nccl, one per GPU). A launcher overrules it")
      ->check(at_least(1));
  app.add_option("--lr", lr, "The first learning rate of the cosine. Default: 0.05 for sgd, else 0.001");
  app.add_option("--weight-decay", s.weight_decay, "Default: 0.01 for adamw, else 0");
  app.add_flag("--resume", resume, "Refused: this version writes no checkpoints");
  app.option_defaults()->always_capture_default();
  app.add_option("--model", s.model, "784-512-256-10, or two convolutions and two linear layers")
      ->transform(one_of({"mlp", "convnet"}));
  app.add_option("--strategy", s.strategy, "How ranks work together")->transform(one_of({"data-parallel"}));
  app.add_option("--compress", s.compress, std::string(codec_specs))->type_name("SPEC");
  app.add_option("--optimizer", s.optimizer, "With torch.optim's formulas")
      ->transform(one_of({"sgd", "adam", "adamw"}));
  app.add_option("--momentum", s.momentum, "Of sgd");
  app.add_option("--clip-norm", s.clip_norm, "The largest norm of the mean gradient; 0 for no limit");
  app.add_option("--epochs", s.epochs, "Passes over the training set")->check(at_least(0));
  app.add_option("--batch-size", s.batch_size, "Samples per rank and step")->check(at_least(1));
  app.add_option("--seed", seed, "Of the weights, the order of samples and stochastic rounding");
  app.add_option("--data", s.data, "The folder of the four IDX files, gzipped or plain")->type_name("DIR");
  app.add_option("--out", s.out, "The folder for summary.json")->type_name("DIR");
  try {
    app.parse(argc, argv);
    if (resume)
      throw CLI::ValidationError("--resume",
                                 "this version writes no checkpoints, so there is none to resume");
    if (app.count("--momentum") > 0 && s.optimizer != "sgd")
      throw CLI::ValidationError("--momentum", "only sgd takes it");
    if (s.backend == "nccl" && s.device == "cpu") throw CLI::ValidationError("--device", "nccl needs cuda");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (s.device.empty()) s.device = s.backend == "nccl" ? "cuda" : "cpu";
  s.lr = lr.value_or(s.optimizer == "sgd" ? 0.05f : 1e-3f);
  s.seed = static_cast<std::uint64_t>(seed);
  return s;
}

}  // namespace train
