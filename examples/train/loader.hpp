#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "augmentation.hpp"
#include "images.hpp"

namespace train {

/// A batch as a network takes it. The samples' first copies come first.
struct Inputs {
  std::vector<float> pixels;
  std::vector<float> targets;        ///< A probability for each image and class.
  std::vector<std::uint8_t> labels;  ///< One for each sample. Under mixup, that of the larger part.
};

/// Images as a `gradwire::Dataset` that loads its own batches, and so can be prefetched.
class Loader {
 public:
  explicit Loader(const Images& images, const Augmentation& augmentation = {})
      : images_(&images), augment_(augmentation) {}

  [[nodiscard]] std::size_t size() const { return images_->size(); }
  [[nodiscard]] Inputs load(std::span<const std::size_t> batch, std::uint64_t seed) const;

 private:
  void cut_out(std::span<float> image, std::mt19937_64& random) const;
  void drop_channels(std::span<float> image, std::mt19937_64& random) const;

  const Images* images_;
  Augmentation augment_;
};

}  // namespace train
