#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

inline bool gpu_required() {
  const char* value = std::getenv("CUDAGRAPH_EXT_REQUIRE_GPU");
  return value != nullptr && std::string_view(value) == "1";
}

/// Skips the test on a machine without a GPU, or fails it if CUDAGRAPH_EXT_REQUIRE_GPU is 1.
#define REQUIRE_GPU()                                                                 \
  do {                                                                                \
    if (c10::cuda::device_count() > 0) break;                                         \
    if (gpu_required()) FAIL() << "CUDAGRAPH_EXT_REQUIRE_GPU=1, and there is no GPU"; \
    GTEST_SKIP() << "needs a GPU";                                                    \
  } while (false)
