#include "settings.hpp"

#include "../common/flags.hpp"

namespace lm {
namespace {

constexpr const char* default_schedule = "warmup:100*cosine";

/// The sizes whose defaults follow from other flags.
struct GivenSizes {
  std::optional<std::int64_t> layers, width, vocabulary, positions;
};

void add_flags(CLI::App& app, train::Settings& s, Settings& own, GivenSizes& given) {
  using train::at_least;
  app.option_defaults()->group("The job");
  app.add_option("--mode", s.mode, "both trains and validates")
      ->transform(train::one_of({"both", "train", "validate"}));
  app.add_option("--data", s.data, "Any text or file of token ids, plain or gzipped")->type_name("FILE");
  app.add_option("--data-format", own.data_format, "Default: uint16 for *.bin, and else text")
      ->transform(train::one_of({"text", "uint16", "uint32"}));
  app.add_option("--prompt", own.prompt, "The text that the sample at the end goes on from");
  app.add_option("--sample-bytes", own.sample_bytes, "The length of that sample")->check(at_least(0));

  app.option_defaults()->group("The model");
  app.add_option("--layout", own.layout, "gpt2 has biases, and fits GPT-2's published weights")
      ->transform(train::one_of({"plain", "gpt2"}));
  app.add_option("--layers", given.layers, "Default: 3, and 12 for gpt2")->check(at_least(1));
  app.add_option("--width", given.width, "Default: 96, and 768 for gpt2. A multiple of a head's 32, or 64")
      ->check(at_least(1));
  app.add_option("--vocabulary", given.vocabulary, "Default: 256 for text, and 50257 for token ids")
      ->check(at_least(1));
  app.add_option("--context", own.context, "The tokens of a sample")->check(at_least(1));
  app.add_option("--positions", given.positions,
                 "The longest context of the model. Default: --context, and at least 1024 for gpt2")
      ->check(at_least(1));

  app.option_defaults()->group("Length and data");
  app.add_option("--steps", s.steps, "Default: 1500")->check(at_least(0));
  app.add_option("--steps-per-epoch", s.steps_per_epoch, "Between validations. Default: 500")
      ->check(at_least(1));
  app.add_option("--epochs-per-run", s.epochs_per_run, "Ends after so many, for --resume to go on")
      ->check(at_least(0));
}

void finish(train::Settings& s, Settings& own, const GivenSizes& given) {
  const std::string name = CLI::detail::to_lower(s.data);
  if (own.data_format.empty())
    own.data_format = name.ends_with(".bin") || name.ends_with(".bin.gz") ? "uint16" : "text";
  own.layers = given.layers.value_or(own.is_gpt2() ? 12 : 3);
  own.width = given.width.value_or(own.is_gpt2() ? 768 : 96);
  own.vocabulary = given.vocabulary.value_or(own.reads_text() ? 256 : 50257);
  own.positions = given.positions.value_or(std::max<std::int64_t>(own.context, own.is_gpt2() ? 1024 : 0));
  if (own.width % own.head_width() != 0)
    throw CLI::ValidationError("--width", "it must be a multiple of " + std::to_string(own.head_width()));
  if (own.reads_text() && own.vocabulary != 256)
    throw CLI::ValidationError("--vocabulary",
                               "text has 256 tokens, its bytes. Others need a file of token ids");
  if (own.context > own.positions) throw CLI::ValidationError("--context", "it must be at most --positions");
  if (!own.reads_text() && !own.prompt.empty())
    throw CLI::ValidationError("--prompt", "it needs text as --data");
  if (s.precision == "fp16") throw CLI::ValidationError("--precision", "it must be fp32 or bf16");
  if (s.warm_up > 0 && s.schedule == default_schedule) s.schedule = "cosine";  // Or it would warm up twice.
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
  s.schedule = default_schedule;
  s.steps = 1500;
  s.steps_per_epoch = 500;
  GivenSizes given;
  const train::OptimizerDefaults adam{.lr = 4e-3f, .beta2 = 0.95f};
  return train::parse_flags(
      argc, argv,
      {.description = "Trains a GPT on the bytes of a text or on token ids, data-parallel.",
       .optimizers = {{"adam", adam}, {"adamw", adam}, {"muon", {8e-3f}}},
       .watch = "validation/loss",
       .add_flags = [&](CLI::App& app) { add_flags(app, s, own, given); },
       .finish = [&] { finish(s, own, given); }},
      s);
}

}  // namespace lm
