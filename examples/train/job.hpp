#pragma once

#include <string>
#include <vector>

#include "images.hpp"
#include "output.hpp"
#include "settings.hpp"
#include "worker.hpp"

namespace train {

/// What the ranks of one process share, and what each mode does.
class Job {
 public:
  /// Reads the data.
  explicit Job(Settings settings);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Images& test_images() const { return test_; }

  /// All ranks call this first, servers too. It checks that they have the same settings and data, and gives
  /// rank 0 the lock on --out, to be kept until the job ends.
  [[nodiscard]] OutputLock join(gradwire::AnyBackend& world) const;

  /// One rank's part.
  void run(Worker& worker) const;

 private:
  void take_weights(Worker& worker) const;
  void train(Worker& worker) const;
  void predict(Worker& worker) const;
  [[nodiscard]] gradwire::NamedValues time_input(gradwire::AnyBackend& world) const;

  Settings settings_;
  Images train_;
  Images test_;
  std::vector<Images> inputs_;
  std::size_t data_hash_ = 0;
};

/// The spec as gradwire spells it.
std::string checked_codec(const std::string& spec);

void run_on_host(const Job& job, gradwire::AnyBackend& world);

/// A server's part. It needs no model.
void serve(const Job& job, gradwire::AnyBackend& world);

}  // namespace train
