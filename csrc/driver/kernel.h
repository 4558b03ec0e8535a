#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

// These go through the driver, because the runtime knows only the kernels that it registered
// itself, and not those of cuBLAS, cuDNN or Triton.

namespace cudagraph_ext::detail {

using Dimensions = std::array<uint32_t, 3>;

/// What a kernel node launches.
struct Kernel {
  Dimensions grid{};
  Dimensions block{};
  uint32_t shared_memory = 0;   ///< Dynamic shared memory per block, in bytes.
  void* function = nullptr;     ///< A CUfunction, or null where the node holds only `entry`.
  void* entry = nullptr;        ///< A CUkernel, which belongs to no context.
  void** parameters = nullptr;  ///< This and `extra` point into the node.
  void** extra = nullptr;

  /// Demangled. It takes far longer than the rest, so it is looked up only when asked for.
  [[nodiscard]] std::string name() const;
};

[[nodiscard]] Kernel describe_kernel(cudaGraphNode_t node);
[[nodiscard]] cudaGraphNodeType node_type(cudaGraphNode_t node);
/// "kernel", "memcpy", "memset", "host", "graph", "empty", "wait_event", "event_record", ...
[[nodiscard]] const char* kind_name(cudaGraphNodeType type);

/// A CUfunction in the current device's context, which is never unloaded.
[[nodiscard]] void* load_function(const std::string& cubin, const std::string& name);
/// With no edges. Each argument is in the first bytes of a word.
[[nodiscard]] cudaGraphNode_t add_kernel_node(cudaGraph_t graph, const Kernel& kernel,
                                              std::span<uint64_t> arguments);

/// Whether an executable can disable such a node.
[[nodiscard]] inline bool is_switchable(cudaGraphNodeType type) {
  return type == cudaGraphNodeTypeKernel || type == cudaGraphNodeTypeMemcpy ||
         type == cudaGraphNodeTypeMemset;
}
/// In the driver's order, by which it pairs nodes when it updates an executable.
[[nodiscard]] std::vector<cudaGraphNode_t> dependencies_of(
    cudaGraphNode_t node, std::vector<cudaGraphEdgeData>* edge_data = nullptr);

/// A priority, a cooperative flag or a scheduling policy in the first word, or a cluster's size.
using AttributeWords = std::array<int32_t, 3>;

[[nodiscard]] AttributeWords get_attribute(cudaGraphNode_t node, cudaLaunchAttributeID id);
/// Returns null, or the driver's words for why it refused.
[[nodiscard]] const char* try_set_attribute(cudaGraphNode_t node, cudaLaunchAttributeID id,
                                            const AttributeWords& words);

/// The driver's dump, which has five flags more than the runtime's.
void print_dot(cudaGraph_t graph, const std::string& path, unsigned flags);

}  // namespace cudagraph_ext::detail
