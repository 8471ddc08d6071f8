#pragma once

#include <cstddef>

namespace train {

/// The defaults change nothing.
struct Augmentation {
  float label_smoothing =
      0;             ///< The share of each target that is spread over all classes (Szegedy et al., 2016).
  double mixup = 0;  ///< The alpha of mixup (Zhang et al., 2018).
  std::size_t cutout = 0;  ///< The side of a square that is blanked (DeVries and Taylor, 2017).
  std::size_t repeats =
      1;  ///< Copies of each sample in its batch, each augmented anew (Hoffer et al., 2020).
  double drop_channels = 0;  ///< The chance that an input channel is blanked. One always stays.
};

}  // namespace train
