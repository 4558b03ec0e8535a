#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "../exec/captured_graph.h"
#include "selector.h"

namespace cudagraph_ext::detail {

struct StaticTensors;

using Indices = std::shared_ptr<const std::vector<uint32_t>>;

/// Finds a capture's nodes by their names. A graph shares it with its clones, and threads may too.
class Catalog {
 public:
  /// Its last owner disposes of the recording, which may block: hold no lock.
  explicit Catalog(std::shared_ptr<const CapturedGraph> graph,
                   std::shared_ptr<StaticTensors> static_tensors = nullptr)
      : static_tensors_(std::move(static_tensors)), graph_(std::move(graph)) {}

  [[nodiscard]] const CapturedGraph& graph() const { return *graph_; }
  [[nodiscard]] const std::shared_ptr<const CapturedGraph>& shared_graph() const { return graph_; }
  /// Null unless the capture was given some.
  [[nodiscard]] const std::shared_ptr<StaticTensors>& static_tensors() const {
    return static_tensors_;
  }

  /// In ascending order.
  [[nodiscard]] Indices select(const Selector& selector) const;
  /// The same selection, without an index. It must not be empty.
  [[nodiscard]] std::shared_ptr<const Selector> portable(
      std::shared_ptr<const Selector> selector) const;
  /// For an empty selection: "no node matches ...", with near matches.
  [[nodiscard]] std::string explain_empty(const Selector& selector) const;

 private:
  const std::vector<NodeLabels>& labels(bool with_kernels) const;
  std::vector<uint32_t> match(const NodeFilter& filter) const;
  std::vector<uint32_t> match(const NodeIdentity& identity) const;

  std::shared_ptr<StaticTensors> static_tensors_;
  std::shared_ptr<const CapturedGraph> graph_;  ///< Goes first, and waits for its launches.

  mutable std::mutex mutex_;
  mutable std::vector<NodeLabels> labels_;
  mutable std::unordered_map<std::string, Indices> selections_;
  mutable bool kernels_labelled_ = false;
};

}  // namespace cudagraph_ext::detail
