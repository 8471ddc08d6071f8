#pragma once

// A rank's memory and its syncs, on whichever device, for code that is compiled only once.

#include <chrono>
#include <functional>
#include <gradwire/compress/spec.hpp>
#include <gradwire/strategy/gradient_sync.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "settings.hpp"

namespace perf {

namespace gw = gradwire;

/// A `GradientSync` needs Dgc's momentum stated, and any takes the same time.
inline std::string with_stated_momentum(const std::string& spec) {
  const gw::AnyCodec codec = gw::parse_codec(spec);
  std::string stated = codec.describe();
  if (const auto correction = codec.traits().correction; correction && !correction->momentum)
    stated.insert(std::min(stated.find('+'), stated.size()), ":0.9");
  return stated;
}

/// A `GradientSync` with gradients of its own.
class Averager {
 public:
  virtual ~Averager() = default;
  virtual void set_gradient(std::span<const float> values) = 0;
  /// Waits for the device, and returns the bytes sent.
  virtual std::uint64_t average() = 0;
  /// The gradient plus this rank's residual.
  [[nodiscard]] virtual std::vector<float> delivered_and_owed() = 0;
};

/// `matrices` equal ones.
struct Tensors {
  std::size_t matrices, rows, columns;

  [[nodiscard]] std::size_t count() const { return matrices * rows * columns; }
};

class Bench {
 public:
  virtual ~Bench() = default;
  [[nodiscard]] virtual gw::Buffer<std::byte> allocate(std::size_t bytes) const = 0;
  virtual void upload(std::span<const std::byte> from, std::span<std::byte> to) const = 0;
  virtual void download(std::span<const std::byte> from, std::span<std::byte> to) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Averager> averager(gw::AnyBackend& world, const std::string& codec,
                                                           Tensors tensors,
                                                           const gw::SyncOptions& options) const = 0;
};

template <gw::Device D>
class AveragerOn final : public Averager {
 public:
  AveragerOn(const D& device, gw::AnyBackend& world, const std::string& codec, Tensors tensors,
             const gw::SyncOptions& options)
      : device_(device),
        weights_(gw::detail::zeros<float>(device, tensors.count())),
        gradient_(device.template allocate<float>(tensors.count())),
        parameters_(list(tensors)),
        sync_(world, parameters_, gw::parse_codec<D>(with_stated_momentum(codec)), options) {}

  void set_gradient(std::span<const float> values) override {
    device_.upload(std::as_bytes(values), std::as_writable_bytes(gradient_.span()));
  }

  std::uint64_t average() override {
    const gw::StepResult result = sync_.average();
    sync_.world().wait();
    return result.bytes_sent;
  }

  std::vector<float> delivered_and_owed() override {
    std::vector<float> sum = fetch(gradient_.span());
    sync_.visit_state([&](const gw::State& state) {
      if (state.name != "residual") return;
      const std::vector<float> residual = fetch(state.values.as<float>());
      const std::size_t first = std::stoul(std::string(state.tensor));
      for (std::size_t i = 0; i < residual.size(); ++i) sum[first + i] += residual[i];
    });
    return sum;
  }

 private:
  /// A tensor is named after its offset.
  [[nodiscard]] gw::Parameters<float, D> list(Tensors tensors) const {
    gw::Parameters<float, D> parameters(device_);
    const std::size_t each = tensors.rows * tensors.columns;
    for (std::size_t at = 0; at < tensors.count(); at += each) {
      parameters.add(std::to_string(at), weights_.span().subspan(at, each),
                     gradient_.span().subspan(at, each), {tensors.rows, tensors.columns});
    }
    return parameters;
  }

  [[nodiscard]] std::vector<float> fetch(std::span<const float> values) const {
    std::vector<float> copy(values.size());
    device_.download(std::as_bytes(values), std::as_writable_bytes(std::span(copy)));
    return copy;
  }

  D device_;
  gw::Buffer<float> weights_, gradient_;
  gw::Parameters<float, D> parameters_;
  gw::GradientSync<gw::AnyBackend, gw::BasicAnyCodec<D>, float, D> sync_;
};

template <gw::Device D>
class BenchOn final : public Bench {
 public:
  explicit BenchOn(D device) : device_(std::move(device)) {}

  [[nodiscard]] gw::Buffer<std::byte> allocate(std::size_t bytes) const override {
    return gw::detail::zeros<std::byte>(device_, bytes);
  }
  void upload(std::span<const std::byte> from, std::span<std::byte> to) const override {
    device_.upload(from, to);
  }
  void download(std::span<const std::byte> from, std::span<std::byte> to) const override {
    device_.download(from, to);
  }
  [[nodiscard]] std::unique_ptr<Averager> averager(gw::AnyBackend& world, const std::string& codec,
                                                   Tensors tensors,
                                                   const gw::SyncOptions& options) const override {
    return std::make_unique<AveragerOn<D>>(device_, world, codec, tensors, options);
  }

 private:
  D device_;
};

/// One rank's work, on the backend that the settings name.
using Work = std::function<void(gw::AnyBackend&, const Bench&)>;

/// In gpu.cu, or else no_gpu.cpp refuses.
void run_on_gpu(const Settings& settings, gw::AnyBackend& world, const Work& work);

}  // namespace perf
