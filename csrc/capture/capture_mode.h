#pragma once

#include <cstdint>

namespace cudagraph_ext {

/// Whose unsafe CUDA calls are errors during a capture. The values are `cudaStreamCaptureMode`'s.
enum class CaptureMode : uint8_t { GLOBAL = 0, THREAD_LOCAL = 1, RELAXED = 2 };

}  // namespace cudagraph_ext
