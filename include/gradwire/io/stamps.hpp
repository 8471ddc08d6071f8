// Which save a checkpoint's files come from, and when that was.

#pragma once

#include <cstddef>
#include <string>

#include "gradwire/io/folder.hpp"
#include "gradwire/io/format.hpp"
#include "gradwire/io/safetensors.hpp"

namespace gradwire::detail {

/// The time at which a state file was saved, or 0 if it does not say.
inline std::size_t time_of(const SafetensorsReader& state) {
  return natural_in(state.metadata(time_key).value_or("")).value_or(0);
}

/// Formats 1 and 2 have no id.
inline std::string id_of(const SafetensorsReader& file) {
  return std::string(file.metadata(id_key).value_or(file.metadata(header_key).value_or("")));
}

/// The id of the checkpoint or draft in a folder. It is empty if no state file there can be read.
GRADWIRE_COLD inline std::string id_in(const Path& folder) try {
  return holds_checkpoint(folder) ? id_of(SafetensorsReader(folder / state_file)) : "";
} catch (const Error&) {
  return "";
}

}  // namespace gradwire::detail
