#pragma once

#include <gradwire/gradwire.hpp>

#include "idx.hpp"
#include "settings.hpp"

namespace train {

/// What the ranks of one process share. Making it finds every fault in the settings and the data.
class Job {
 public:
  explicit Job(const Settings& settings);

  /// One rank's part.
  void run(gradwire::AnyBackend& world) const;

 private:
  Settings settings_;
  gradwire::AnyCodec codec_;
  gradwire::AnyOptimizer optimizer_;
  Images train_;
  Images test_;
};

}  // namespace train
