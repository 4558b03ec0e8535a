#include "catalog.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "../capture/recording.h"
#include "../driver/error.h"
#include "../ir/printable.h"
#include "../passes/toggles.h"

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kMostSelections = 4096;

}  // namespace

const std::vector<NodeLabels>& Catalog::labels(bool with_kernels) const {
  for (auto node = static_cast<uint32_t>(labels_.size()); node < graph_->size(); ++node) {
    const Instruction& op = graph_->instruction_of(node);
    labels_.push_back({.index = node,
                       .kind = kind_name(graph_->type(node)),
                       .op = op.name,
                       .module = op.module,
                       .region = op.region});
  }
  if (with_kernels && !kernels_labelled_) {
    for (uint32_t node = 0; node < graph_->size(); ++node) {
      if (graph_->is_kernel(node)) labels_[node].kernel = graph_->kernel_name(node);
    }
    kernels_labelled_ = true;
  }
  return labels_;
}

std::vector<uint32_t> Catalog::match(const NodeFilter& filter) const {
  std::span<const NodeLabels> candidates = labels(filter.kernel.has_value());
  if (filter.index) {
    if (*filter.index < 0 || *filter.index >= graph_->size()) return {};
    candidates = candidates.subspan(*filter.index, 1);
  }
  std::vector<uint32_t> nodes;
  for (const NodeLabels& candidate : candidates) {
    if (matches(filter, candidate)) nodes.push_back(static_cast<uint32_t>(candidate.index));
  }
  return nodes;
}

std::vector<uint32_t> Catalog::match(const NodeIdentity& identity) const {
  if (identity.backward != graph_->recording().backward) return {};
  uint32_t earlier = 0;
  for (const Instruction& op : graph_->program().instructions) {
    if (!identity.has_names_of(op) || earlier++ != identity.ordinal) continue;
    std::vector<uint32_t> nodes(op.node_count());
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
  const Instruction& op = graph_->instruction_of(node);
  NodeIdentity identity{op.name, op.module, op.region, graph_->recording().backward};
  identity.ordinal =
      std::count_if(graph_->program().instructions.data(), &op,
                    [&](const Instruction& it) { return identity.has_names_of(it); });
  identity.part = node - op.first_node;
  identity.parts = op.node_count();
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
  if (selector.dependents) nodes = dependents(graph_->program(), graph_->size(), nodes);
  if (selections_.size() >= kMostSelections + graph_->size()) selections_.clear();
  return selections_[selector.key] =
             std::make_shared<const std::vector<uint32_t>>(std::move(nodes));
}

std::string Catalog::explain_empty(const Selector& selector) const {
  if (graph_->size() == 0) return "no node matches, because the capture recorded no GPU work";
  const std::lock_guard lock(mutex_);
  std::string text = "no node matches " + selector.str() + " among its " +
                     std::to_string(graph_->size()) + " nodes";
  const char* separator = ". Near matches: ";
  for (const std::string& near :
       near_matches(selector.filter, labels(selector.filter.kernel.has_value()))) {
    text += std::exchange(separator, "; ") + near;
  }
  return printable(text);
}

}  // namespace cudagraph_ext::detail
