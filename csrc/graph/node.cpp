#include "node.h"

#include "graph_state.h"
#include "spelling.h"

namespace cudagraph_ext {
namespace {

detail::GraphState& state_of(const std::shared_ptr<Graph>& graph) {
  return detail::Engine::state(*graph);
}

template <class Field>
std::optional<Field> kernel_field(const std::shared_ptr<Graph>& graph, uint32_t node,
                                  Field detail::Kernel::*field) {
  const auto catalog = state_of(graph).catalog_with(node);
  if (!catalog->is_kernel(node)) return std::nullopt;
  return catalog->kernel(node).*field;
}

}  // namespace

Node::Node(std::shared_ptr<Graph> graph, uint32_t index)
    : graph_(std::move(graph)),
      index_(index),
      selector_(detail::Selector::make({.index = index})) {}

std::string Node::kind() const {
  return detail::kind_name(state_of(graph_).catalog_with(index_)->type(index_));
}

std::string Node::op() const {
  return state_of(graph_).catalog_with(index_)->operator_of(index_).name;
}

std::string Node::module() const {
  return state_of(graph_).catalog_with(index_)->operator_of(index_).module;
}

std::string Node::region() const {
  return state_of(graph_).catalog_with(index_)->operator_of(index_).region;
}

std::vector<uint32_t> Node::dependencies() const { return state_of(graph_).dependencies(index_); }

std::optional<std::string> Node::kernel() const {
  const auto catalog = state_of(graph_).catalog_with(index_);
  if (!catalog->is_kernel(index_)) return std::nullopt;
  return catalog->kernel_name(index_);
}

std::optional<std::array<uint32_t, 3>> Node::grid() const {
  return kernel_field(graph_, index_, &detail::Kernel::grid);
}

std::optional<std::array<uint32_t, 3>> Node::block() const {
  return kernel_field(graph_, index_, &detail::Kernel::block);
}

std::optional<uint32_t> Node::shared_memory() const {
  return kernel_field(graph_, index_, &detail::Kernel::shared_memory);
}

bool Node::enabled() const { return state_of(graph_).enabled(index_); }

void Node::set_enabled(bool enabled, bool force) const {
  state_of(graph_).set_enabled(selector_, enabled, force);
}

ExecNodeState Node::state() const { return {enabled(), state_of(graph_).flags(), 0, *this}; }

KernelNodeAttribute Node::attribute(AttributeKind kind) const {
  return state_of(graph_).attribute(index_, kind);
}

void Node::set_attribute(const KernelNodeAttribute& value) const {
  state_of(graph_).set_attribute({selector_, value});
}

std::string Node::str() const { return state_of(graph_).catalog_with(index_)->describe(index_); }

ExecNodeState::ExecNodeState(bool enabled, uint64_t flags, size_t index, std::optional<Node> node)
    : enabled_(enabled),
      flags_(flags),
      index_(index),
      node_(std::move(node)),
      node_text_(node_ ? node_->str() : "") {}

std::string ExecNodeState::str() const {
  return "[" + std::to_string(index_) + "] " + (node_ ? node_text_ + ": " : "") +
         (enabled_ ? "enabled" : "disabled") + ", flags " + std::to_string(flags_);
}

size_t NodeSelection::size() const {
  return state_of(graph_).catalog()->select(*selector_)->size();
}

Node NodeSelection::operator[](size_t position) const {
  const detail::Indices nodes = state_of(graph_).catalog()->select(*selector_);
  if (position >= nodes->size()) {
    throw std::out_of_range("the selection has only " + std::to_string(nodes->size()) + " nodes");
  }
  return {graph_, (*nodes)[position]};
}

std::vector<Node> NodeSelection::to_vector() const {
  const detail::Indices indices = state_of(graph_).catalog()->select(*selector_);
  std::vector<Node> nodes;
  nodes.reserve(indices->size());
  for (const uint32_t index : *indices) nodes.push_back({graph_, index});
  return nodes;
}

NodeSelection::Iterator NodeSelection::begin() const {
  Iterator iterator;
  iterator.nodes_ = std::make_shared<const std::vector<Node>>(to_vector());
  return iterator;
}

void NodeSelection::set_enabled(bool enabled, bool force) const {
  state_of(graph_).set_enabled(selector_, enabled, force);
}

NodeSelection NodeSelection::with_dependents() const {
  return {graph_, detail::Selector::make(selector_->filter, /*dependents=*/true)};
}

std::vector<ExecNodeState> NodeSelection::states() const {
  const uint64_t flags = state_of(graph_).flags();
  std::vector<ExecNodeState> states;
  for (const Node& node : to_vector()) {
    states.emplace_back(node.enabled(), flags, states.size(), node);
  }
  return states;
}

size_t NodeSelection::set_attribute(const KernelNodeAttribute& value, bool skip_unsupported) const {
  return state_of(graph_).set_attribute({selector_, value, skip_unsupported});
}

std::string NodeSelection::str() const {
  return detail::printable(selector_->str()) + " of graph " + detail::in_quotes(graph_->name());
}

}  // namespace cudagraph_ext
