#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

// Which memory a node points at.

namespace cudagraph_ext::detail {

/// By kernel, as they are slow to ask for. Keep them no longer than a graph that has those kernels.
using ParameterSizes = std::unordered_map<const void*, std::vector<size_t>>;

/// Every word that a node could take for a device address: a copy's or a fill's ends, or all that a
/// kernel's parameters hold, stale and meaningless ones too. Nothing if they cannot be read.
[[nodiscard]] std::optional<std::vector<uintptr_t>> addresses_in(cudaGraphNode_t node,
                                                                 ParameterSizes* known = nullptr);

/// Those of them that are whole parameters, and so not padding or a field that is out of use.
[[nodiscard]] std::vector<uintptr_t> pointers_in(cudaGraphNode_t node);

/// Unregistered for anything that no kernel could use.
[[nodiscard]] cudaMemoryType memory_type(const void* pointer);

}  // namespace cudagraph_ext::detail
