#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/core/parameters.hpp"
#include "gradwire/device/host.hpp"
#include "gradwire/torch/hooks.hpp"
#include "gradwire/torch/roles.hpp"
#include "gradwire/torch/tracked_tensor.hpp"

namespace gradwire {

/// Gives the options of a module's tensor, from its name and the tensor itself. If it returns nothing, the
/// parameter or buffer is left out, and stays each rank's own.
using TorchTensorOptions =
    std::function<std::optional<TensorOptions>(const std::string& name, const at::Tensor& tensor)>;

namespace detail {

class TorchFramework final : public Framework {
 public:
  /// Adds the module's tensors to an empty table, each once however many names it has.
  GRADWIRE_COLD TorchFramework(TensorTable& table, const torch::nn::Module& module, DType sums, bool on_host,
                               const TorchTensorOptions& options)
      : module_(&module), owner_(module.weak_from_this()), shared_(!owner_.expired()) {
    const TorchRoles roles(module);
    std::map<const at::TensorImpl*, std::vector<std::string>> aliases;
    std::map<std::string, const at::TensorImpl*> named;
    const auto add = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
      if (!seen_.emplace(tensor.unsafeGetTensorImpl(), tensor).second)
        return aliases[tensor.unsafeGetTensorImpl()].push_back(name);
      std::optional<TensorOptions> chosen = options ? options(name, tensor) : TensorOptions();
      if (!chosen) return;
      named[name] = tensor.unsafeGetTensorImpl();
      TrackedTensor tracked(name, tensor);
      require_device(tracked, on_host);
      if (!is_parameter)
        return table.add_buffer(
            buffers_.emplace_back(std::move(tracked)).describe({.frozen = chosen->frozen}));
      require_type(tracked, sums);
      require_own_memory(tracked, table);
      chosen->frozen = chosen->frozen || tracked.frozen();
      if (chosen->role == Role::unspecified) chosen->role = roles.of(tensor);
      table.add(parameters_.emplace_back(std::move(tracked)).describe(*chosen));
    };
    for (const auto& item : module.named_parameters())
      add(item.key(), item.value(), item.value().is_floating_point());
    for (const auto& item : module.named_buffers()) add(item.key(), item.value(), false);
    table.for_stored_forms(
        [&](const Tensor& tensor, StoredForm& form) { form.aliases = aliases[named[tensor.name]]; });
  }

  [[nodiscard]] std::size_t parameter_count() const override { return parameters_.size(); }
  [[nodiscard]] std::size_t buffer_count() const override { return buffers_.size(); }

  [[nodiscard]] View weights(std::size_t slot) override { return parameters_[slot].weights(); }
  [[nodiscard]] View buffer(std::size_t number) override { return buffers_[number].weights(); }
  [[nodiscard]] View gradient(std::size_t slot) override { return parameters_[slot].gradient(); }
  void set_has_gradient(std::size_t slot, bool has) override { parameters_[slot].set_has_gradient(has); }

  void note_write(std::size_t slot) override { parameters_[slot].note_write(); }

  GRADWIRE_COLD void require_complete() const override {
    const std::shared_ptr<const torch::nn::Module> alive = owner_.lock();
    if (shared_ && !alive) return;
    for (const auto& item : module_->named_parameters()) {
      if (seen_.contains(item.value().unsafeGetTensorImpl())) continue;
      throw InvalidArgument(text("the module has gained the parameter ", in_quotes(item.key()),
                                 " since gradwire::parameters was called, so ranks would not share it. Call "
                                 "that again, and make a new sync."));
    }
  }

  void announce(std::function<void(std::size_t)> ready) override {
    ready_ = std::move(ready);
    for (std::size_t slot = 0; slot < parameters_.size(); ++slot) {
      if (!parameters_[slot].tensor().requires_grad()) continue;
      hooks_.emplace_back(parameters_[slot].tensor(), [this, slot] {
        TrackedTensor& parameter = parameters_[slot];
        if (parameter.sealed())
          parameter.refuse("got a second gradient after begin. Call begin before the last backward only.");
        ready_(slot);
        parameter.seal();
      });
    }
  }

  void require_untouched() const override {
    for (const TrackedTensor& parameter : parameters_) {
      if (!parameter.seal_is_broken()) continue;
      parameter.refuse(
          "had its gradient changed while it was being exchanged. After begin, leave the gradients alone "
          "from backward to the end of the step. To drop this step, pass skip.");
    }
  }

  void stop_announcing() noexcept override {
    hooks_.clear();
    for (TrackedTensor& parameter : parameters_) parameter.unseal();
  }

 private:
  static void require_device(const TrackedTensor& tracked, bool on_host) {
    const at::Device device = tracked.tensor().device();
    if (on_host ? device.is_cpu() : device.is_cuda()) return;
    tracked.refuse(text("is on ", device.str(),
                        ". For a module on the CPU, call gradwire::parameters(module), "
                        "and for one on a GPU, gradwire::parameters(module, gpu).",
                        or_leave_it_out));
  }

  static void require_type(const TrackedTensor& tracked, DType sums) {
    const at::ScalarType type = tracked.tensor().scalar_type();
    if ((type == at::kDouble) == (sums == DType::f64)) return;
    tracked.refuse(
        text("has the type ", c10::toString(type),
             ". gradwire::parameters<double> takes doubles alone, and gradwire::parameters the rest."));
  }

  /// Refuses two tensors in the same memory, since autograd would give each a gradient of its own.
  static void require_own_memory(TrackedTensor& tracked, const TensorTable& table) {
    const View weights = tracked.weights();
    for (const Tensor& other : table.parameters()) {
      if (!overlap(weights.bytes(), other.weights.bytes())) continue;
      tracked.refuse(text("is another tensor in the memory of ", in_quotes(other.name),
                          ". To tie the two, use that one in both places."));
    }
  }

  const torch::nn::Module* module_;
  std::weak_ptr<const torch::nn::Module> owner_;
  bool shared_;  ///< Whether a std::shared_ptr owns the module, so that `owner_` tells when it is gone.
  /// All tensors of the module, even those left out. They are held, so that no new tensor can reuse an
  /// address.
  std::map<const at::TensorImpl*, at::Tensor> seen_;
  std::vector<TrackedTensor> parameters_, buffers_;
  std::function<void(std::size_t)> ready_;
  std::deque<GradientHook> hooks_;
};

}  // namespace detail

/// Returns the parameters and buffers of a module on `device`, under their names. Syncs find the gradients
/// anew at each step, and after `begin`, backward itself calls `ready`. Call it once the module has its type,
/// device and memory format. Parameters that do not require a gradient then are frozen. A module that no
/// std::shared_ptr owns must stay where it is while syncs step or save. A `Cuda` must have the stream on
/// which the module runs.
template <Real T = float, Device D>
Parameters<T, D> parameters(const torch::nn::Module& module, const D& device,
                            const TorchTensorOptions& options = {}) {
  Parameters<T, D> result(device);
  detail::TensorTable& table = *result.table();
  table.hand_to(std::make_unique<detail::TorchFramework>(table, module, detail::dtype_of<T>(),
                                                         std::same_as<D, Host>, options));
  return result;
}

/// Returns the parameters and buffers of a module on the CPU.
template <Real T = float>
Parameters<T> parameters(const torch::nn::Module& module, const TorchTensorOptions& options = {}) {
  return parameters<T>(module, Host(), options);
}

}  // namespace gradwire
