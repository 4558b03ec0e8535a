#pragma once

#include <memory>
#include <span>
#include <vector>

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

/// Sets the rule on the kernels that it matches among `nodes`, which are a copy of the catalog's,
/// and returns those that took it.
std::vector<uint32_t> apply_rule(const AttributeRule& rule, const Catalog& catalog,
                                 std::span<const cudaGraphNode_t> nodes);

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
