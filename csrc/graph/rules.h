#pragma once

#include <memory>
#include <span>
#include <vector>

#include "../exec/lowering.h"
#include "catalog.h"
#include "kernel_node_attribute.h"
#include "toggle_mask.h"

// What users' changes mean for a capture's nodes, and why one is refused.

namespace cudagraph_ext::detail {

struct AttributeRule {
  std::shared_ptr<const Selector> selector;
  KernelNodeAttribute value;
  bool skip_unsupported = false;
};

inline cudaLaunchAttributeID launch_attribute(AttributeKind kind) {
  return static_cast<cudaLaunchAttributeID>(kind);
}

struct ResolvedAttributes {
  std::vector<NodeAttribute> attributes;
  size_t from_last_rule = 0;  ///< The number of nodes that took it.
};

/// Tries the rules, in order, on a copy of the graph. Throws GraphError if a node refuses one that
/// does not allow for that.
ResolvedAttributes resolve_attributes(std::span<const AttributeRule> rules, const Catalog& catalog);

/// The selected nodes. Throws GraphError, listing near matches, if there are none.
Indices select_some(const Catalog& catalog, const Selector& selector);

/// Throws GraphError if CUDA cannot disable one of them.
void require_switchable(const Catalog& catalog, std::span<const uint32_t> nodes);

[[noreturn]] void refuse_toggle(const Catalog& catalog, const StarvedReader& starved);

/// The mask that the rules of `earlier` give in a new capture. Throws GraphError if a toggle or an
/// attribute no longer matches, or if a reader would now starve.
ToggleMask carry_over(const ToggleMask& earlier, std::span<const AttributeRule> attributes,
                      const Catalog& catalog);

}  // namespace cudagraph_ext::detail
