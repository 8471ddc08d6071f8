#pragma once

#include <gradwire/device/host.hpp>
#include <utility>

#include "engine.hpp"

namespace train {

struct LetThrough {
  template <class V>
  GRADWIRE_INLINE void operator()(const V& gate, const V& from, V& to) const {
    to = gradwire::select(gate <= 0, V(0), from);
  }
};

struct Times {
  template <class V>
  GRADWIRE_INLINE void operator()(const V& a, const V& b, V& product) const {
    product = a * b;
  }
};

/// The part of an engine that a gradwire device supplies: memory, and loops over elements.
template <gradwire::Device D>
class DeviceEngine : public Engine {
 public:
  explicit DeviceEngine(D device) : device_(std::move(device)) {}

  D& device() { return device_; }

  gradwire::Buffer<float> allocate(std::size_t count) final {
    return device_.template allocate<float>(count);
  }
  void upload(std::span<const float> from, Array to) final {
    device_.upload(std::as_bytes(from), std::as_writable_bytes(to.span()));
  }
  void download(Array from, std::span<float> to) final {
    device_.download(std::as_bytes(from.span()), std::as_writable_bytes(to));
  }

  void let_through(Array gate, Array from, Array to) final {
    device_.for_each(LetThrough{}, gate.view(), from.view(), to.span());
  }
  void multiply_elements(Array a, Array b, Array product) final {
    device_.for_each(Times{}, a.view(), b.view(), product.span());
  }

 private:
  D device_;
};

}  // namespace train
