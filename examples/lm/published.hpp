#pragma once

// GPT-2 as Hugging Face's hub has it.

#include <filesystem>
#include <gradwire/io/weight_match.hpp>

#include "settings.hpp"

namespace lm {

void adapt_to_published_weights(gradwire::LoadOptions& options);

/// Writes a folder that `from_pretrained` opens.
void write_for_transformers(const std::filesystem::path& folder, const Settings& settings,
                            const gradwire::detail::AnyParameters& parameters);

}  // namespace lm
