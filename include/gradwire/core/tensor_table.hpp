#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/core/dtype.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/shape.hpp"

namespace gradwire {

/// The place of a tensor in its `Parameters`.
struct Slot {
  std::size_t index = 0;
  bool operator==(const Slot&) const = default;
};

struct TensorOptions {
  float lr_scale = 1;    ///< Multiplies the optimizer's rate.
  bool decay = true;     ///< False sets the optimizer's `weight_decay` to 0 for this tensor.
  bool compress = true;  ///< False sends the gradient dense, whatever the codec.
  bool frozen =
      false;  ///< True leaves it out of every step: it is neither sent nor updated, and has no state.
};

struct Tensor {
  std::string name;
  Shape shape;
  View weights;
  View gradient;  ///< Empty for a buffer, and while a parameter has none.
  TensorOptions options;
};

namespace detail {

/// The checked list of tensors behind `Parameters`.
class TensorTable {
 public:
  GRADWIRE_COLD Slot add(Tensor tensor) {
    check_gradient(tensor.name, tensor.weights, tensor.gradient);
    if (!is_finite(tensor.options.lr_scale) || tensor.options.lr_scale < 0) {
      refuse(tensor.name, text("has lr_scale ", tensor.options.lr_scale, ". It must be 0 or more."));
    }
    append(parameters_, std::move(tensor));
    return {parameters_.size() - 1};
  }

  GRADWIRE_COLD void add_buffer(Tensor tensor) { append(buffers_, std::move(tensor)); }

  void rebind(Slot slot, View weights, View gradient) {
    const Tensor& old = at(slot);
    if (weights.size() != old.weights.size() || weights.type() != old.weights.type()) {
      refuse(old.name, text("has ", old.weights.size(), " ", name_of(old.weights.type()),
                            " weights, and cannot be rebound to ", weights.size(), " of type ",
                            name_of(weights.type()), "."));
    }
    check_gradient(old.name, weights, gradient);
    ++rebinds_;
    parameters_[slot.index].weights = weights;
    parameters_[slot.index].gradient = gradient;
  }

  [[nodiscard]] const Tensor& at(Slot slot) const {
    if (slot.index >= parameters_.size()) {
      throw InvalidArgument(text("there is no slot ", slot.index, " among ", parameters_.size(),
                                 " parameters. Use a Slot that add returned."));
    }
    return parameters_[slot.index];
  }

  [[nodiscard]] const std::vector<Tensor>& parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<Tensor>& buffers() const { return buffers_; }

  [[nodiscard]] std::uint64_t rebinds() const { return rebinds_; }

 private:
  GRADWIRE_COLD [[noreturn]] static void refuse(const std::string& name, const std::string& reason) {
    throw InvalidArgument(text("tensor ", in_quotes(name), " ", reason));
  }

  static void check_gradient(const std::string& name, View weights, View gradient) {
    if (!gradient.empty() && gradient.size() != weights.size()) {
      refuse(name, text("has ", weights.size(), " weights but a gradient of length ", gradient.size(),
                        ". The two must have the same length."));
    }
    if (overlap(weights.bytes(), gradient.bytes()))
      refuse(name, "has its gradient in the memory of its weights.");
  }

  GRADWIRE_COLD void append(std::vector<Tensor>& list, Tensor tensor) {
    if (tensor.name.empty()) throw InvalidArgument("a tensor's name must not be empty.");
    if (tensor.shape.extents().empty()) tensor.shape = {tensor.weights.size()};
    if (element_count(tensor.shape) != tensor.weights.size()) {
      refuse(tensor.name, text("has ", tensor.weights.size(), " elements, which do not fit its shape ",
                               describe(tensor.shape), "."));
    }
    if (!names_.insert(tensor.name).second) refuse(tensor.name, "was added twice. Names must be unique.");
    list.push_back(std::move(tensor));
  }

  std::vector<Tensor> parameters_;
  std::vector<Tensor> buffers_;
  std::set<std::string> names_;
  std::atomic<std::uint64_t> rebinds_ = 0;  ///< During backward, several threads may rebind.
};

}  // namespace detail
}  // namespace gradwire
