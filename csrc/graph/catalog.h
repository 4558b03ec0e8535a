#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "../driver/handle.h"
#include "../driver/kernel.h"
#include "../exec/overlap.h"
#include "../ir/instruction.h"
#include "selector.h"

namespace cudagraph_ext::detail {

class Pool;
struct Recording;

using Indices = std::shared_ptr<const std::vector<uint32_t>>;

/// A graph that may be changed, with its nodes in the recording's order.
struct GraphCopy {
  cudaGraph_t graph = nullptr;
  GraphHandle owner;  ///< Null where `graph` is the recording's own.
  std::vector<cudaGraphNode_t> nodes;
};

/// Answers questions about a recording's nodes, which are given by index. A graph shares it with
/// its clones, so it has a lock of its own: CUDA graphs are not thread-safe, even to read.
class Catalog {
 public:
  explicit Catalog(std::shared_ptr<const Recording> recording);
  /// Disposes of the recording, which may block: hold no lock.
  ~Catalog();
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  [[nodiscard]] const Recording& recording() const { return *recording_; }
  [[nodiscard]] const std::shared_ptr<Pool>& pool() const;
  [[nodiscard]] int device() const;
  [[nodiscard]] int stream_priority() const;
  [[nodiscard]] std::span<const Instruction> operators() const;
  [[nodiscard]] std::span<const Access> results() const;

  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(types_.size()); }
  [[nodiscard]] cudaGraphNodeType type(uint32_t node) const { return types_[node]; }
  [[nodiscard]] bool is_kernel(uint32_t node) const {
    return type(node) == cudaGraphNodeTypeKernel;
  }
  /// A node that no operator launched has one without a name.
  [[nodiscard]] const Instruction& operator_of(uint32_t node) const { return *operators_[node]; }
  /// "node 14 (aten::add in decoder.3)"
  [[nodiscard]] std::string describe(uint32_t node) const;

  [[nodiscard]] Kernel kernel(uint32_t node) const;
  [[nodiscard]] std::string kernel_name(uint32_t node) const;
  /// As it was captured, whatever rules have set since.
  [[nodiscard]] AttributeWords captured_attribute(uint32_t node, cudaLaunchAttributeID id) const;

  /// In ascending order.
  [[nodiscard]] Indices select(const Selector& selector) const;
  /// The same selection, without an index. It must not be empty.
  [[nodiscard]] std::shared_ptr<const Selector> portable(
      std::shared_ptr<const Selector> selector) const;
  /// For an empty selection: "no node matches ...", with near matches.
  [[nodiscard]] std::string explain_empty(const Selector& selector) const;

  /// Null if overlap would gain nothing. It is planned once.
  [[nodiscard]] const Overlap* overlap() const;

  /// CUDA cannot clone a graph with allocation or conditional nodes.
  [[nodiscard]] bool clonable() const { return !unclonable_node_; }
  /// A clone. A graph that cannot have one is given out itself, once; after that this throws.
  [[nodiscard]] GraphCopy copy() const;

 private:
  const std::string& name_of(uint32_t node) const;
  const std::vector<NodeLabels>& labels(bool with_kernels) const;
  std::vector<uint32_t> match(const NodeFilter& filter) const;
  std::vector<uint32_t> match(const NodeIdentity& identity) const;

  std::shared_ptr<const Recording> recording_;
  std::vector<cudaGraphNodeType> types_;
  std::vector<const Instruction*> operators_;
  std::optional<uint32_t> unclonable_node_;

  mutable std::mutex mutex_;
  mutable std::unordered_map<const void*, std::string> kernel_names_;
  mutable std::vector<NodeLabels> labels_;
  mutable std::unordered_map<std::string, Indices> selections_;
  mutable std::optional<Overlap> overlap_;
  mutable bool kernels_labelled_ = false;
  mutable bool planned_ = false;
  mutable bool given_out_ = false;
};

}  // namespace cudagraph_ext::detail
