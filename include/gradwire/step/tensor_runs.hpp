#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/device.hpp"
#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

/// Some bytes of a tensor.
struct ByteRun {
  std::byte* first;
  std::size_t size;
  std::size_t offset;  ///< The bytes of all runs before it.
  DType type;
};

/// Tensors of any types cut into runs of bytes, as a table in the device's memory. One launch then covers
/// all.
template <Device D>
class TensorRuns {
 public:
  GRADWIRE_COLD TensorRuns(const D& device, std::span<const Tensor> tensors, std::size_t run_bytes,
                           FunctionRef<bool(std::size_t index)> is_wanted)
      : run_bytes_(run_bytes), places_(tensors.size()) {
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      if (is_wanted(index)) wanted_.push_back(index);
    }
    cut(tensors);
    table_ = device.template allocate<std::byte>(runs_.size() * sizeof(ByteRun));
    upload(device);
  }

  [[nodiscard]] bool have_moved(std::span<const Tensor> tensors) const {
    for (std::size_t index = 0; index < places_.size(); ++index) {
      if (place_of(tensors[index]) != places_[index]) return true;
    }
    return false;
  }

  /// The table for the tensors where they lie now. It waits for a GPU only if one has moved.
  const ByteRun* follow(const D& device, std::span<const Tensor> tensors) {
    if (have_moved(tensors)) {
      cut(tensors.first(places_.size()));
      upload(device);
    }
    return elements_in<ByteRun>(table_.span()).data();
  }

  /// The indices of the tensors that it covers, in order.
  [[nodiscard]] const std::vector<std::size_t>& wanted() const { return wanted_; }
  [[nodiscard]] std::size_t size() const { return runs_.size(); }
  [[nodiscard]] std::size_t bytes() const {
    return runs_.empty() ? 0 : runs_.back().offset + runs_.back().size;
  }

 private:
  static const std::byte* place_of(const Tensor& tensor) { return tensor.weights.bytes().data(); }

  void cut(std::span<const Tensor> tensors) {
    for (std::size_t index = 0; index < tensors.size(); ++index) places_[index] = place_of(tensors[index]);
    runs_.clear();
    for (const std::size_t index : wanted_) {
      const Tensor& tensor = tensors[index];
      const std::span<std::byte> all = tensor.weights.bytes();
      for (std::size_t at = 0; at < all.size(); at += run_bytes_)
        runs_.push_back({&all[at], std::min(run_bytes_, all.size() - at), bytes(), tensor.weights.type()});
    }
  }

  void upload(const D& device) const {
    if (!runs_.empty()) device.upload(array_bytes(runs_), table_.span());
  }

  std::size_t run_bytes_;
  std::vector<std::size_t> wanted_;
  std::vector<const std::byte*> places_;
  std::vector<ByteRun> runs_;
  Buffer<std::byte> table_;
};

/// The bytes that one thread of a device takes at a time.
template <Device D>
inline constexpr std::size_t bytes_per_thread = std::same_as<D, Host> ? 16 << 10 : 256;

}  // namespace gradwire::detail
