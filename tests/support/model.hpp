#pragma once

#include <gradwire/gradwire.hpp>
#include <string>
#include <vector>

#include "support/worlds.hpp"

namespace test {

/// A matrix of 20 columns, if it can be.
inline gw::Shape shape_for(std::size_t size) {
  return size % 20 == 0 ? gw::Shape{size / 20, 20} : gw::Shape();
}

/// Tensors "t0", "t1" and so on, which lie end to end in `w` and `g`.
template <gw::Real T = float>
struct Model {
  std::vector<T> w, g;
  gw::Parameters<T> params;
  std::vector<gw::detail::Range> ranges;

  explicit Model(const std::vector<std::size_t>& sizes, gw::Host host = {}) : params(std::move(host)) {
    for (const std::size_t size : sizes) {
      ranges.push_back({w.size(), w.size() + size});
      w.resize(w.size() + size);
    }
    g.resize(w.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      params.add(gw::detail::text("t", i), weights(i), gradient(i), shape_for(sizes[i]));
    }
  }

  std::span<T> weights(std::size_t i) { return ranges[i].of(std::span(w)); }
  std::span<T> gradient(std::size_t i) { return ranges[i].of(std::span(g)); }
  void set_gradient(const Floats& values) { std::copy(values.begin(), values.end(), g.begin()); }
  void fill_gradient(T value) { std::fill(g.begin(), g.end(), value); }

  /// One named state, laid out like `w`, with zeros where this rank holds none.
  template <class Sync>
  Floats state(Sync& sync, std::string_view name) {
    Floats flat(w.size());
    sync.visit_state([&](const gw::State& piece) {
      if (piece.name != name) return;
      const std::size_t at = ranges[std::stoul(std::string(piece.tensor.substr(1)))].begin + piece.offset;
      std::ranges::copy(piece.values.as<float>(), &flat[at]);
    });
    return flat;
  }
};

/// The bytes of all of a sync's state.
template <class Sync>
std::vector<std::byte> all_state(Sync& sync) {
  std::vector<std::byte> bytes;
  sync.visit_state([&](const gw::State& piece) {
    bytes.insert(bytes.end(), piece.values.bytes().begin(), piece.values.bytes().end());
  });
  return bytes;
}

/// A gradient that any rank can compute for any other.
inline Floats gradient_of(std::size_t rank, std::size_t step, std::size_t count) {
  return normal(count, 1000 * step + rank);
}

inline Doubles mean_gradient(std::size_t ranks, std::size_t step, std::size_t count) {
  Doubles mean(count);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    const Floats gradient = gradient_of(rank, step, count);
    for (std::size_t i = 0; i < count; ++i) mean[i] += double{gradient[i]} / static_cast<double>(ranks);
  }
  return mean;
}

inline std::ptrdiff_t count_subnormals(const Floats& values) {
  return std::ranges::count_if(values, [](float value) {
    const std::uint32_t magnitude = gw::to_bits(value) & gw::detail::magnitude_bits;
    return magnitude > 0 && magnitude < 1U << 23U;
  });
}

inline double norm_of(const Doubles& values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

}  // namespace test
