#pragma once

#include <string>

// NVRTC is loaded at the first use, and these throw GraphError if it cannot be. It is that of
// torch's own CUDA, since another one's math library would round some functions differently, unless
// CUDAGRAPH_EXT_NVRTC names a file.

namespace cudagraph_ext::detail {

/// As "13.0".
std::string nvrtc_version();

/// Machine code for an architecture such as "sm_90". It needs no GPU.
std::string compile_to_cubin(const std::string& source, const std::string& architecture);

}  // namespace cudagraph_ext::detail
