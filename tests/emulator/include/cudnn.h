#pragma once

// The part of cuDNN that gradwire-train uses, as plain loops over NCHW floats.

#include <cuda_runtime.h>

enum cudnnStatus_t { CUDNN_STATUS_SUCCESS, CUDNN_STATUS_BAD_PARAM };
enum cudnnDataType_t { CUDNN_DATA_FLOAT };
enum cudnnTensorFormat_t { CUDNN_TENSOR_NCHW };
enum cudnnMathType_t { CUDNN_FMA_MATH };
enum cudnnConvolutionMode_t { CUDNN_CROSS_CORRELATION };
enum cudnnPoolingMode_t { CUDNN_POOLING_MAX_DETERMINISTIC };
enum cudnnNanPropagation_t { CUDNN_PROPAGATE_NAN };
enum cudnnConvolutionFwdAlgo_t { CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM };
enum cudnnConvolutionBwdDataAlgo_t { CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 };
enum cudnnConvolutionBwdFilterAlgo_t { CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 };

namespace emulator {

struct Dnn {
  cudaStream_t stream;
};
struct Extents {
  int n, c, h, w;
};
struct Filter : Extents {};
struct Convolution {
  int padding;
};
struct Pooling {
  int window, stride;
};

template <class T>
cudnnStatus_t create(T** made) {
  *made = new T{};
  return CUDNN_STATUS_SUCCESS;
}
template <class T>
cudnnStatus_t destroy(T* made) {
  delete made;
  return CUDNN_STATUS_SUCCESS;
}
template <class T>
cudnnStatus_t set(T* to, const T& value, bool valid = true) {
  *to = value;
  return valid ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

}  // namespace emulator

using cudnnHandle_t = emulator::Dnn*;
using cudnnTensorDescriptor_t = emulator::Extents*;
using cudnnFilterDescriptor_t = emulator::Filter*;
using cudnnConvolutionDescriptor_t = emulator::Convolution*;
using cudnnPoolingDescriptor_t = emulator::Pooling*;

inline constexpr auto cudnnCreate = emulator::create<emulator::Dnn>;
inline constexpr auto cudnnDestroy = emulator::destroy<emulator::Dnn>;
inline constexpr auto cudnnCreateTensorDescriptor = emulator::create<emulator::Extents>;
inline constexpr auto cudnnDestroyTensorDescriptor = emulator::destroy<emulator::Extents>;
inline constexpr auto cudnnCreateFilterDescriptor = emulator::create<emulator::Filter>;
inline constexpr auto cudnnDestroyFilterDescriptor = emulator::destroy<emulator::Filter>;
inline constexpr auto cudnnCreateConvolutionDescriptor = emulator::create<emulator::Convolution>;
inline constexpr auto cudnnDestroyConvolutionDescriptor = emulator::destroy<emulator::Convolution>;
inline constexpr auto cudnnCreatePoolingDescriptor = emulator::create<emulator::Pooling>;
inline constexpr auto cudnnDestroyPoolingDescriptor = emulator::destroy<emulator::Pooling>;

inline const char* cudnnGetErrorString(cudnnStatus_t) { return "a bad parameter"; }
inline cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return emulator::set(handle, {stream});
}
inline cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t to, cudnnTensorFormat_t,
                                                cudnnDataType_t, int n, int c, int h, int w) {
  return emulator::set(to, {n, c, h, w}, n > 0 && c > 0 && h > 0 && w > 0);
}
inline cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t to, cudnnDataType_t,
                                                cudnnTensorFormat_t, int k, int c, int h, int w) {
  return emulator::set(to, {{k, c, h, w}});
}
inline cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t to, int pad_h, int pad_w,
                                                     int stride_h, int stride_w, int dilation_h,
                                                     int dilation_w, cudnnConvolutionMode_t,
                                                     cudnnDataType_t) {
  return emulator::set(to, {pad_h}, pad_h == pad_w && stride_h * stride_w * dilation_h * dilation_w == 1);
}
inline cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t, cudnnMathType_t) {
  return CUDNN_STATUS_SUCCESS;
}
inline cudnnStatus_t cudnnSetPooling2dDescriptor(cudnnPoolingDescriptor_t to, cudnnPoolingMode_t,
                                                 cudnnNanPropagation_t, int h, int w, int pad_h, int pad_w,
                                                 int stride_h, int stride_w) {
  return emulator::set(to, {h, stride_h}, h == w && stride_h == stride_w && pad_h == 0 && pad_w == 0);
}

// Each pass wants another size of workspace, and checks that it gets it.
inline cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t,
                                                             cudnnFilterDescriptor_t,
                                                             cudnnConvolutionDescriptor_t,
                                                             cudnnTensorDescriptor_t,
                                                             cudnnConvolutionFwdAlgo_t, std::size_t* bytes) {
  return emulator::set(bytes, 100UL);
}
inline cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnConvolutionDescriptor_t,
    cudnnFilterDescriptor_t, cudnnConvolutionBwdFilterAlgo_t, std::size_t* bytes) {
  return emulator::set(bytes, 200UL);
}
inline cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t, cudnnFilterDescriptor_t, cudnnTensorDescriptor_t, cudnnConvolutionDescriptor_t,
    cudnnTensorDescriptor_t, cudnnConvolutionBwdDataAlgo_t, std::size_t* bytes) {
  return emulator::set(bytes, 300UL);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const float* alpha, cudnnTensorDescriptor_t in,
                                      const float* x, cudnnFilterDescriptor_t filter, const float* w,
                                      cudnnConvolutionDescriptor_t how, cudnnConvolutionFwdAlgo_t,
                                      void* workspace, std::size_t bytes, const float* beta,
                                      cudnnTensorDescriptor_t out, float* y);
cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const float* alpha,
                                             cudnnTensorDescriptor_t in, const float* x,
                                             cudnnTensorDescriptor_t out, const float* dy,
                                             cudnnConvolutionDescriptor_t how,
                                             cudnnConvolutionBwdFilterAlgo_t, void* workspace,
                                             std::size_t bytes, const float* beta,
                                             cudnnFilterDescriptor_t filter, float* dw);
cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const float* alpha,
                                           cudnnFilterDescriptor_t filter, const float* w,
                                           cudnnTensorDescriptor_t out, const float* dy,
                                           cudnnConvolutionDescriptor_t how, cudnnConvolutionBwdDataAlgo_t,
                                           void* workspace, std::size_t bytes, const float* beta,
                                           cudnnTensorDescriptor_t in, float* dx);
cudnnStatus_t cudnnConvolutionBackwardBias(cudnnHandle_t handle, const float* alpha,
                                           cudnnTensorDescriptor_t out, const float* dy, const float* beta,
                                           cudnnTensorDescriptor_t bias, float* db);
cudnnStatus_t cudnnAddTensor(cudnnHandle_t handle, const float* alpha, cudnnTensorDescriptor_t bias,
                             const float* b, const float* beta, cudnnTensorDescriptor_t out, float* y);
cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t how, const float* alpha,
                                  cudnnTensorDescriptor_t in, const float* x, const float* beta,
                                  cudnnTensorDescriptor_t out, float* y);
cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t how, const float* alpha,
                                   cudnnTensorDescriptor_t out, const float* y,
                                   cudnnTensorDescriptor_t out_again, const float* dy,
                                   cudnnTensorDescriptor_t in, const float* x, const float* beta,
                                   cudnnTensorDescriptor_t in_again, float* dx);
