#pragma once

// What the opaque pointers of the C interface point to, and who frees it.

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "gradwire/c/errors.hpp"
#include "gradwire/c/parts.hpp"
#include "gradwire/core/user_state.hpp"

namespace gradwire::detail::c {

/// Handles form a tree. Each owns those that were made from it, and they end first, newest first.
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  virtual ~Handle() = default;

  template <class Child>
  Child* adopt(std::unique_ptr<Child> child) {
    Child* const address = child.get();
    const std::scoped_lock lock(mutex_);
    address->owner_ = this;
    children_.push_back(std::move(child));
    return address;
  }

  /// Waits for all that this handle and its children do in the background, and throws what went wrong there.
  virtual void finish() {
    for (const auto& child : children_) child->finish();
  }

  /// Frees the handle and its children. After a failure it does so while an exception unwinds, which is how
  /// worlds and strategies know not to wait for other ranks, and to tell them.
  static void destroy(Handle* handle, bool failed) noexcept {
    try {
      const std::unique_ptr<Handle, void (*)(Handle*)> doomed(handle->release(), &destroy_tree);
      if (failed) throw std::exception();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it was thrown for the destructors
    }
  }

 private:
  Handle* release() {
    if (owner_ == nullptr) return this;
    const std::scoped_lock lock(owner_->mutex_);
    const auto place = std::ranges::find(owner_->children_, this, &std::unique_ptr<Handle>::get);
    Handle* const self = place->release();
    owner_->children_.erase(place);
    return self;
  }

  static void destroy_tree(Handle* handle) {
    for (auto& children = handle->children_; !children.empty(); children.pop_back())
      destroy_tree(children.back().release());
    delete handle;
  }

  Handle* owner_ = nullptr;
  std::mutex mutex_;  ///< Several threads may close the worlds that were split from one.
  std::vector<std::unique_ptr<Handle>> children_;
};

/// Ends a handle even if `error` is set.
inline gradwire_status close(Handle* handle, gradwire_error* error) noexcept {
  const gradwire_status status = guarded(error, [&] {
    if (handle != nullptr) handle->finish();
  });
  if (handle != nullptr) Handle::destroy(handle, status != GRADWIRE_OK);
  return status;
}

#ifdef GRADWIRE_WITH_DOUBLE
template <class... D>
using ParametersOn = std::variant<Parameters<float, D>..., Parameters<double, D>...>;
#else
template <class... D>
using ParametersOn = std::variant<Parameters<float, D>...>;
#endif

#ifdef GRADWIRE_WITH_CUDA
using TypedParameters = ParametersOn<Host, Cuda>;
#else
using TypedParameters = ParametersOn<Host>;
#endif

}  // namespace gradwire::detail::c

// NOLINTBEGIN(readability-identifier-naming): gradwire.h names them

struct gradwire_world final : gradwire::detail::c::Handle {
  explicit gradwire_world(std::shared_ptr<gradwire::AnyBackend> owned)
      : kept(std::move(owned)), backend(*kept) {}
  explicit gradwire_world(gradwire::AnyBackend& borrowed) : backend(borrowed) {}

  std::shared_ptr<gradwire::AnyBackend> kept;  ///< Null for a world that the program may not close.
  gradwire::AnyBackend& backend;
#ifdef GRADWIRE_WITH_CUDA
  std::optional<gradwire::Cuda> gpu;  ///< The one that the backend was made with, which tensors must share.
#endif

  void share_gpu_of([[maybe_unused]] const gradwire_world& parent) {
#ifdef GRADWIRE_WITH_CUDA
    if (!gpu) gpu = parent.gpu;
#endif
  }

  gradwire_world* adopt_world(std::unique_ptr<gradwire_world> child) {
    child->share_gpu_of(*this);
    return adopt(std::move(child));
  }
};

struct gradwire_parameters final : gradwire::detail::c::Handle {
  template <gradwire::Real T, gradwire::Device D>
  explicit gradwire_parameters(const gradwire::Parameters<T, D>& parameters)
      : typed(parameters), erased(parameters), type(gradwire::detail::dtype_of<T>()) {}

  gradwire::detail::c::TypedParameters typed;
  gradwire::detail::AnyParameters erased;
  gradwire::DType type;
  std::vector<gradwire::DType> gradient_types;  ///< By slot. A gradient that is null still has its type.
};

/// A `GradientSync` or an `AnyStrategy`, of any type and device. Its members are those that `Replica` lacks
/// for one of the two.
struct gradwire_strategy : gradwire::detail::c::Handle {
  [[nodiscard]] virtual const gradwire::detail::Replica& replica() const = 0;
  [[nodiscard]] virtual bool has_optimizer() const = 0;
  [[nodiscard]] virtual bool stopping() const = 0;

  virtual void begin(const gradwire::StepOptions& options) = 0;
  virtual void ready(gradwire::Slot slot) = 0;
  virtual gradwire::StepResult step(const gradwire::StepOptions& options) = 0;

  /// Returns nothing if there is no such optimizer.
  virtual std::optional<gradwire::detail::Knobs> knobs(bool outer) = 0;
  /// Changes nothing if the optimizer refuses them.
  virtual void set_knobs(bool outer, const gradwire::detail::Knobs& knobs) = 0;

  gradwire_world* workers = nullptr;
  gradwire::UserState state;
  std::set<std::string> state_names;
};

// NOLINTEND(readability-identifier-naming)
