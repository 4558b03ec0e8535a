#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

// The times of graphs' nodes, from the CUPTI that comes with torch. Torch's profiler drops the
// numbers that tell which node a kernel was. CUPTI has one client at a time.

namespace cudagraph_ext::detail {

/// One run of a kernel, a copy or a fill in a graph.
struct Activity {
  uint32_t executable = 0;
  uint32_t node = 0;
  uint32_t launch = 0;
  uint64_t start = 0;  ///< In nanoseconds.
  uint64_t end = 0;
};

void start_activities();
/// Wait for the GPU first.
std::vector<Activity> stop_activities();
/// An attached CUPTI slows every launch, but detaching it crashes a thread that is inside CUDA. So
/// it stays unless all other threads soon sleep. Hold the GIL, which keeps Python's asleep.
void detach_if_quiet();

/// What activities call them.
uint32_t activity_id(cudaGraphExec_t executable);
uint32_t activity_id(cudaGraphNode_t node);

}  // namespace cudagraph_ext::detail
