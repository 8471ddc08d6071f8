#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/core/dtype.hpp"
#include "gradwire/core/error.hpp"
#include "gradwire/core/framework.hpp"
#include "gradwire/core/function_ref.hpp"
#include "gradwire/core/range.hpp"
#include "gradwire/core/shape.hpp"
#include "gradwire/core/weight_status.hpp"

namespace gradwire {

/// The place of a tensor in its `Parameters`.
struct Slot {
  std::size_t index = 0;
  bool operator==(const Slot&) const = default;
};

/// What a tensor is to its model. A `MatrixOptimizer` takes hidden matrices whole, and leaves all else to its
/// other optimizer.
enum class Role : std::uint8_t {
  unspecified,  ///< As `hidden`, unless `gradwire::parameters` recognizes it.
  hidden,
  embedding,
  head
};

struct TensorOptions {
  float lr_scale = 1;    ///< Multiplies the optimizer's rate.
  bool decay = true;     ///< False sets the optimizer's `weight_decay` to 0 for this tensor.
  bool compress = true;  ///< False sends the gradient dense, whatever the codec.
  /// True leaves it out of every step: it is neither sent nor updated, and has no state. Of a buffer, it says
  /// that forward never changes it, so that steps need no copy to roll it back to.
  bool frozen = false;
  Role role = Role::unspecified;
};

namespace detail {

/// What files say of a tensor beyond its name and shape.
struct StoredForm {
  std::vector<std::string> aliases{};  ///< The other names of tied weights.
  std::optional<Shape> shape{};        ///< For a tensor of one extent that files give none, or several.
  bool is_bool = false;
};

}  // namespace detail

struct Tensor {
  std::string name;
  Shape shape;
  View weights;
  View gradient;  ///< Empty for a buffer, and while a parameter has none.
  TensorOptions options;
  /// In elements, for each extent. Empty if the tensor is row-major, as all are that `add` takes.
  std::vector<std::int64_t> strides{};
  /// For gradwire's own use. Tensors of different fragments are exchanged at different steps, and so share no
  /// bucket.
  std::size_t fragment = 0;
  detail::StoredForm stored{};
};

namespace detail {

inline MatrixShape matrix_of(const Tensor& tensor) {
  const auto rows = static_cast<std::size_t>(tensor.shape.extents().front());
  return {rows, rows == 0 ? 0 : tensor.weights.size() / rows};
}

/// Whether a `MatrixOptimizer` takes the tensor whole. One with a single row or column is a vector.
inline bool is_hidden_matrix(const Tensor& tensor) {
  const MatrixShape shape = matrix_of(tensor);
  const bool hidden = tensor.options.role == Role::unspecified || tensor.options.role == Role::hidden;
  return hidden && shape.rows > 1 && shape.columns > 1;
}

inline bool same_view(View a, View b) {
  return a.bytes().data() == b.bytes().data() && a.bytes().size() == b.bytes().size() && a.type() == b.type();
}

/// The checked list of tensors behind `Parameters`.
class TensorTable {
 public:
  GRADWIRE_COLD Slot add(Tensor tensor) {
    check_gradient(tensor.name, tensor.weights, tensor.gradient);
    if (!is_finite(tensor.options.lr_scale) || tensor.options.lr_scale < 0) {
      refuse(tensor.name, text("has lr_scale ", tensor.options.lr_scale, ". It must be 0 or more."));
    }
    append(parameters_, std::move(tensor));
    status_.replaced.push_back(0);
    return {parameters_.size() - 1};
  }

  GRADWIRE_COLD void add_buffer(Tensor tensor) { append(buffers_, std::move(tensor)); }

  GRADWIRE_COLD void add_alias(Slot slot, std::string name) {
    static_cast<void>(at(slot));
    claim(name);
    parameters_[slot.index].stored.aliases.push_back(std::move(name));
  }

  /// Calls `use` on each parameter and buffer, with the part of it that may be changed.
  void for_stored_forms(FunctionRef<void(const Tensor&, StoredForm&)> use) {
    for (std::vector<Tensor>* list : {&parameters_, &buffers_}) {
      for (Tensor& tensor : *list) use(tensor, tensor.stored);
    }
  }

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

  /// From now on, the `follow` calls ask `framework` where its tensors are. Without one they do nothing.
  void hand_to(std::unique_ptr<Framework> framework) { framework_ = std::move(framework); }
  [[nodiscard]] Framework* framework() const { return framework_.get(); }

  void follow_weights() {
    if (!framework_) return;
    for (std::size_t slot = 0; slot < framework_->parameter_count(); ++slot)
      follow(parameters_[slot].weights, framework_->weights(slot));
    follow_buffers();
  }

  void follow_buffers() {
    for (std::size_t number = 0; framework_ && number < framework_->buffer_count(); ++number)
      follow(buffers_[number].weights, framework_->buffer(number));
  }

  void follow_gradient(std::size_t slot) {
    if (follows(slot)) follow(parameters_[slot].gradient, framework_->gradient(slot));
  }

  void follow_all() {
    follow_weights();
    for (std::size_t slot = 0; follows(slot); ++slot) follow_gradient(slot);
  }

  /// A framework's own optimizer updates just the tensors that have a gradient, so ranks must agree on those.
  void set_has_gradient(std::size_t slot, bool has) {
    if (!follows(slot) || parameters_[slot].gradient.empty() != has) return;
    framework_->set_has_gradient(slot, has);
    follow_gradient(slot);
  }

  /// Tells the framework that gradwire has written a tensor's weights.
  void note_write(std::size_t slot) const {
    if (follows(slot)) framework_->note_write(slot);
  }

  /// After all weights and buffers have been written anew, outside a step.
  void note_rewrite() {
    for (std::size_t slot = 0; slot < parameters_.size(); ++slot) note_write(slot);
    status_.torn = false;
    status_.update_failed.reset();
    status_.keep_buffers();
  }

  [[nodiscard]] WeightStatus& status() { return status_; }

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
  [[nodiscard]] bool follows(std::size_t slot) const {
    return framework_ && slot < framework_->parameter_count();
  }

  /// It writes only what has changed, since an exchange may be reading the weights' size.
  void follow(View& bound, View now) {
    if (same_view(bound, now)) return;
    bound = now;
    ++rebinds_;
  }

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

  void claim(const std::string& name) {
    if (name.empty()) throw InvalidArgument("a tensor's name must not be empty.");
    if (!names_.insert(name).second) refuse(name, "was added twice. Names must be unique.");
  }

  GRADWIRE_COLD void append(std::vector<Tensor>& list, Tensor tensor) {
    if (tensor.shape.extents().empty()) tensor.shape = {tensor.weights.size()};
    if (element_count(tensor.shape) != tensor.weights.size()) {
      refuse(tensor.name, text("has ", tensor.weights.size(), " elements, which do not fit its shape ",
                               describe(tensor.shape), "."));
    }
    claim(tensor.name);
    list.push_back(std::move(tensor));
  }

  std::vector<Tensor> parameters_;
  std::vector<Tensor> buffers_;
  std::set<std::string> names_;
  WeightStatus status_;
  std::unique_ptr<Framework> framework_;
  std::atomic<std::uint64_t> rebinds_ = 0;  ///< During backward, several threads may rebind.
};

}  // namespace detail
}  // namespace gradwire
