#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <vector>

namespace train {

/// Eigen splits its loops by the address of an array. Only with a fixed alignment does a run round alike
/// every time.
template <class T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t line{64};

  static T* allocate(std::size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), line)); }
  static void deallocate(T* memory, std::size_t /*count*/) { ::operator delete(memory, line); }
  bool operator==(const LineAllocator&) const = default;
};

using Floats = std::vector<float, LineAllocator<float>>;

/// Linear layers with ReLU between them and a cross-entropy loss. It knows nothing of gradwire.
class Network {
 public:
  /// `weight` is [outputs, inputs] in row-major order, as in torch.nn.Linear.
  struct Layer {
    std::size_t inputs = 0, outputs = 0;
    Floats weight, bias, weight_grad, bias_grad;
  };

  struct Outcome {
    double mean_loss = 0;
    std::size_t correct = 0;
  };

  /// Weights start as torch.nn.Linear's do: uniform within 1 / sqrt(inputs).
  Network(const std::vector<std::size_t>& widths, std::uint64_t seed);

  /// Room for the next batch, one sample after another.
  std::span<float> input(std::size_t samples);
  Outcome forward(std::span<const std::uint8_t> labels);
  /// Sets the gradients to those of the last forward's mean loss.
  void backward();

  std::vector<Layer>& layers() { return layers_; }

 private:
  Outcome cross_entropy(std::span<const std::uint8_t> labels);

  std::vector<Layer> layers_;
  std::size_t samples_ = 0;
  std::vector<Floats> values_;  ///< The input, then each layer's output.
  std::vector<Floats> deltas_;  ///< The loss's gradient by each layer's output, before its ReLU.
};

}  // namespace train
