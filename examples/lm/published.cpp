#include "published.hpp"

#include <gradwire/io/save_weights.hpp>
#include <iostream>

#include "../common/output.hpp"

namespace lm {

/// Some files are of the model without its head, and older ones hold the masks of attention.
void adapt_to_published_weights(gradwire::LoadOptions& options) {
  options.ignore.insert(options.ignore.end(), {"*.attn.bias", "*.attn.masked_bias"});
  options.rename = [](const std::string& name) {
    return name.starts_with("transformer.") || name.starts_with("lm_head.") ? name : "transformer." + name;
  };
}

void write_for_transformers(const std::filesystem::path& folder, const Settings& settings,
                            const gradwire::detail::AnyParameters& parameters) {
  gradwire::save_weights(folder / "model.safetensors", parameters);
  const std::int64_t end_of_text = std::min<std::int64_t>(settings.vocabulary - 1, 50256);
  const nlohmann::json config{{"architectures", {"GPT2LMHeadModel"}},
                              {"model_type", "gpt2"},
                              {"activation_function", "gelu_new"},
                              {"n_layer", settings.layers},
                              {"n_embd", settings.width},
                              {"n_head", settings.width / settings.head_width()},
                              {"n_positions", settings.positions},
                              {"vocab_size", settings.vocabulary},
                              {"bos_token_id", end_of_text},
                              {"eos_token_id", end_of_text}};
  train::replace_text(folder / "config.json", config.dump(2) + "\n");
  std::cout << "wrote " << folder.string() << '\n';
}

}  // namespace lm
