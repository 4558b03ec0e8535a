#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <string>

namespace cudagraph_ext::detail {

/// What the engine needs of torch's internals.
enum class Mechanism : uint8_t { Capture, RandomNumbers, Recovery };

/// Tries one on the GPU, and throws GraphError if it does not work. It leaves the default generator
/// where it was. It blocks: hold neither the capture turn nor an interpreter's lock.
void try_mechanism(Mechanism mechanism, c10::DeviceIndex device);

/// Whether the tests have run on a GPU with this torch and CUDA.
bool is_tried_build();

/// Call it before a capture, as `try_mechanism`. On an untried build, or if
/// CUDAGRAPH_EXT_SELF_CHECK is 1, the first call tries them all. Returns why nothing may be
/// captured, if that is so.
std::optional<std::string> failed_self_check(c10::DeviceIndex device);

constexpr const char* kSelfCheckRemedy =
    "Run `python -m torch_cudagraph_ext`, and report what it prints.";

}  // namespace cudagraph_ext::detail
