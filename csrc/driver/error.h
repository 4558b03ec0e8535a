#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

namespace cudagraph_ext {

/// A graph could not do what was asked. Bad arguments are `std::invalid_argument` instead.
struct GraphError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Work could not be captured.
struct CaptureError : GraphError {
  using GraphError::GraphError;
};

namespace detail {

[[noreturn]] void fail(cudaError_t error, const char* action);

/// Throws a GraphError that reads "cannot <action>: <CUDA's text>", and clears CUDA's last error.
inline void check(cudaError_t error, const char* action) {
  if (error != cudaSuccess) [[unlikely]] {
    fail(error, action);
  }
}

}  // namespace detail
}  // namespace cudagraph_ext
