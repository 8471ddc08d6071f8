#pragma once

#include <exception>
#include <memory>
#include <span>
#include <utility>

#include "gradwire/comm/accelerator.hpp"
#include "gradwire/comm/cuda/fold.cuh"

namespace gradwire::detail {

/// A GPU's memory, for collectives. How its data travels is left to the backend.
class CudaAccelerator : public Accelerator {
 public:
  explicit CudaAccelerator(Cuda gpu) : gpu_(std::move(gpu)) {}

  [[nodiscard]] const Cuda& gpu() const { return gpu_; }

  [[nodiscard]] Buffer<std::byte> allocate(std::size_t bytes) const override {
    return gpu_.allocate<std::byte>(bytes);
  }
  void copy(std::span<const std::byte> from, std::span<std::byte> to) const override { gpu_.copy(from, to); }
  void fold(const Reduction& reduction, std::span<const Term> terms, int ranks,
            std::span<std::byte> out) const override {
    fold_on_gpu(gpu_, reduction, terms, ranks, out);
  }
  [[nodiscard]] std::size_t chunk_bytes(Reach /*reach*/) const override { return 16 << 20; }
  void in_lane(FunctionRef<void()> work) const override { gpu_.queue().in_open_lane(work); }
  void flush() const override { gpu_.queue().flush(); }
  void discard() const override { gpu_.queue().discard(); }

  [[nodiscard]] bool holds(std::span<const std::byte> bytes) const override {
    const std::optional<int> owner = gpu_of(bytes.data(), gpu_.ordinal());
    if (owner && *owner != gpu_.ordinal())
      throw InvalidArgument(text("a backend for GPU ", gpu_.ordinal(), " got memory of GPU ", *owner, "."));
    return owner.has_value();
  }

  [[nodiscard]] bool busy() const override { return gpu_.queue().busy(); }

  [[nodiscard]] std::exception_ptr failure() const override try {
    gpu_.check();
    return nullptr;
  } catch (const Error&) {
    return std::current_exception();
  }

  [[nodiscard]] std::unique_ptr<Accelerator> another() const final { return another_on(gpu_); }
  /// `gpu` is a copy of this one's.
  [[nodiscard]] virtual std::unique_ptr<Accelerator> another_on(const Cuda& gpu) const = 0;

 private:
  Cuda gpu_;
};

}  // namespace gradwire::detail
