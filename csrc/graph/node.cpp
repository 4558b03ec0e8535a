#include "node.h"

#include "../driver/error.h"
#include "../ir/printable.h"
#include "editor.h"
#include "graph.h"

namespace cudagraph_ext {

using detail::CapturedGraph;
using detail::Executable;

template <class Read>
auto Node::read(Read read) const {
  return graph_->editor_->read([&](const detail::Catalog& catalog) {
    if (index_ >= catalog.graph().size()) {
      throw GraphError("node " + std::to_string(index_) + " is gone: the latest capture has " +
                       std::to_string(catalog.graph().size()) + " nodes");
    }
    return read(catalog.graph());
  });
}

template <class Read>
auto Node::read_kernel(Read read) const {
  return this->read([&](const CapturedGraph& captured) {
    return captured.is_kernel(index_) ? std::optional(read(captured)) : std::nullopt;
  });
}

template <class Read>
auto Node::read_launched(Read read) const {
  return this->read([&](const CapturedGraph&) { return graph_->launcher_->inspect(read); });
}

Node::Node(std::shared_ptr<Graph> graph, uint32_t index)
    : graph_(std::move(graph)),
      index_(index),
      selector_(detail::Selector::make({.index = index})) {}

std::string Node::kind() const {
  return read([&](const CapturedGraph& it) { return detail::kind_name(it.type(index_)); });
}

std::string Node::op() const {
  return read([&](const CapturedGraph& it) { return it.instruction_of(index_).name; });
}

std::string Node::module() const {
  return read([&](const CapturedGraph& it) { return it.instruction_of(index_).module; });
}

std::string Node::region() const {
  return read([&](const CapturedGraph& it) { return it.instruction_of(index_).region; });
}

std::vector<uint32_t> Node::dependencies() const {
  return read_launched([&](const Executable& it) { return it.lowered().dependencies(index_); });
}

std::vector<uint32_t> Node::fused_with() const {
  return read_launched([&](const Executable& it) { return it.lowered().fused_with(index_); });
}

std::optional<std::string> Node::kernel() const {
  return read_kernel([&](const CapturedGraph& it) { return it.kernel_name(index_); });
}

std::optional<std::array<uint32_t, 3>> Node::grid() const {
  return read_kernel([&](const CapturedGraph& it) { return it.kernel(index_).grid; });
}

std::optional<std::array<uint32_t, 3>> Node::block() const {
  return read_kernel([&](const CapturedGraph& it) { return it.kernel(index_).block; });
}

std::optional<uint32_t> Node::shared_memory() const {
  return read_kernel([&](const CapturedGraph& it) { return it.kernel(index_).shared_memory; });
}

bool Node::enabled() const {
  return read_launched([&](const Executable& it) { return it.enabled(index_); });
}

void Node::set_enabled(bool enabled, bool force) const {
  graph_->set_enabled(selector_, enabled, force);
}

ExecNodeState Node::state() const {
  return {enabled(), read_launched([](const Executable& it) { return it.flags(); }), 0, *this};
}

KernelNodeAttribute Node::attribute(AttributeKind kind) const {
  return read([&](const CapturedGraph& captured) {
    if (!captured.is_kernel(index_)) {
      throw GraphError(captured.describe(index_) + " is a " +
                       detail::kind_name(captured.type(index_)) +
                       " node, and only kernel nodes have attributes");
    }
    const auto words = graph_->launcher_->inspect([&](const Executable& it) {
      return detail::get_attribute(it.lowered().nodes[index_], detail::launch_attribute(kind));
    });
    return detail::AttributeCodec::decode(static_cast<int64_t>(kind), words);
  });
}

void Node::set_attribute(const KernelNodeAttribute& value) const {
  graph_->set_attribute({selector_, value});
}

std::string Node::str() const {
  return read([&](const CapturedGraph& it) { return it.describe(index_); });
}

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
  return graph_->editor_->catalog()->select(*selector_)->size();
}

Node NodeSelection::operator[](size_t position) const {
  const detail::Indices nodes = graph_->editor_->catalog()->select(*selector_);
  if (position >= nodes->size()) {
    throw std::out_of_range("the selection has only " + std::to_string(nodes->size()) + " nodes");
  }
  return {graph_, (*nodes)[position]};
}

std::vector<Node> NodeSelection::to_vector() const {
  const detail::Indices indices = graph_->editor_->catalog()->select(*selector_);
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
  graph_->set_enabled(selector_, enabled, force);
}

NodeSelection NodeSelection::with_dependents() const {
  return {graph_, detail::Selector::make(selector_->filter, /*dependents=*/true)};
}

std::vector<ExecNodeState> NodeSelection::states() const {
  const uint64_t flags = graph_->editor_->read([&](const detail::Catalog&) {
    return graph_->launcher_->inspect([](const Executable& it) { return it.flags(); });
  });
  std::vector<ExecNodeState> states;
  for (const Node& node : to_vector()) {
    states.emplace_back(node.enabled(), flags, states.size(), node);
  }
  return states;
}

size_t NodeSelection::set_attribute(const KernelNodeAttribute& value, bool skip_unsupported) const {
  return graph_->set_attribute({selector_, value, skip_unsupported});
}

std::string NodeSelection::str() const {
  return detail::printable(selector_->str()) + " of graph " + detail::in_quotes(graph_->name());
}

}  // namespace cudagraph_ext
