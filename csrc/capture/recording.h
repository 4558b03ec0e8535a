#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "../ir/program.h"
#include "../trace/outside.h"
#include "../trace/read.h"
#include "pool.h"
#include "random/rng_state.h"
#include "side_streams.h"

namespace cudagraph_ext::detail {

/// A value that a replay must find again.
struct Check {
  uint32_t read = 0;  ///< Its place among the call's reads.
  uint32_t node = 0;  ///< Copies it to `found`.
  const char* found = nullptr;
  Read expected{};
};

/// What a capture leaves. It never changes once shared: executables work on clones of `graph`.
/// Its last owner hands it to `dispose`.
struct Recording {
  std::shared_ptr<Pool> pool;
  std::shared_ptr<void> torch_graph;      ///< Owns `graph`, a count on the pool, and the RNG words.
  std::shared_ptr<const void> constants;  ///< The blocks that its uploads copy from.
  cudaGraph_t graph = nullptr;
  int stream_priority = 0;             ///< Every kernel node has it, unless a rule says otherwise.
  std::vector<cudaGraphNode_t> nodes;  ///< In the order of capture, a topological one.
  Program program;
  RngStates rng_states;                     ///< Up to its first call step.
  std::vector<RngStates> later_rng_states;  ///< After each one.
  std::vector<Check> checks;
  Outside outside;
  SideStreams side_streams;
  bool backward = false;  ///< It is the backward pass of another of a wrapper's graphs.

  [[nodiscard]] const RngStates& rng_states_of(size_t step) const {
    return step == 0 ? rng_states : later_rng_states[step - 1];
  }
};

}  // namespace cudagraph_ext::detail
