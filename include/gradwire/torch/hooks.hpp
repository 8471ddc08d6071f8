#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <utility>

namespace gradwire::detail {

/// While this object lives, autograd calls `finished` whenever it has written a tensor's gradient. A tensor
/// has room for one hook, so this hook first calls the one that it has replaced, and restores it at the end.
class GradientHook {
 public:
  GradientHook(at::Tensor tensor, std::function<void()> finished)
      : tensor_(std::move(tensor)), finished_(std::make_shared<std::function<void()>>(std::move(finished))) {
    auto link = std::make_unique<Link>();
    link->finished = finished_;
    link->earlier = std::move(place());
    link_ = link.get();
    place() = std::move(link);
  }

  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;

  ~GradientHook() {
    // If the user has put a hook in its place meanwhile, that one stays.
    if (finished_.use_count() > 1 && place().get() == link_) place() = std::move(link_->earlier);
    *finished_ = nullptr;
  }

 private:
  using Hook = torch::autograd::PostAccumulateGradHook;

  struct Link final : Hook {
    void operator()(const at::Tensor& tensor) override {
      if (earlier) (*earlier)(tensor);
      if (*finished) (*finished)();
    }

    std::unique_ptr<Hook> earlier;
    std::shared_ptr<const std::function<void()>> finished;
  };

  [[nodiscard]] std::unique_ptr<Hook>& place() const {
    return torch::autograd::impl::post_acc_grad_hooks(tensor_);
  }

  at::Tensor tensor_;
  std::shared_ptr<std::function<void()>> finished_;
  Link* link_ = nullptr;
};

}  // namespace gradwire::detail
