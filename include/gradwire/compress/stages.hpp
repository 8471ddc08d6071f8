#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "gradwire/compress/any_codec.hpp"

namespace gradwire::detail {

/// A codec at each step of its warm-up. The first stage has the longest messages.
template <Device D>
class Stages {
 public:
  GRADWIRE_COLD explicit Stages(const BasicAnyCodec<D>& codec)
      : warm_up_steps_(codec.traits().correction.value_or(Correction{}).warm_up_steps) {
    for (int stage = 0; stage < Correction::stages && warm_up_steps_ > 0; ++stage)
      stages_.push_back(codec.at_stage(stage));
    stages_.push_back(codec);
  }

  [[nodiscard]] const BasicAnyCodec<D>& at(std::int64_t step) const {
    if (step >= warm_up_steps_) return stages_.back();
    return stages_[static_cast<std::size_t>(step * Correction::stages / warm_up_steps_)];
  }

 private:
  std::int64_t warm_up_steps_;
  std::vector<BasicAnyCodec<D>> stages_;
};

}  // namespace gradwire::detail
