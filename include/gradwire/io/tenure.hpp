#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

#include "gradwire/comm/channel.hpp"
#include "gradwire/core/algorithms.hpp"
#include "gradwire/io/folder.hpp"

namespace gradwire::detail {

/// The time for which one member of a swarm saves to a place that others see too.
///
/// A member that is paused in the middle of a save loses its place to the next, and knows nothing of that
/// when it wakes. So each leaves an empty file with the number of the membership that has elected it, and a
/// save changes nothing more once there is one with a higher number. That number is a fencing token.
class Tenure {
 public:
  /// One that never ends, as among ranks that stay.
  Tenure() = default;

  /// The name of its file is `stem` and then `number`.
  Tenure(Path stem, std::uint32_t number) : stem_(std::move(stem)), number_(number) {}

  /// Ends all earlier ones.
  GRADWIRE_COLD void begin() const {
    File::to_write(Path(stem_) += text(number_));
    std::error_code gone;
    for (const Path& entry : entries_of(stem_.parent_path())) {
      if (number_in(entry) < number_) std::filesystem::remove(entry, gone);
    }
  }

  /// It then lasts until the next one begins.
  GRADWIRE_COLD void extend_to_latest() {
    for (const Path& entry : entries_of(stem_.parent_path())) number_ = std::max(number_, number_in(entry));
  }

  [[nodiscard]] GRADWIRE_COLD bool has_ended() const {
    return !stem_.empty() && any_of(entries_of(stem_.parent_path()),
                                    [this](const Path& each) { return number_in(each) > number_; });
  }

  void require() const {
    if (has_ended()) throw Error("its writer has been replaced.");
  }

  /// Runs a save. Once the tenure has ended, a failure of that is only worth a warning.
  GRADWIRE_COLD void exercise(const Channel& channel, FunctionRef<void()> save) const {
    try {
      save();
    } catch (const Error&) {
      if (!has_ended()) throw;
      channel.warn("a checkpoint is left out, because another member has taken over its folder.");
    }
  }

 private:
  /// For any other file, it is this tenure's own.
  [[nodiscard]] std::uint32_t number_in(const Path& entry) const {
    const std::string name = entry.filename().string(), stem = stem_.filename().string();
    std::uint32_t number = number_;
    if (name.starts_with(stem)) std::from_chars(name.data() + stem.size(), name.data() + name.size(), number);
    return number;
  }

  Path stem_;
  std::uint32_t number_ = 0;
};

}  // namespace gradwire::detail
