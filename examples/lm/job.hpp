#pragma once

#include <ATen/Parallel.h>

#include <gradwire/torch.hpp>
#include <iostream>
#include <utility>

#include "../common/launch.hpp"
#include "../common/training.hpp"
#include "gpt.hpp"
#include "published.hpp"
#include "text.hpp"

namespace lm {

namespace gw = gradwire;

class Job final : public train::Job {
 public:
  Job(train::Settings shared, Settings own)
      : train::Job(std::move(shared)), own_(std::move(own)), corpus_(read_corpus(settings().data, own_)) {
    note_data(corpus_.train.bytes);
    note_data(corpus_.validation.bytes);
  }

  void work_on_host(gw::AnyBackend& world) const override { work(world, gw::Host(), torch::kCPU); }

  /// One rank's part. `device` and `place` are the same device, as gradwire and LibTorch know it.
  template <gw::Device D>
  void work(gw::AnyBackend& world, const D& device, torch::Device place) const {
    const train::Settings& s = settings();
    at::set_num_threads(train::cores_of_rank(world));
    Gpt gpt(own_, static_cast<std::uint64_t>(s.seed));
    gpt.to(place, s.precision == "bf16" ? torch::kBFloat16 : torch::kFloat);

    gw::TorchModel model(gpt, [&](const std::vector<std::int64_t>& windows) {
      const torch::Tensor rows = gpt.rows_of(windows, own_.context + 1), targets = rows.slice(1, 1).flatten();
      const torch::Tensor logits = gpt.forward(rows.slice(1, 0, -1)).flatten(0, 1);
      return gw::TorchScore{torch::cross_entropy_loss(logits, targets), logits.argmax(1).eq(targets).sum(),
                            torch::scalar_tensor(targets.numel(), torch::kLong)};
    });
    const auto options = [&](const std::string& name, const torch::Tensor& weights) {
      gw::TensorOptions chosen = train::tensor_options(s, name);
      chosen.decay = s.decay_biases || weights.dim() > 1;
      return chosen;
    };
    train::TrainingOf<decltype(model), D> training(s, world, model, gw::parameters(gpt, device, options));
    auto& trainer = training.trainer();
    const auto fit = [&] {
      return s.mode == "both" ? trainer.fit(corpus_.train, corpus_.validation) : trainer.fit(corpus_.train);
    };
    const auto validate = [&] { return trainer.evaluate(corpus_.validation); };

    start(training, std::to_string(corpus_.train.tokens()) + (own_.reads_text() ? " bytes" : " tokens"));
    if (s.trains()) {
      if (!train(training, fit, validate)) return;
      if (own_.is_gpt2() && trainer.world().rank() == 0)
        write_for_transformers(s.out + "/model", own_, trainer.parameters());
    } else {
      prepare_to_score(training);
      const gw::Metrics metrics = validate();
      if (trainer.world().rank() == 0) train::write_values(s, metrics.values);
    }
    if (trainer.world().rank() == 0 && own_.reads_text() && own_.sample_bytes > 0)
      std::cout << printable(
                       gpt.go_on("\n" + own_.prompt, own_.sample_bytes, static_cast<std::uint64_t>(s.seed)))
                << '\n';
  }

 private:
  void adapt(gw::LoadOptions& options) const override { adapt_to_published_weights(options); }

  Settings own_;
  Corpus corpus_;
};

}  // namespace lm
