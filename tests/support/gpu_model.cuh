#pragma once

#include <numeric>

#include "support/gpus.cuh"
#include "support/model.hpp"

namespace test {

/// As `Model`, on a GPU, with weights of `E`.
template <gw::Element E = float>
struct GpuModel {
  OnGpu<E> w, g;
  gw::Parameters<float, gw::Cuda> params;

  GpuModel(const gw::Cuda& gpu, const std::vector<std::size_t>& sizes)
      : w(gpu, std::vector<E>(std::reduce(sizes.begin(), sizes.end()))), g(gpu, w.get()), params(gpu) {
    for (std::size_t i = 0, at = 0; i < sizes.size(); at += sizes[i++])
      params.add(gw::detail::text("t", i), w.span().subspan(at, sizes[i]), g.span().subspan(at, sizes[i]),
                 shape_for(sizes[i]));
  }
};

using GpuCodec = gw::BasicAnyCodec<gw::Cuda>;
using GpuSync = gw::GradientSync<gw::AnyBackend, GpuCodec, float, gw::Cuda>;
using GpuStep = gw::DataParallel<gw::AnyBackend, GpuCodec, gw::Sgd, float, gw::Cuda>;

inline GpuCodec gpu_codec(std::string_view spec) { return gw::parse_codec<gw::Cuda>(spec); }

/// The dense, the block and the sparse exchange.
inline constexpr std::array each_exchange{"none", "quantize:8", "topk:0.25+fp16"};
inline constexpr gw::Sgd with_momentum{.lr = 0.5f, .momentum = 0.5f};

}  // namespace test
