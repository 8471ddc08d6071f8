#pragma once

#include <torch/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

inline std::optional<DType> dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kBool:
    case at::kByte: return DType::u8;
    case at::kChar: return DType::i8;
    case at::kShort: return DType::i16;
    case at::kInt: return DType::i32;
    case at::kLong: return DType::i64;
    case at::kHalf: return DType::f16;
    case at::kBFloat16: return DType::bf16;
    case at::kFloat: return DType::f32;
    case at::kDouble: return DType::f64;
    default: return std::nullopt;
  }
}

inline constexpr std::string_view or_leave_it_out =
    " The last argument of gradwire::parameters can also leave it out.";

/// Tracks a tensor of a module, wherever LibTorch moves it. It keeps alive the memory that it last returned.
class TrackedTensor {
 public:
  GRADWIRE_COLD TrackedTensor(std::string name, at::Tensor tensor)
      : name_(std::move(name)),
        tensor_(std::move(tensor)),
        type_(tensor_.scalar_type()),
        device_(tensor_.device()),
        frozen_(!tensor_.requires_grad()) {
    if (!dtype_of(type_))
      refuse(text("has the type ", c10::toString(type_), ", which gradwire does not take.", or_leave_it_out));
    if (tensor_.layout() != at::kStrided || !tensor_.is_non_overlapping_and_dense())
      refuse(text("is sparse, or has gaps or repeats in its memory. Give the module a contiguous copy.",
                  or_leave_it_out));
    sizes_ = tensor_.sizes().vec();
    strides_ = tensor_.strides().vec();
  }

  [[nodiscard]] bool frozen() const { return frozen_; }

  GRADWIRE_COLD [[nodiscard]] Tensor describe(const TensorOptions& options) {
    Tensor tensor{name_, sizes_, weights(), {}, options};
    if (!tensor_.is_contiguous()) tensor.strides = strides_;
    if (sizes_.empty()) tensor.stored.shape = Shape();
    tensor.stored.is_bool = type_ == at::kBool;
    return tensor;
  }

  [[nodiscard]] View weights() {
    if (!fits(tensor_))
      refuse(
          text("has changed its type, shape, device or memory format. Call gradwire::parameters after that.",
               or_leave_it_out));
    memory_ = tensor_.storage();
    return view_of(tensor_);
  }

  /// Returns the gradient. Autograd may have made it sparse, or let it share memory with another gradient,
  /// even one that backward has yet to read. A dense copy then takes its place.
  [[nodiscard]] View gradient() {
    if (frozen_ && tensor_.requires_grad())
      refuse("was frozen when gradwire::parameters was called. Call that again, and make a new sync.");
    at::Tensor& gradient = tensor_.mutable_grad();
    if (frozen_ || !gradient.defined()) return {};
    const at::NoGradGuard no_grad;
    if (fits(gradient) && (gradient.is_same(gradient_) || gradient.storage().use_count() == 1)) {
      gradient_ = gradient;
    } else {
      gradient = gradient.is_sparse() ? scatter(gradient.coalesce(), spare_gradient())
                                      : spare_gradient().copy_(gradient);
    }
    return view_of(gradient_);
  }

  void set_has_gradient(bool has) { tensor_.mutable_grad() = has ? spare_gradient() : at::Tensor(); }

  /// Bumps the tensor's version, so that a backward through a graph that has saved the old weights fails, as
  /// it does after LibTorch's own optimizers.
  void note_write() const {
    if (!frozen_ && !tensor_.is_inference()) tensor_.unsafeGetTensorImpl()->bump_version();
  }

  /// Notes the gradient's version, so that a change before `unseal` can be detected.
  void seal() { sealed_version_ = gradient_._version(); }
  void unseal() { sealed_version_.reset(); }
  [[nodiscard]] bool sealed() const { return sealed_version_.has_value(); }
  [[nodiscard]] bool seal_is_broken() const {
    return sealed() && (!tensor_.grad().is_same(gradient_) || sealed_version_ != gradient_._version());
  }

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }

  GRADWIRE_COLD [[noreturn]] void refuse(std::string_view reason) const {
    throw InvalidArgument(text("tensor ", in_quotes(name_), " ", reason));
  }

 private:
  /// Whether `tensor` has the tracked type, device, shape and strides. The stride of an extent of 1 is
  /// ignored.
  [[nodiscard]] bool fits(const at::Tensor& tensor) const {
    if (tensor.layout() != at::kStrided || tensor.scalar_type() != type_ || tensor.device() != device_ ||
        tensor.sizes() != at::IntArrayRef(sizes_))
      return false;
    for (std::size_t axis = 0; axis < sizes_.size() && tensor.numel() > 0; ++axis) {
      if (sizes_[axis] > 1 && tensor.strides()[axis] != strides_[axis]) return false;
    }
    return true;
  }

  [[nodiscard]] View view_of(const at::Tensor& tensor) const {
    return {std::span(static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()), dtype_of(type_).value()};
  }

  /// Writes a sparse tensor to `dense`. `to_dense` would allocate, and loses a lone row whose values have a
  /// stride of 0.
  static at::Tensor& scatter(const at::Tensor& sparse, at::Tensor& dense) {
    c10::List<std::optional<at::Tensor>> places;
    for (const at::Tensor& axis : sparse.indices().unbind()) places.push_back(axis);
    return dense.zero_().index_put_(places, sparse.values());
  }

  /// Returns memory for a gradient: that of the last gradient, unless somebody still refers to it.
  at::Tensor& spare_gradient() {
    if (gradient_.use_count() != 1 || !fits(gradient_) || gradient_.storage().use_count() != 1)
      gradient_ = at::empty_strided(sizes_, strides_, at::TensorOptions(type_).device(device_));
    return gradient_;
  }

  std::string name_;
  at::Tensor tensor_;
  at::ScalarType type_;
  at::Device device_;
  bool frozen_;
  std::vector<std::int64_t> sizes_, strides_;
  at::Storage memory_;
  at::Tensor gradient_;
  std::optional<std::int64_t> sealed_version_;
};

}  // namespace gradwire::detail
