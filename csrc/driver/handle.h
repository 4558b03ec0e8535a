#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <type_traits>

#include "error.h"

namespace cudagraph_ext::detail {

template <auto Destroy>
struct Destroyer {
  /// Errors are dropped: at exit the runtime may be gone before the handle is.
  void operator()(auto* raw) const noexcept {
    if (Destroy(raw) != cudaSuccess) cudaGetLastError();
  }
};

/// The move-only owner of a CUDA object.
template <class Raw, auto Destroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Raw>, Destroyer<Destroy>>;

using GraphHandle = Handle<cudaGraph_t, cudaGraphDestroy>;
using ExecHandle = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;
using EventHandle = Handle<cudaEvent_t, cudaEventDestroy>;

inline ExecHandle instantiate_graph(cudaGraph_t graph, uint64_t flags = 0) {
  cudaGraphExec_t exec = nullptr;
  check(cudaGraphInstantiateWithFlags(&exec, graph, flags), "instantiate it");
  return ExecHandle(exec);
}

}  // namespace cudagraph_ext::detail
