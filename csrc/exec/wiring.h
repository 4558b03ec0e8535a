#pragma once

#include <memory>
#include <span>
#include <vector>

#include "../graph/catalog.h"
#include "../graph/rules.h"
#include "transfer.h"

namespace cudagraph_ext::detail {

/// How a recording is to run.
struct Recipe {
  std::vector<Copy> head;  ///< A wrapper's gather copies, then the draws' stores.
  std::vector<Copy> tail;
  bool overlapped = false;
  /// Whether an overlapped graph raises its longest path.
  bool automatic_priorities = true;
  std::vector<AttributeRule> attributes;  ///< Later ones win.
};

/// A copy of a recording's graph, made to a recipe: its edges, its attributes, and the hidden nodes
/// before all roots and after all leaves. Its device must be current for every call.
class Wiring {
 public:
  Wiring(const Catalog& catalog, const Recipe& recipe, std::shared_ptr<const Clock> clock);

  [[nodiscard]] cudaGraph_t graph() const { return copy_.graph; }
  [[nodiscard]] cudaGraphNode_t node(uint32_t index) const { return copy_.nodes[index]; }
  [[nodiscard]] bool switchable(uint32_t index) const { return is_switchable(types_[index]); }
  /// Without those of the hidden nodes.
  [[nodiscard]] size_t edge_count() const { return edges_.size(); }
  [[nodiscard]] std::vector<uint32_t> dependencies(uint32_t index) const;
  [[nodiscard]] const std::shared_ptr<const Clock>& clock() const { return clock_; }
  [[nodiscard]] Transfer& head() { return head_; }
  [[nodiscard]] Transfer& tail() { return tail_; }

  /// What its executable needs.
  [[nodiscard]] uint64_t instantiation_flags() const { return flags_; }
  [[nodiscard]] bool has_automatic_priorities() const { return automatic_priorities_; }
  /// The number of nodes that took the recipe's last attribute.
  [[nodiscard]] size_t last_rule_count() const { return last_rule_count_; }

  /// Whether an update from this to `other` would pair nodes by index and leave nothing stale.
  [[nodiscard]] bool interchangeable_with(const Wiring& other) const;

 private:
  void join_ends();
  void set_attributes(const Catalog& catalog, const Recipe& recipe);

  std::shared_ptr<const Clock> clock_;
  GraphCopy copy_;
  Transfer head_;
  Transfer tail_;
  size_t head_copies_;
  std::vector<cudaGraphNodeType> types_;
  std::vector<GraphEdge> edges_;  ///< Sorted by `to`, then `from`.
  uint64_t flags_ = 0;
  bool automatic_priorities_ = false;
  size_t last_rule_count_ = 0;
};

}  // namespace cudagraph_ext::detail
