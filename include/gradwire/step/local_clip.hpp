#pragma once

#include <cmath>
#include <cstddef>
#include <span>

#include "gradwire/core/tensor_table.hpp"
#include "gradwire/core/verdict.hpp"
#include "gradwire/device/arithmetic.hpp"

namespace gradwire::detail {

/// The factor that limits the norm of this rank's gradient, or 1 if that is not finite. It waits for the
/// device.
template <Real T, Device D>
double local_clip(D& device, std::span<const Tensor> tensors, double loss_scale, double limit) {
  const auto total = device.template scratch<double>(1);
  device.zero(std::as_writable_bytes(total.span()));
  for (const Tensor& tensor : tensors) {
    const Range all{0, tensor.options.frozen ? 0 : tensor.gradient.size()};
    for (std::size_t i = 0; i * D::chunk_length < all.end; ++i) {
      const Range range = all.chunk(i, D::chunk_length);
      const View part = tensor.gradient.subview(range.begin, range.size());
      const auto wide = device.template scratch<T>(part.holds<T>() ? 0 : part.size());
      if (!part.holds<T>()) widen(device, part, wide.span());
      accumulate_squares(device, total.span().data(),
                         read_only(part.holds<T>() ? part.as<T>() : wide.span()));
    }
  }
  double squares = 0;
  device.download(std::as_bytes(total.span()), std::as_writable_bytes(std::span(&squares, 1)));
  return is_finite(squares) ? clip_factor(std::sqrt(squares) / loss_scale, limit) : 1;
}

}  // namespace gradwire::detail
