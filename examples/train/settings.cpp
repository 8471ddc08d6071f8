#include "settings.hpp"

#include "../common/flags.hpp"

namespace train {
namespace {

void add_flags(CLI::App& app, Settings& s, ImageSettings& images) {
  app.option_defaults()->group("The job");
  app.add_option("--mode", s.mode,
                 "both trains and validates; synthetic and input time the steps and the loading alone")
      ->transform(one_of({"both", "train", "validate", "predict", "synthetic", "input"}));
  app.add_option("--data", s.data, "The folder of four IDX files, or of CIFAR-10 or CIFAR-100")
      ->type_name("DIR");
  app.add_option("--inputs", images.inputs, "For predict: files of images, in the format of --data")
      ->type_name("FILE");
  app.add_option("--top", images.top, "For predict: the number of classes to give")->check(at_least(1));
  app.add_option("--auc-class", images.auc_class, "Also reports the ROC AUC of this class")
      ->check(at_least(0));

  app.option_defaults()->group("The model");
  app.add_option("--model", s.model, "Three linear layers, or two convolutions and two")
      ->transform(one_of({"mlp", "convnet"}));

  app.option_defaults()->group("Length and data");
  app.add_option("--epochs", s.epochs, "Default: 5, or as many as --steps takes")->check(at_least(0));
  app.add_option("--steps", s.steps, "The most in the whole run")->check(at_least(0));
  app.add_option("--steps-per-epoch", s.steps_per_epoch, "The most")->check(at_least(1));
  app.add_option("--min-steps-per-epoch", s.min_steps_per_epoch, "The data is passed over again until then")
      ->check(at_least(0));
  app.add_option("--epochs-per-run", s.epochs_per_run, "Ends after so many, for --resume to go on")
      ->check(at_least(0));
  app.add_flag("--drop-last", s.drop_last,
               "Leaves out the last samples of a pass, if they do not fill a step");
  Augmentation& a = images.augmentation;
  app.add_option("--label-smoothing", a.label_smoothing, "The share of a target that all classes get")
      ->check(up_to(1));
  app.add_option("--mixup", a.mixup, "Its alpha")->check(up_to(1000));
  app.add_option("--cutout", a.cutout, "The side of a square that is blanked")->check(at_least(0));
  app.add_option("--repeats", a.repeats, "Copies of each sample in its batch, each augmented anew")
      ->check(at_least(1));
  app.add_option("--drop-channels", a.drop_channels, "The chance that an input channel is blanked")
      ->check(up_to(1));
}

void finish(Settings& s, const ImageSettings& images) {
  if (images.inputs.empty() == (s.mode == "predict"))
    throw CLI::ValidationError("--inputs", "it goes with --mode predict");
  if (!s.epochs && !s.steps) s.epochs = s.mode == "synthetic" || s.mode == "input" ? 1 : 5;
}

}  // namespace

std::optional<int> parse_settings(int argc, const char* const* argv, Settings& settings,
                                  ImageSettings& images) {
  settings.model = "mlp";
  settings.data = GRADWIRE_TRAIN_DATA;
  return parse_flags(argc, argv,
                     {.description = "Trains an image classifier data-parallel.",
                      .watch = "validation/accuracy",
                      .add_flags = [&](CLI::App& app) { add_flags(app, settings, images); },
                      .finish = [&] { finish(settings, images); }},
                     settings);
}

}  // namespace train
