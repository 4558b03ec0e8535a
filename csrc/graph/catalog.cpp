#include "catalog.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <numeric>

#include "../capture/disposal.h"
#include "../capture/recording.h"
#include "../driver/error.h"
#include "../passes/toggles.h"
#include "spelling.h"

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kMostSelections = 4096;

bool prevents_cloning(cudaGraphNodeType type) {
  return type == cudaGraphNodeTypeMemAlloc || type == cudaGraphNodeTypeMemFree ||
         type == cudaGraphNodeTypeConditional;
}

}  // namespace

Catalog::Catalog(std::shared_ptr<const Recording> recording)
    : recording_(std::move(recording)), operators_(recording_->nodes.size()) {
  const c10::cuda::CUDAGuard guard(pool()->device());
  for (cudaGraphNode_t node : recording_->nodes) {
    const cudaGraphNodeType type = node_type(node);
    if (prevents_cloning(type) && clonable()) unclonable_node_ = size();
    types_.push_back(type);
  }
  for (const Instruction& op : recording_->operators) {
    for (uint32_t node = op.first_node; node < op.end_node; ++node) operators_.at(node) = &op;
  }
}

Catalog::~Catalog() {
  std::shared_ptr<Pool> owner = pool();
  dispose(std::move(owner), std::move(recording_));
}

const std::shared_ptr<Pool>& Catalog::pool() const { return recording_->pool; }
int Catalog::device() const { return pool()->device(); }
int Catalog::stream_priority() const { return recording_->stream_priority; }
std::span<const Instruction> Catalog::operators() const { return recording_->operators; }
std::span<const Access> Catalog::results() const { return recording_->results; }

std::string Catalog::describe(uint32_t node) const {
  const Instruction& op = operator_of(node);
  std::string text = op.name.empty() ? kind_name(type(node)) : op.name;
  if (!op.module.empty()) text += " in " + op.module;
  return "node " + std::to_string(node) + " (" + printable(text) + ")";
}

Kernel Catalog::kernel(uint32_t node) const {
  const c10::cuda::CUDAGuard guard(pool()->device());
  const std::lock_guard lock(mutex_);
  return describe_kernel(recording_->nodes[node]);
}

std::string Catalog::kernel_name(uint32_t node) const {
  const std::lock_guard lock(mutex_);
  return name_of(node);
}

AttributeWords Catalog::captured_attribute(uint32_t node, cudaLaunchAttributeID id) const {
  const c10::cuda::CUDAGuard guard(pool()->device());
  const std::lock_guard lock(mutex_);
  return get_attribute(recording_->nodes[node], id);
}

const std::string& Catalog::name_of(uint32_t node) const {
  const c10::cuda::CUDAGuard guard(pool()->device());
  const Kernel kernel = describe_kernel(recording_->nodes[node]);
  std::string& name = kernel_names_[kernel.function != nullptr ? kernel.function : kernel.entry];
  if (name.empty()) name = kernel.name();
  return name;
}

const std::vector<NodeLabels>& Catalog::labels(bool with_kernels) const {
  for (auto node = static_cast<uint32_t>(labels_.size()); node < size(); ++node) {
    const Instruction& op = operator_of(node);
    labels_.push_back({.index = node,
                       .kind = kind_name(type(node)),
                       .op = op.name,
                       .module = op.module,
                       .region = op.region});
  }
  if (with_kernels && !kernels_labelled_) {
    for (uint32_t node = 0; node < size(); ++node) {
      if (is_kernel(node)) labels_[node].kernel = name_of(node);
    }
    kernels_labelled_ = true;
  }
  return labels_;
}

std::vector<uint32_t> Catalog::match(const NodeFilter& filter) const {
  std::span<const NodeLabels> candidates = labels(filter.kernel.has_value());
  if (filter.index) {
    if (*filter.index < 0 || *filter.index >= size()) return {};
    candidates = candidates.subspan(*filter.index, 1);
  }
  std::vector<uint32_t> nodes;
  for (const NodeLabels& candidate : candidates) {
    if (matches(filter, candidate)) nodes.push_back(static_cast<uint32_t>(candidate.index));
  }
  return nodes;
}

std::vector<uint32_t> Catalog::match(const NodeIdentity& identity) const {
  if (identity.backward != recording_->backward) return {};
  uint32_t earlier = 0;
  for (const Instruction& op : operators()) {
    if (!identity.has_names_of(op) || earlier++ != identity.ordinal) continue;
    std::vector<uint32_t> nodes(op.end_node - op.first_node);
    std::iota(nodes.begin(), nodes.end(), op.first_node);
    if (identity.parts == 1 || nodes.empty()) return nodes;
    if (nodes.size() == identity.parts) return {nodes[identity.part]};
    throw GraphError("a rule is set on one of the " + std::to_string(identity.parts) +
                     " nodes of " + printable(op.str()) + ", which here has " +
                     std::to_string(nodes.size()) + ". Select the whole operator instead.");
  }
  return {};
}

std::shared_ptr<const Selector> Catalog::portable(std::shared_ptr<const Selector> selector) const {
  if (!selector->filter.index) return selector;
  const auto node = static_cast<uint32_t>(*selector->filter.index);
  const Instruction& op = operator_of(node);
  NodeIdentity identity{op.name, op.module, op.region, recording_->backward};
  identity.ordinal = std::count_if(
      operators().data(), &op, [&](const Instruction& it) { return identity.has_names_of(it); });
  identity.part = node - op.first_node;
  identity.parts = op.end_node - op.first_node;
  return Selector::make({.op = op.name, .module = op.module, .region = op.region},
                        selector->dependents, std::move(identity));
}

Indices Catalog::select(const Selector& selector) const {
  const std::lock_guard lock(mutex_);
  if (const auto known = selections_.find(selector.key); known != selections_.end()) {
    return known->second;
  }
  std::vector<uint32_t> nodes =
      selector.identity ? match(*selector.identity) : match(selector.filter);
  if (selector.dependents) nodes = dependents(operators(), size(), nodes);
  if (selections_.size() >= kMostSelections + size()) selections_.clear();
  return selections_[selector.key] =
             std::make_shared<const std::vector<uint32_t>>(std::move(nodes));
}

std::string Catalog::explain_empty(const Selector& selector) const {
  if (size() == 0) return "no node matches, because the capture recorded no GPU work";
  const std::lock_guard lock(mutex_);
  std::string text =
      "no node matches " + selector.str() + " among its " + std::to_string(size()) + " nodes";
  const char* separator = ". Near matches: ";
  for (const std::string& near :
       near_matches(selector.filter, labels(selector.filter.kernel.has_value()))) {
    text += std::exchange(separator, "; ") + near;
  }
  return printable(text);
}

const Overlap* Catalog::overlap() const {
  const c10::cuda::CUDAGuard guard(pool()->device());
  const std::lock_guard lock(mutex_);
  if (!planned_ && clonable()) overlap_ = plan_overlap(*recording_);
  planned_ = true;
  return overlap_ ? &*overlap_ : nullptr;
}

GraphCopy Catalog::copy() const {
  const std::lock_guard lock(mutex_);
  if (unclonable_node_) {
    if (std::exchange(given_out_, true)) {
      throw GraphError(
          "cannot clone it or change its attributes: CUDA does not copy a graph that "
          "has a " +
          std::string(kind_name(type(*unclonable_node_))) + " node, such as " +
          describe(*unclonable_node_));
    }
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
