#include "host_engine.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

namespace train {
namespace {

void clear(const Array& array) { std::ranges::fill(array.span(), 0.0f); }

/// One sample, as a row of pixels for each channel.
Matrix image(const Array& array, std::size_t sample) {
  return {array.data + sample * array.row(), array.channels, array.plane()};
}

/// The patches of an image have a row for each weight of a filter, and a column for each pixel.
Array patches_of(const Array& in, std::span<float> room) {
  return {in.channels * filter_side * filter_side, 1, in.height, in.width, room.data()};
}
std::size_t patches_size(const Array& in) { return patches_of(in, {}).size(); }

/// Calls `visit(pixels, place)` for each run of a sample's pixels, and each place that it has in the patches.
template <class Visit>
void for_each_run(const Array& in, std::size_t sample, const Array& patches, const Visit& visit) {
  for (std::size_t row = 0; row < patches.count; ++row) {
    const std::size_t dx = row % filter_side, dy = row / filter_side % filter_side;
    float* const channel = in.data + sample * in.row() + row / (filter_side * filter_side) * in.plane();
    const std::size_t left = std::max(padding, dx) - dx, right = in.width + padding - std::max(padding, dx);
    for (std::size_t y = std::max(padding, dy) - dy; y < in.height + padding - std::max(padding, dy); ++y) {
      visit(std::span(channel + (y + dy - padding) * in.width + (left + dx - padding), right - left),
            patches.data + row * in.plane() + y * in.width + left);
    }
  }
}

/// The places that padding fills stay as they are.
Matrix gather(const Array& in, std::size_t sample, const Array& patches) {
  for_each_run(in, sample, patches,
               [](std::span<float> pixels, float* place) { std::ranges::copy(pixels, place); });
  return patches.matrix();
}

/// Calls `visit` with the place of the first largest input of each window, and with that of its output.
template <class Visit>
void for_each_maximum(const Array& in, const Array& out, const Visit& visit) {
  static_assert(pool_side == 2);
  const auto larger = [&](std::size_t a, std::size_t b) {
    return a + (b - a) * static_cast<std::size_t>(in.data[b] > in.data[a]);
  };
  for (std::size_t row = 0; row < out.count * out.channels * out.height; ++row) {
    const std::size_t start = row / out.height * in.plane() + row % out.height * pool_side * in.width;
    for (std::size_t x = 0, at = start; x < out.width; ++x, at += pool_side)
      visit(larger(larger(at, at + 1), larger(at + in.width, at + in.width + 1)), row * out.width + x);
  }
}

}  // namespace

void HostEngine::multiply(Matrix a, Matrix b, Array product) {
  clear(product);
  add_product(a, b, product.data);
}

void HostEngine::add_bias(Array bias, Array out) {
  const auto room = device().scratch<float>(out.row());
  for (std::size_t channel = 0; channel < out.channels; ++channel)
    std::fill_n(&room.span()[channel * out.plane()], out.plane(), bias.data[channel]);
  for (float* sample = out.data; sample != out.data + out.size(); sample += out.row())
    std::transform(sample, sample + out.row(), room.span().begin(), sample, std::plus{});
}

void HostEngine::bias_gradient(Array delta, Array gradient) {
  const auto room = device().scratch<float>(delta.row());
  float* const sums = room.span().data();
  std::fill_n(sums, delta.row(), 0.0f);
  for (const float* sample = delta.data; sample != delta.data + delta.size(); sample += delta.row())
    std::transform(sample, sample + delta.row(), sums, sums, std::plus{});
  for (std::size_t channel = 0; channel < delta.channels; ++channel)
    gradient.data[channel] =
        std::reduce(sums + channel * delta.plane(), sums + (channel + 1) * delta.plane());
}

void HostEngine::convolve(Array in, Array filter, Array out) {
  const auto room = device().scratch<float>(patches_size(in));
  const Array patches = patches_of(in, room.span());
  clear(patches);
  clear(out);
  for (std::size_t sample = 0; sample < in.count; ++sample)
    add_product(filter.matrix(), gather(in, sample, patches), out.data + sample * out.row());
}

void HostEngine::filter_gradient(Array in, Array delta, Array gradient) {
  const auto room = device().scratch<float>(patches_size(in));
  const Array patches = patches_of(in, room.span());
  clear(patches);
  clear(gradient);
  for (std::size_t sample = 0; sample < in.count; ++sample)
    add_product(image(delta, sample), gather(in, sample, patches).transposed(), gradient.data);
}

void HostEngine::convolve_back(Array filter, Array delta, Array in_delta) {
  const auto room = device().scratch<float>(patches_size(in_delta));
  const Array patches = patches_of(in_delta, room.span());
  clear(in_delta);
  for (std::size_t sample = 0; sample < delta.count; ++sample) {
    multiply(filter.matrix().transposed(), image(delta, sample), patches);
    for_each_run(in_delta, sample, patches, [](std::span<float> pixels, const float* place) {
      std::transform(pixels.begin(), pixels.end(), place, pixels.begin(), std::plus{});
    });
  }
}

void HostEngine::pool(Array in, Array out) {
  for_each_maximum(in, out, [&](std::size_t from, std::size_t to) { out.data[to] = in.data[from]; });
}

void HostEngine::pool_back(Array in, Array out, Array delta, Array in_delta) {
  clear(in_delta);
  for_each_maximum(in, out, [&](std::size_t from, std::size_t to) { in_delta.data[from] = delta.data[to]; });
}

}  // namespace train
