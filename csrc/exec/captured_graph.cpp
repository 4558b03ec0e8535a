#include "captured_graph.h"

#include <c10/cuda/CUDAGuard.h>

#include "../capture/disposal.h"
#include "../capture/recording.h"
#include "../driver/error.h"
#include "../ir/printable.h"

namespace cudagraph_ext::detail {
namespace {

bool prevents_cloning(cudaGraphNodeType type) {
  return type == cudaGraphNodeTypeMemAlloc || type == cudaGraphNodeTypeMemFree ||
         type == cudaGraphNodeTypeConditional;
}

}  // namespace

CapturedGraph::CapturedGraph(std::shared_ptr<const Recording> recording)
    : recording_(std::move(recording)), instructions_(recording_->nodes.size()) {
  const c10::cuda::CUDAGuard guard(pool()->device());
  for (cudaGraphNode_t node : recording_->nodes) {
    const cudaGraphNodeType type = node_type(node);
    if (prevents_cloning(type) && clonable()) unclonable_node_ = size();
    types_.push_back(type);
  }
  for (const Instruction& op : program().instructions) {
    for (uint32_t node = op.first_node; node < op.end_node; ++node) instructions_.at(node) = &op;
  }
}

CapturedGraph::~CapturedGraph() {
  std::shared_ptr<Pool> owner = pool();
  dispose(std::move(owner), std::move(recording_));
}

const std::shared_ptr<Pool>& CapturedGraph::pool() const { return recording_->pool; }
int CapturedGraph::device() const { return pool()->device(); }
const Program& CapturedGraph::program() const { return recording_->program; }

std::string CapturedGraph::describe(uint32_t node) const {
  const Instruction& op = instruction_of(node);
  std::string text = op.name.empty() ? kind_name(type(node)) : op.name;
  if (!op.module.empty()) text += " in " + op.module;
  return "node " + std::to_string(node) + " (" + printable(text) + ")";
}

Kernel CapturedGraph::kernel(uint32_t node) const {
  const c10::cuda::CUDAGuard guard(pool()->device());
  const std::lock_guard lock(mutex_);
  return describe_kernel(recording_->nodes[node]);
}

AttributeWords CapturedGraph::attribute(uint32_t node, cudaLaunchAttributeID id) const {
  const c10::cuda::CUDAGuard guard(pool()->device());
  const std::lock_guard lock(mutex_);
  return get_attribute(recording_->nodes[node], id);
}

std::string CapturedGraph::kernel_name(uint32_t node) const {
  const std::lock_guard lock(mutex_);
  const c10::cuda::CUDAGuard guard(pool()->device());
  const Kernel kernel = describe_kernel(recording_->nodes[node]);
  std::string& name = kernel_names_[kernel.function != nullptr ? kernel.function : kernel.entry];
  if (name.empty()) name = kernel.name();
  return name;
}

GraphCopy CapturedGraph::copy(Purpose purpose) const {
  const std::lock_guard lock(mutex_);
  if (unclonable_node_) {
    if (given_out_) {
      throw GraphError(
          "cannot clone it or change its attributes: CUDA does not copy a graph that has a " +
          std::string(kind_name(type(*unclonable_node_))) + " node, such as " +
          describe(*unclonable_node_));
    }
    given_out_ = purpose == Purpose::Launch;
    return {recording_->graph, nullptr, recording_->nodes};
  }
  GraphCopy copy;
  check(cudaGraphClone(&copy.graph, recording_->graph), "clone the captured graph");
  copy.owner.reset(copy.graph);
  for (cudaGraphNode_t node : recording_->nodes) {
    check(cudaGraphNodeFindInClone(&copy.nodes.emplace_back(), node, copy.graph),
          "find a node in the clone");
  }
  return copy;
}

}  // namespace cudagraph_ext::detail
