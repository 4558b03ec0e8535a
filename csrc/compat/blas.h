#pragma once

// How each release of torch gives cuBLAS its workspaces.

#include <ATen/cuda/CUDAContextLight.h>

#include <array>

#include "versions.h"

namespace cudagraph_ext::detail::compat {

/// Whether matrix products may allocate a workspace each, and leave torch's tables empty.
constexpr bool kProductsAllocateWorkspaces = CUDAGRAPH_EXT_TORCH >= 215;

/// The address in an entry of the cuBLAS workspace table, which later also holds a size.
template <class Entry>
void* workspace_address(const Entry& entry) {
  if constexpr (requires { entry.first; }) {
    return entry.first.get();
  } else {
    return entry.get();
  }
}

/// In bytes, of cuBLAS and of cuBLASLt, which choose kernels by them.
using WorkspaceSizes = std::array<size_t, 2>;

#if CUDAGRAPH_EXT_TORCH >= 213

inline WorkspaceSizes workspace_sizes() {
  try {
    return {at::cuda::getChosenWorkspaceSize(), at::cuda::getCUDABlasLtWorkspaceSize()};
  } catch (const c10::Error&) {
    return {};  // The defaults depend on the GPU, and a forked child cannot ask about it.
  }
}

inline void set_workspace_sizes(const WorkspaceSizes& sizes) {
  at::cuda::setChosenWorkspaceSize(sizes[0]);
  at::cuda::setCUDABlasLtWorkspaceSize(sizes[1]);
}

#else

// They never change.
inline WorkspaceSizes workspace_sizes() { return {}; }
inline void set_workspace_sizes(const WorkspaceSizes&) {}

#endif

}  // namespace cudagraph_ext::detail::compat
