#include "loader.hpp"

#include <set>

#include "support/checks.hpp"

using test::Floats;

namespace {

/// Two images of three channels of 8 x 8. Once loaded, all pixels are 1 in the first and 2 in the second.
train::Inputs load(const train::Augmentation& augmentation, std::uint64_t seed) {
  train::Images images{8, 8, std::vector<std::uint8_t>(192, 1), {0, 3}, 3, 4, 0, 1.0f / 255};
  images.values.resize(384, 2);
  return train::Loader(images, augmentation).load(std::array<std::size_t, 2>{0, 1}, seed);
}

std::ptrdiff_t blanks(const train::Inputs& inputs, std::size_t row) {
  return std::ranges::count(std::span(inputs.pixels).subspan(192 * row, 192), 0.0f);
}

}  // namespace

TEST_CASE("label smoothing spreads a share over all classes") {
  CHECK(load({}, 0).targets == Floats{1, 0, 0, 0, 0, 0, 0, 1});
  CHECK(test::distance(load({.label_smoothing = 0.2f}, 0).targets,
                       Floats{0.85f, 0.05f, 0.05f, 0.05f, 0.05f, 0.05f, 0.05f, 0.85f}) < 1e-6);
}

TEST_CASE("mixup blends pixels and targets by one share, which is uniform at an alpha of 1") {
  double mean = 0;
  for (std::uint64_t seed = 0; seed < 400; ++seed) {
    const train::Inputs mixed = load({.mixup = 1}, seed);
    const float own = mixed.targets[0];
    mean += double{own} / 400;
    CHECK(test::distance(Floats{mixed.pixels[0], mixed.pixels.back(), mixed.targets[3], mixed.targets[7]},
                         Floats{2 - own, 1 + own, 1 - own, own}) < 1e-5);
  }
  CHECK(std::abs(mean - 0.75) < 0.03);
}

TEST_CASE("cutout blanks a square in all channels, less at an edge, and each repeat gets its own") {
  std::set<std::ptrdiff_t> areas;
  const train::Inputs inputs = load({.cutout = 3, .repeats = 100}, 1);
  for (std::size_t row = 0; row < 200; ++row) areas.insert(blanks(inputs, row));
  CHECK(areas == std::set<std::ptrdiff_t>{12, 18, 27});
  CHECK((inputs.labels.size() == 2 && inputs.targets.size() == 800 && inputs.targets.back() == 1));
  CHECK(load({.cutout = 3, .repeats = 100}, 1).pixels == inputs.pixels);
}

TEST_CASE("whole channels are dropped, but never all") {
  std::set<std::ptrdiff_t> areas;
  const train::Inputs inputs = load({.repeats = 50, .drop_channels = 0.5}, 1);
  for (std::size_t row = 0; row < 100; ++row) areas.insert(blanks(inputs, row));
  CHECK(areas == std::set<std::ptrdiff_t>{0, 64, 128});
}
