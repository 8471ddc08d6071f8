#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>

#include "gradwire/core/copy.hpp"
#include "gradwire/core/function_ref.hpp"
#include "gradwire/core/parameters.hpp"

namespace gradwire::detail {

/// A `Parameters` without its types, for plain code that works on the host.
class AnyParameters {
 public:
  template <Real T, Device D>
  AnyParameters(const Parameters<T, D>& parameters) : table_(parameters.table()) {
    if constexpr (!std::same_as<D, Host>) {
      holds_ = [device = parameters.device()](std::span<const std::byte> bytes) {
        return device.holds(bytes);
      };
      copy_ = [device = parameters.device()](std::span<const std::byte> from, std::span<std::byte> to) {
        device.download(from, to);  // A GPU tells the direction from the addresses.
      };
      make_current_ = [device = parameters.device()] { device.make_current(); };
    }
  }

  [[nodiscard]] TensorTable& table() const { return *table_; }
  [[nodiscard]] WeightStatus& status() const { return table_->status(); }

  /// The first call of a thread of gradwire's that runs the user's code, or copies tensors.
  void make_device_current() const {
    if (make_current_) make_current_();
  }

  /// After the user has had whole tensors loaded, so that strategies take them over.
  void note_replaced(FunctionRef<bool(const Tensor&)> was_loaded) const {
    bool all = true;
    for (std::size_t slot = 0; slot < tensors().size(); ++slot) {
      if (!was_loaded(tensors()[slot])) {
        all = false;
        continue;
      }
      status().replaced[slot] = 1;
      table_->note_write(slot);
    }
    all ? table_->note_rewrite() : status().keep_buffers();
  }

  /// Before the weights in `tensors` are read or written.
  void follow_weights() const { table_->follow_weights(); }

  [[nodiscard]] std::span<const Tensor> tensors() const { return table_->parameters(); }
  [[nodiscard]] std::span<const Tensor> buffers() const {
    follow_weights();
    return table_->buffers();
  }

  /// `values` in host memory: where they lie, or else in `room`.
  [[nodiscard]] View fetch(View values, std::span<std::byte> room) const {
    const View near = stand_in(values, room);
    if (!on_host(values)) copy_(values.bytes(), near.bytes());
    return near;
  }

  /// Calls `write` on host memory, which is or then goes to `values`.
  void store(View values, std::span<std::byte> room, FunctionRef<void(View)> write) const {
    const View near = stand_in(values, room);
    write(near);
    if (!on_host(values)) copy_(near.bytes(), values.bytes());
  }

  /// These two copy all of `values` to or from host memory of the same length.
  void download(View values, std::span<std::byte> to) const {
    on_host(values) ? copy_into(values.bytes(), to) : copy_(values.bytes(), to);
  }
  void upload(std::span<const std::byte> from, View values) const {
    on_host(values) ? copy_into(from, values.bytes()) : copy_(from, values.bytes());
  }

  /// Parameters first, then buffers.
  void for_each(FunctionRef<void(const Tensor&)> use) const {
    follow_weights();
    for (const Tensor& tensor : tensors()) use(tensor);
    for (const Tensor& tensor : buffers()) use(tensor);
  }

  /// Enough for `fetch` or `store` of any one tensor or gradient. Pages that stay unused cost nothing.
  [[nodiscard]] Buffer<std::byte> room_for_one() const {
    std::size_t longest = 0;
    for_each([&](const Tensor& tensor) { longest = max(longest, tensor.weights.size()); });
    return allocate_on_host<std::byte>(longest * sizeof(double));
  }

 private:
  [[nodiscard]] bool on_host(View values) const {
    return !holds_ || values.empty() || !holds_(values.bytes());
  }
  [[nodiscard]] View stand_in(View values, std::span<std::byte> room) const {
    return on_host(values) ? values : View(room.first(values.bytes().size()), values.type());
  }

  std::shared_ptr<TensorTable> table_;
  std::function<bool(std::span<const std::byte>)> holds_;
  std::function<void(std::span<const std::byte>, std::span<std::byte>)> copy_;
  std::function<void()> make_current_;
};

}  // namespace gradwire::detail
