#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "../ir/program.h"
#include "../trace/outside.h"
#include "capture_mode.h"
#include "pool.h"
#include "rng_state.h"
#include "side_streams.h"

namespace cudagraph_ext::detail {

/// What a capture leaves. It never changes once shared: executables work on clones of `graph`.
/// Its last owner hands it to `dispose`.
struct Recording {
  std::shared_ptr<Pool> pool;
  std::shared_ptr<void> torch_graph;      ///< Owns `graph`, a count on the pool, and the RNG words.
  std::shared_ptr<const void> constants;  ///< The blocks that its uploads copy from.
  cudaGraph_t graph = nullptr;
  CaptureMode mode = CaptureMode::RELAXED;
  int stream_priority = 0;             ///< Every kernel node has it, unless a rule says otherwise.
  std::vector<cudaGraphNode_t> nodes;  ///< In the order of capture, a topological one.
  Program program;
  RngStates rng_states;
  Outside outside;
  SideStreams side_streams;
  bool backward = false;  ///< It is the backward pass of another of a wrapper's graphs.
};

}  // namespace cudagraph_ext::detail
