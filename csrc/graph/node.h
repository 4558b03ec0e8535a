#pragma once

#include <array>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernel_node_attribute.h"

namespace cudagraph_ext {

class Graph;
class ExecNodeState;

namespace detail {
struct Selector;
}

/// A node of a graph, which it keeps alive. After a new capture it is the node with its index.
class Node {
 public:
  /// Its place in the order of capture.
  [[nodiscard]] uint32_t index() const { return index_; }
  /// "kernel", "memcpy", "memset", ...
  [[nodiscard]] std::string kind() const;
  /// "aten::linear". This, `module` and `region` are empty where the node has none.
  [[nodiscard]] std::string op() const;
  /// "encoder.layer.3.output"; a backward node has its forward's.
  [[nodiscard]] std::string module() const;
  [[nodiscard]] std::string region() const;
  /// The indices of the nodes that it waits for, in the graph as it now runs.
  [[nodiscard]] std::vector<uint32_t> dependencies() const;
  /// The indices of the others that run in one kernel with it.
  [[nodiscard]] std::vector<uint32_t> fused_with() const;

  /// The demangled name. Only a kernel has this and the next three.
  [[nodiscard]] std::optional<std::string> kernel() const;
  [[nodiscard]] std::optional<std::array<uint32_t, 3>> grid() const;
  [[nodiscard]] std::optional<std::array<uint32_t, 3>> block() const;
  /// Dynamic shared memory per block, in bytes.
  [[nodiscard]] std::optional<uint32_t> shared_memory() const;

  [[nodiscard]] bool enabled() const;
  /// As `NodeSelection::set_enabled`.
  void set_enabled(bool enabled, bool force = false) const;
  [[nodiscard]] ExecNodeState state() const;
  /// Read from the driver. Throws GraphError unless this is a kernel.
  [[nodiscard]] KernelNodeAttribute attribute(AttributeKind kind) const;
  void set_attribute(const KernelNodeAttribute& value) const;

  /// "node 14 (aten::add in decoder.3)"
  [[nodiscard]] std::string str() const;
  [[nodiscard]] const std::shared_ptr<Graph>& graph() const { return graph_; }
  bool operator==(const Node& other) const {
    return graph_ == other.graph_ && index_ == other.index_;
  }

 private:
  friend class NodeSelection;
  Node(std::shared_ptr<Graph> graph, uint32_t index);

  /// These ask the latest capture, or its executable, and throw GraphError if it lacks this node.
  template <class Read>
  auto read(Read read) const;
  template <class Read>
  auto read_kernel(Read read) const;
  template <class Read>
  auto read_launched(Read read) const;

  std::shared_ptr<Graph> graph_;
  uint32_t index_;
  std::shared_ptr<const detail::Selector> selector_;
};

/// A node's state in the executable at one moment, as the driver reported it.
class ExecNodeState {
 public:
  ExecNodeState(bool enabled, uint64_t flags, size_t index = 0,
                std::optional<Node> node = std::nullopt);

  /// Its place in the list that was queried.
  [[nodiscard]] size_t index() const { return index_; }
  [[nodiscard]] const std::optional<Node>& node() const { return node_; }
  [[nodiscard]] bool has_node() const { return node_.has_value(); }
  /// The node's `str()` at that moment; empty without a node.
  [[nodiscard]] const std::string& node_text() const { return node_text_; }
  [[nodiscard]] bool enabled() const { return enabled_; }
  /// The executable's instantiation flags.
  [[nodiscard]] uint64_t flags() const { return flags_; }

  [[nodiscard]] std::string str() const;
  bool operator==(const ExecNodeState&) const = default;

 private:
  bool enabled_;
  uint64_t flags_;
  size_t index_;
  std::optional<Node> node_;
  std::string node_text_;
};

/// The nodes that some filters match in a graph's latest capture, in the order of capture.
///
/// A change applies to all of them or to none. It is kept as a rule, and so survives `optimize`,
/// `clone` and a new capture. On a wrapper's graph it is a rule of the wrapper, for all of its
/// graphs and calls. Changing an empty selection is an error that lists near matches.
class NodeSelection {
 public:
  [[nodiscard]] size_t size() const;
  [[nodiscard]] bool empty() const { return size() == 0; }
  /// Throws `std::out_of_range` past the end.
  [[nodiscard]] Node operator[](size_t position) const;

  /// Goes over the nodes as they were when `begin` was called.
  class Iterator {
   public:
    Node operator*() const { return (*nodes_)[position_]; }
    Iterator& operator++() {
      ++position_;
      return *this;
    }
    bool operator==(std::default_sentinel_t) const { return position_ == nodes_->size(); }

   private:
    friend class NodeSelection;
    std::shared_ptr<const std::vector<Node>> nodes_;
    size_t position_ = 0;
  };
  [[nodiscard]] Iterator begin() const;
  [[nodiscard]] std::default_sentinel_t end() const { return {}; }
  [[nodiscard]] std::vector<Node> to_vector() const;

  /// Needs no instantiation. Unless forced, it throws GraphError, naming the reader, if an enabled
  /// node would read memory that is now never written.
  void set_enabled(bool enabled, bool force = false) const;
  /// This selection and all that needs its results.
  [[nodiscard]] NodeSelection with_dependents() const;
  [[nodiscard]] std::vector<ExecNodeState> states() const;
  /// Sets it on the kernel nodes, from the next replay, and returns on how many. A kernel that
  /// cannot take it is a GraphError, or is left alone if `skip_unsupported`.
  size_t set_attribute(const KernelNodeAttribute& value, bool skip_unsupported = false) const;

  /// Its graph and filters, in words.
  [[nodiscard]] std::string str() const;

 private:
  friend class Graph;
  NodeSelection(std::shared_ptr<Graph> graph, std::shared_ptr<const detail::Selector> selector)
      : graph_(std::move(graph)), selector_(std::move(selector)) {}

  std::shared_ptr<Graph> graph_;
  std::shared_ptr<const detail::Selector> selector_;
};

}  // namespace cudagraph_ext
