#include "loader.hpp"

#include <algorithm>

namespace train {
namespace {

/// Blends each row with the one as far from the end as it is from the start.
void mix_rows(std::span<float> rows, std::size_t count, float own_share) {
  const std::size_t length = rows.size() / count;
  for (std::size_t row = 0; row < count / 2; ++row) {
    for (std::size_t i = 0; i < length; ++i) {
      float &a = rows[row * length + i], &b = rows[(count - 1 - row) * length + i];
      const float shift = (1 - own_share) * (b - a);
      a += shift;
      b -= shift;
    }
  }
}

/// The larger side of a draw from Beta(alpha, alpha).
float draw_share(double alpha, std::mt19937_64& random) {
  std::gamma_distribution<double> gamma(alpha);
  const double a = gamma(random), b = gamma(random);
  return a + b > 0 ? static_cast<float>(std::max(a, b) / (a + b)) : 1;
}

}  // namespace

Inputs Loader::load(std::span<const std::size_t> batch, std::uint64_t seed) const {
  const std::size_t count = batch.size() * augment_.repeats, pixels = images_->pixels(),
                    classes = images_->classes;
  const float gain = 1 / (255 * images_->deviation), shift = images_->mean / images_->deviation;
  std::mt19937_64 random(seed);
  Inputs inputs{std::vector<float>(count * pixels),
                std::vector<float>(count * classes, augment_.label_smoothing / static_cast<float>(classes)),
                {}};
  for (const std::size_t index : batch) inputs.labels.push_back(images_->labels[index]);
  for (std::size_t row = 0; row < count; ++row) {
    const std::size_t index = batch[row % batch.size()];
    const std::span<float> image = std::span(inputs.pixels).subspan(row * pixels, pixels);
    std::ranges::transform(images_->image(index), image.begin(),
                           [&](float pixel) { return pixel * gain - shift; });
    inputs.targets[row * classes + images_->labels[index]] += 1 - augment_.label_smoothing;
    if (augment_.cutout > 0) cut_out(image, random);
    if (augment_.drop_channels > 0) drop_channels(image, random);
  }
  if (augment_.mixup > 0) {
    const float share = draw_share(augment_.mixup, random);
    mix_rows(inputs.pixels, count, share);
    mix_rows(inputs.targets, count, share);
  }
  return inputs;
}

/// The square's centre is any pixel, so it may reach over an edge.
void Loader::cut_out(std::span<float> image, std::mt19937_64& random) const {
  const auto stretch = [&](std::size_t extent) {
    const std::size_t centre = random() % extent, before = augment_.cutout / 2;
    return std::pair(centre - std::min(centre, before), std::min(extent, centre + augment_.cutout - before));
  };
  const auto [top, bottom] = stretch(images_->height);
  const auto [left, right] = stretch(images_->width);
  for (std::size_t channel = 0; channel < images_->channels; ++channel) {
    for (std::size_t y = top; y < bottom; ++y)
      std::ranges::fill(image.subspan((channel * images_->height + y) * images_->width + left, right - left),
                        0.0f);
  }
}

void Loader::drop_channels(std::span<float> image, std::mt19937_64& random) const {
  std::vector<std::size_t> dropped;
  for (std::size_t channel = 0; channel < images_->channels; ++channel) {
    if (std::bernoulli_distribution(augment_.drop_channels)(random)) dropped.push_back(channel);
  }
  if (dropped.size() == images_->channels) std::erase(dropped, random() % images_->channels);
  const std::size_t plane = images_->height * images_->width;
  for (const std::size_t channel : dropped) std::ranges::fill(image.subspan(channel * plane, plane), 0.0f);
}

}  // namespace train
