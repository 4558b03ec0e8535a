#pragma once

#include <string>

#include "../passes/fusion/fused_kernel.h"

namespace cudagraph_ext::detail {

/// A kernel in CUDA C++. Before its own parameters it takes `uint64* checksum, bool afterwards`.
///
/// With a checksum it stores nothing. It adds a hash of what it would have stored, or,
/// `afterwards`, subtracts that of what is there. So a sum that comes back to zero around the
/// captured nodes shows that they wrote the same bits.
std::string kernel_source(const FusedKernel& kernel);

/// That source, with the functions that it calls.
std::string with_device_code(const std::string& source);

}  // namespace cudagraph_ext::detail
