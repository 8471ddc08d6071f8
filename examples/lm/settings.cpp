#include "settings.hpp"

#include "../common/flags.hpp"

namespace lm {
namespace {

void add_flags(CLI::App& app, train::Settings& s, Settings& own) {
  using train::at_least;
  app.option_defaults()->group("The job");
  app.add_option("--mode", s.mode, "both trains and validates")
      ->transform(train::one_of({"both", "train", "validate"}));
  app.add_option("--data", s.data, "Any text, plain or gzipped")->type_name("FILE");
  app.add_option("--prompt", own.prompt, "The text that the sample at the end goes on from");
  app.add_option("--sample-bytes", own.sample_bytes, "The length of that sample")->check(at_least(0));

  app.option_defaults()->group("The model");
  app.add_option("--layers", own.layers)->check(at_least(1));
  app.add_option("--width", own.width, "A multiple of 32, which is the width of a head")->check(at_least(1));
  app.add_option("--context", own.context, "The bytes of a sample")->check(at_least(1));

  app.option_defaults()->group("Length and data");
  app.add_option("--steps", s.steps, "Default: 1500")->check(at_least(0));
  app.add_option("--steps-per-epoch", s.steps_per_epoch, "Between validations. Default: 500")
      ->check(at_least(1));
  app.add_option("--epochs-per-run", s.epochs_per_run, "Ends after so many, for --resume to go on")
      ->check(at_least(0));
}

void finish(train::Settings& s, const Settings& own) {
  if (own.width % head_width != 0) throw CLI::ValidationError("--width", "it must be a multiple of 32");
  if (s.precision == "fp16") throw CLI::ValidationError("--precision", "it must be fp32 or bf16");
  s.min_steps_per_epoch = s.steps_per_epoch.value_or(0);
}

}  // namespace

std::optional<int> parse_settings(int argc, const char* const* argv, train::Settings& s, Settings& own) {
  s.model = "gpt";
  s.data = "/usr/share/dictd/gcide.dict.dz";
  s.default_threads = 4;
  s.batch_size = 8;
  s.optimizer = "adamw";
  s.weight_decay = 0;
  s.clip_norm = 1;
  s.schedule = "warmup:100*cosine";
  s.steps = 1500;
  s.steps_per_epoch = 500;
  const train::OptimizerDefaults adam{.lr = 4e-3f, .beta2 = 0.95f};
  return train::parse_flags(argc, argv,
                            {.description = "Trains a GPT on the bytes of a text, data-parallel.",
                             .optimizers = {{"adam", adam}, {"adamw", adam}, {"muon", {8e-3f}}},
                             .watch = "validation/loss",
                             .add_flags = [&](CLI::App& app) { add_flags(app, s, own); },
                             .finish = [&] { finish(s, own); }},
                            s);
}

}  // namespace lm
