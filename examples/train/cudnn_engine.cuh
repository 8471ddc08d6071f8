#pragma once

#include <cublas_v2.h>
#include <cudnn.h>

#include <gradwire/cuda.cuh>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "device_engine.hpp"

namespace train {

inline void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuDNN failed: ") + cudnnGetErrorString(status));
}

inline void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLAS failed: ") + cublasGetStatusString(status));
}

/// A handle or descriptor of either library.
template <class Handle, class Status = cudnnStatus_t>
class Owned {
 public:
  Owned(Status (*create)(Handle*), Status (*destroy)(Handle)) : owner_(made_by(create), destroy) {}
  operator Handle() const { return owner_.get(); }

 private:
  static Handle made_by(Status (*create)(Handle*)) {
    Handle handle = nullptr;
    check(create(&handle));
    return handle;
  }

  std::unique_ptr<std::remove_pointer_t<Handle>, Status (*)(Handle)> owner_;
};

/// cuDNN and cuBLAS on the device's stream. It asks for deterministic algorithms and for no TF32, so that a
/// run repeats, and gradients can be compared with the host's.
class CudnnEngine final : public DeviceEngine<gradwire::Cuda> {
 public:
  explicit CudnnEngine(const gradwire::Cuda& gpu) : DeviceEngine(gpu) {
    check(cudnnSetStream(dnn_, gpu.stream()));
    check(cublasSetStream(blas_, gpu.stream()));
    check(cudnnSetConvolution2dDescriptor(convolution_, padding, padding, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION,
                                          CUDNN_DATA_FLOAT));
    check(cudnnSetConvolutionMathType(convolution_, CUDNN_FMA_MATH));
    check(cudnnSetPooling2dDescriptor(pooling_, CUDNN_POOLING_MAX_DETERMINISTIC, CUDNN_PROPAGATE_NAN,
                                      pool_side, pool_side, 0, 0, pool_side, pool_side));
  }

  /// cuBLAS is column-major, so it sees each matrix transposed, and multiplies them in the other order.
  void multiply(Matrix a, Matrix b, Array product) override {
    const auto turn = [](const Matrix& matrix) { return matrix.flipped ? CUBLAS_OP_T : CUBLAS_OP_N; };
    check(cublasSgemm(blas_, turn(b), turn(a), narrow(b.width()), narrow(a.height()), narrow(a.width()), &one,
                      b.data, narrow(b.columns), a.data, narrow(a.columns), &zero, product.data,
                      narrow(b.width())));
  }

  void add_bias(Array bias, Array out) override {
    check(cudnnAddTensor(dnn_, &one, tensor(bias), bias.data, &one, tensor(out), out.data));
  }

  void bias_gradient(Array delta, Array gradient) override {
    check(cudnnConvolutionBackwardBias(dnn_, &one, tensor(delta), delta.data, &zero, tensor(gradient),
                                       gradient.data));
  }

  void convolve(Array in, Array filter, Array out) override {
    run_pass(cudnnGetConvolutionForwardWorkspaceSize, cudnnConvolutionForward,
             CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, tensor(in), in.data, weights(filter),
             filter.data, tensor(out), out.data);
  }

  void filter_gradient(Array in, Array delta, Array gradient) override {
    run_pass(cudnnGetConvolutionBackwardFilterWorkspaceSize, cudnnConvolutionBackwardFilter,
             CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, tensor(in), in.data, tensor(delta), delta.data,
             weights(gradient), gradient.data);
  }

  void convolve_back(Array filter, Array delta, Array in_delta) override {
    run_pass(cudnnGetConvolutionBackwardDataWorkspaceSize, cudnnConvolutionBackwardData,
             CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, weights(filter), filter.data, tensor(delta), delta.data,
             tensor(in_delta), in_delta.data);
  }

  void pool(Array in, Array out) override {
    check(cudnnPoolingForward(dnn_, pooling_, &one, tensor(in), in.data, &zero, tensor(out), out.data));
  }

  void pool_back(Array in, Array out, Array delta, Array in_delta) override {
    check(cudnnPoolingBackward(dnn_, pooling_, &one, tensor(out), out.data, tensor(delta), delta.data,
                               tensor(in), in.data, &zero, tensor(in_delta), in_delta.data));
  }

 private:
  static constexpr float zero = 0, one = 1;

  static int narrow(std::size_t extent) {
    if (!std::in_range<int>(extent)) throw std::runtime_error("the batch is too large for cuDNN.");
    return static_cast<int>(extent);
  }

  static Owned<cudnnTensorDescriptor_t> tensor(const Array& a) {
    Owned<cudnnTensorDescriptor_t> made(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
    check(cudnnSetTensor4dDescriptor(made, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, narrow(a.count),
                                     narrow(a.channels), narrow(a.height), narrow(a.width)));
    return made;
  }

  static Owned<cudnnFilterDescriptor_t> weights(const Array& a) {
    Owned<cudnnFilterDescriptor_t> made(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
    check(cudnnSetFilter4dDescriptor(made, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, narrow(a.count),
                                     narrow(a.channels), narrow(a.height), narrow(a.width)));
    return made;
  }

  /// The three passes of a convolution take their arguments alike: two inputs, then the output.
  void run_pass(auto measure, auto pass, auto algorithm, const auto& first, const float* a,
                const auto& second, const float* b, const auto& result, float* out) {
    std::size_t bytes = 0;
    check(measure(dnn_, first, second, convolution_, result, algorithm, &bytes));
    const auto workspace = device().scratch<std::byte>(bytes);
    check(pass(dnn_, &one, first, a, second, b, convolution_, algorithm, workspace.span().data(), bytes,
               &zero, result, out));
  }

  Owned<cudnnHandle_t> dnn_{cudnnCreate, cudnnDestroy};
  Owned<cublasHandle_t, cublasStatus_t> blas_{cublasCreate, cublasDestroy};
  Owned<cudnnConvolutionDescriptor_t> convolution_{cudnnCreateConvolutionDescriptor,
                                                   cudnnDestroyConvolutionDescriptor};
  Owned<cudnnPoolingDescriptor_t> pooling_{cudnnCreatePoolingDescriptor, cudnnDestroyPoolingDescriptor};
};

}  // namespace train
