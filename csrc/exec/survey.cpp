#include "survey.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "../capture/recording.h"
#include "../driver/addresses.h"
#include "../driver/devices.h"
#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

bool on_device(const void* pointer) {
  const cudaMemoryType type = memory_type(pointer);
  return type == cudaMemoryTypeDevice || type == cudaMemoryTypeManaged;
}

/// Whether a node is a copy or a fill that stays in device memory.
bool moves_device_memory(cudaGraphNode_t node, cudaGraphNodeType type) {
  if (type == cudaGraphNodeTypeMemcpy) {
    cudaMemcpy3DParms copy{};
    check(cudaGraphMemcpyNodeGetParams(node, &copy), "read a memcpy node");
    return copy.srcArray == nullptr && copy.dstArray == nullptr && on_device(copy.srcPtr.ptr) &&
           on_device(copy.dstPtr.ptr);
  }
  if (type == cudaGraphNodeTypeMemset) {
    cudaMemsetParams fill{};
    check(cudaGraphMemsetNodeGetParams(node, &fill), "read a memset node");
    return on_device(fill.dst);
  }
  return false;
}

/// `twin` is the same node in a clone, on which a priority may be tried.
void survey_kernel(cudaGraphNode_t node, cudaGraphNode_t twin, int priority, Survey& found) {
  NodeFacts& facts = found.program.nodes.back();
  const Kernel kernel = describe_kernel(node);
  facts.blocks = uint64_t{kernel.grid[0]} * kernel.grid[1] * kernel.grid[2];
  facts.threads_per_block = kernel.block[0] * kernel.block[1] * kernel.block[2];
  const bool accepts =
      try_set_attribute(twin, cudaLaunchAttributePriority, {priority, 0, 0}) == nullptr;
  found.takes_priority.back() = accepts;
  facts.exclusive = !accepts || get_attribute(node, cudaLaunchAttributeCooperative)[0] != 0;
}

/// A copy's or a fill's addresses are exact. A kernel could find some in device memory, so only
/// those of batch norm, which are known not to, are read. Only an instruction's first nodes matter.
void survey_addresses(const CapturedGraph& captured, const Instruction& op, Program& program) {
  constexpr uint32_t kLongestPrologue = 16;
  const uint32_t end = std::min(op.end_node, op.first_node + kLongestPrologue + 1);
  const bool reads_kernels = op.name.find("batch_norm") != std::string::npos;
  const auto is_listed = [&](uintptr_t at) {
    return std::ranges::any_of(op.accesses,
                               [&](const Access& it) { return it.begin <= at && at < it.end; });
  };
  for (uint32_t i = op.first_node; op.understood && i + 1 < end; ++i) {
    if (captured.is_kernel(i) && !reads_kernels) return;
    const auto addresses = addresses_in(captured.recording().nodes[i]);
    if (!addresses) return;
    std::ranges::copy_if(*addresses, std::back_inserter(program.nodes[i].addresses), is_listed);
  }
}

}  // namespace

Survey survey(const CapturedGraph& captured) {
  const Recording& recording = captured.recording();
  const c10::cuda::CUDAGuard guard(recording.pool->device());
  const GraphCopy clone = captured.copy(CapturedGraph::Purpose::TryAttributes);
  const int highest = current_priority_range().second;
  const auto lock = captured.lock();
  Survey found{recording.program, read_edges(recording.nodes), {}};
  Program& program = found.program;
  for (uint32_t i = 0; i < captured.size(); ++i) {
    program.nodes.push_back({.kind = kind_name(captured.type(i))});
    found.takes_priority.push_back(false);
    if (captured.is_kernel(i)) {
      survey_kernel(recording.nodes[i], clone.nodes[i], highest, found);
    } else {
      program.nodes[i].understood = moves_device_memory(recording.nodes[i], captured.type(i));
    }
  }
  for (const Instruction& op : program.instructions) survey_addresses(captured, op, program);
  for (const Stop& stop : program.stops) {
    if (stop.node > 0) program.nodes[stop.node - 1].understood = false;  // Nothing may cross it.
  }
  for (const GraphEdge& edge : found.edges) {
    const Edge ends{edge.from, edge.to};
    if (program.edges.empty() || program.edges.back() != ends) program.edges.push_back(ends);
    // The passes take order to be transitive. Over a programmatic edge it is: the later kernel
    // starts early, but waits for the earlier one before it touches memory. An edge that fires at
    // launch promises nothing of the kind, so its ends stay where they are.
    if (edge.data.from_port == cudaGraphKernelNodePortLaunchCompletion) {
      program.nodes[edge.from].understood = program.nodes[edge.to].understood = false;
    }
  }
  return found;
}

}  // namespace cudagraph_ext::detail
