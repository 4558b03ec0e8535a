#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "../driver/handle.h"
#include "../driver/kernel.h"
#include "../ir/program.h"

namespace cudagraph_ext::detail {

class Pool;
struct Recording;

/// For each captured node, the node of another graph that does its work.
using NodeMap = std::vector<cudaGraphNode_t>;

/// A graph that may be changed.
struct GraphCopy {
  cudaGraph_t graph = nullptr;
  GraphHandle owner;  ///< Null where `graph` is the recording's own.
  NodeMap nodes;
};

/// Reads a recording's nodes, which are given by their numbers. It never changes, and it has a lock
/// only because CUDA graphs are not thread-safe, even to read.
class CapturedGraph {
 public:
  explicit CapturedGraph(std::shared_ptr<const Recording> recording);
  /// Disposes of the recording, which may block: hold no lock.
  ~CapturedGraph();
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;

  [[nodiscard]] const Recording& recording() const { return *recording_; }
  [[nodiscard]] const Program& program() const;
  [[nodiscard]] const std::shared_ptr<Pool>& pool() const;
  [[nodiscard]] int device() const;

  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(types_.size()); }
  [[nodiscard]] const std::vector<cudaGraphNodeType>& types() const { return types_; }
  [[nodiscard]] cudaGraphNodeType type(uint32_t node) const { return types_[node]; }
  [[nodiscard]] bool is_kernel(uint32_t node) const {
    return type(node) == cudaGraphNodeTypeKernel;
  }
  /// A node that no operator launched has one without a name.
  [[nodiscard]] const Instruction& instruction_of(uint32_t node) const {
    return *instructions_[node];
  }
  /// "node 14 (aten::add in decoder.3)"
  [[nodiscard]] std::string describe(uint32_t node) const;

  [[nodiscard]] Kernel kernel(uint32_t node) const;
  [[nodiscard]] std::string kernel_name(uint32_t node) const;
  [[nodiscard]] AttributeWords attribute(uint32_t node, cudaLaunchAttributeID id) const;

  /// Hold this to ask CUDA about the recording's own nodes.
  [[nodiscard]] std::unique_lock<std::mutex> lock() const { return std::unique_lock(mutex_); }

  /// CUDA cannot clone a graph with allocation or conditional nodes.
  [[nodiscard]] bool clonable() const { return !unclonable_node_; }

  enum class Purpose : uint8_t { Launch, TryAttributes };
  /// A clone. A graph that cannot have one is given out itself, until that has been for a launch;
  /// after that this throws.
  [[nodiscard]] GraphCopy copy(Purpose purpose) const;

 private:
  std::shared_ptr<const Recording> recording_;
  std::vector<cudaGraphNodeType> types_;
  std::vector<const Instruction*> instructions_;
  std::optional<uint32_t> unclonable_node_;

  mutable std::mutex mutex_;
  mutable std::unordered_map<const void*, std::string> kernel_names_;
  mutable bool given_out_ = false;
};

}  // namespace cudagraph_ext::detail
