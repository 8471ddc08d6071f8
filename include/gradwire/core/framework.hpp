#pragma once

#include <cstddef>
#include <functional>

#include "gradwire/core/dtype.hpp"

namespace gradwire::detail {

/// The owner of a model's tensors, if that moves weights and frees gradients as it likes. It has the first
/// `parameter_count` slots of a table and the first `buffer_count` buffers. Memory that it has named stays
/// valid until it is asked about the same tensor again.
class Framework {
 public:
  virtual ~Framework() = default;

  [[nodiscard]] virtual std::size_t parameter_count() const = 0;
  [[nodiscard]] virtual std::size_t buffer_count() const = 0;

  [[nodiscard]] virtual View weights(std::size_t slot) = 0;
  [[nodiscard]] virtual View buffer(std::size_t number) = 0;
  /// Empty if there is none. Otherwise it is laid out like the weights, and free to be overwritten.
  [[nodiscard]] virtual View gradient(std::size_t slot) = 0;
  /// Takes a gradient away, or gives it to a tensor that has none, with any values.
  virtual void set_has_gradient(std::size_t slot, bool has) = 0;

  /// After gradwire has written a tensor's weights, which a graph of the framework's may still refer to.
  virtual void note_write(std::size_t slot) = 0;
  /// Throws if the model has gained a parameter that the table lacks.
  virtual void require_complete() const = 0;

  /// Until `stop_announcing`, backward calls `ready` for each gradient that it has finished.
  virtual void announce(std::function<void(std::size_t slot)> ready) = 0;
  /// Throws if a gradient has been changed or replaced since it was announced.
  virtual void require_untouched() const = 0;
  virtual void stop_announcing() noexcept = 0;
};

}  // namespace gradwire::detail
