#pragma once

// What a C++17 trainer sees of gradwire. parallel.cu is the one file that needs C++20.

#include <cuda_runtime.h>
#include <nccl.h>

#include <cstddef>
#include <memory>

/// All ranks make the same calls. Errors are a std::runtime_error.
class Parallel {
 public:
  /// Gives all ranks the weights of rank 0. What it gets stays the caller's, and must outlive it.
  Parallel(ncclComm_t comm, cudaStream_t stream, float* weights, float* gradient, std::size_t count);
  ~Parallel();

  /// Queues the mean of the ranks' gradients on the stream. Returns false if one was not finite.
  [[nodiscard]] bool average();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};
