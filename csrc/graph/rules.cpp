#include "rules.h"

#include "../driver/devices.h"
#include "../driver/error.h"
#include "spelling.h"

namespace cudagraph_ext::detail {
namespace {

std::string cluster_objection(const Catalog& catalog, uint32_t node, const AttributeWords& size) {
  const AttributeWords captured =
      catalog.graph().attribute(node, cudaLaunchAttributeClusterDimension);
  const int64_t blocks = int64_t{captured[0]} * captured[1] * captured[2];
  // A library's matrix product that asks for clusters of one is written for those too.
  if (size != captured &&
      (blocks > 1 || (blocks == 1 && catalog.graph().instruction_of(node).flops > 0))) {
    return "its kernel is written for the cluster size that it was launched with, " +
           spell(captured);
  }
  const Dimensions grid = catalog.graph().kernel(node).grid;
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    if (size[axis] > 0 && grid[axis] % size[axis] != 0) {
      return "its grid " + spell(grid) + " is not divisible by it";
    }
  }
  return {};
}

/// What speaks against a value before the driver is asked; empty if nothing does.
std::string objection(const Catalog& catalog, uint32_t node, const KernelNodeAttribute& value) {
  const AttributeKind kind = value.attribute();
  if (kind == AttributeKind::PRIORITY) return {};
  if (kind == AttributeKind::COOPERATIVE) {
    const bool needed = catalog.graph().attribute(node, cudaLaunchAttributeCooperative)[0] != 0;
    return needed && !value.cooperative_enabled()
               ? "its kernel is written for the cooperative launch that it was captured with"
               : "";
  }
  if (!has_clusters(catalog.graph().device())) {
    return "this GPU has no clusters, which need compute capability 9.0";
  }
  return kind == AttributeKind::CLUSTER_DIMENSION
             ? cluster_objection(catalog, node, AttributeCodec::words(value))
             : "";
}

/// Returns why the node does not take the value, or nothing once it has.
std::string try_set(const Catalog& catalog, uint32_t node, cudaGraphNode_t handle,
                    const KernelNodeAttribute& value) {
  if (std::string cause = objection(catalog, node, value); !cause.empty()) return cause;
  const cudaLaunchAttributeID id = launch_attribute(value.attribute());
  const AttributeWords before = get_attribute(handle, id);
  const AttributeWords wanted = AttributeCodec::words(value);
  const char* refusal = before == wanted ? nullptr : try_set_attribute(handle, id, wanted);
  if (refusal == nullptr) return {};
  // CUDA does not promise that a refused value is not stored.
  if (get_attribute(handle, id) != before && try_set_attribute(handle, id, before) != nullptr) {
    throw GraphError("cannot set " + value.str() + " on " + catalog.graph().describe(node) + ": " +
                     refusal);
  }
  std::string cause = std::string("CUDA refuses it (") + refusal + ")";
  if (value.cooperative_enabled()) {
    cause += "; its grid " + spell(catalog.graph().kernel(node).grid) +
             " must not be too large to be resident all at once";
  } else if (int64_t{value.x()} * value.y() > 8 / std::max(value.z(), 1)) {
    cause += "; a cluster has at most 8 blocks unless its kernel allows more";
  }
  return cause;
}

std::string describe_starved(const Catalog& catalog, const StarvedReader& starved) {
  const std::string reader = starved.reader
                                 ? catalog.graph().describe(*starved.reader) + " would read"
                                 : "the call's result would come from";
  return reader + " memory that is never written while " +
         catalog.graph().describe(starved.writer) + " is disabled";
}

[[noreturn]] void refuse_capture(const std::string& cause) {
  throw GraphError("the new capture is dropped and the old one kept, because " + cause +
                   ". Call reset() before capturing to forget the earlier changes.");
}

Indices select_again(const Catalog& catalog, const Selector& selector, const std::string& change) {
  Indices nodes = catalog.select(selector);
  if (nodes->empty()) {
    refuse_capture("the rule " + change + " no longer matches: " + catalog.explain_empty(selector));
  }
  return nodes;
}

/// Returns the number of nodes that took it.
size_t apply_rule(const AttributeRule& rule, const Catalog& catalog, const NodeMap& nodes,
                  std::vector<NodeAttribute>& taken) {
  const Indices selected = catalog.select(*rule.selector);
  const size_t before = taken.size();
  for (const uint32_t node : *selected) {
    if (!catalog.graph().is_kernel(node)) continue;
    const std::string cause = try_set(catalog, node, nodes[node], rule.value);
    if (cause.empty()) {
      taken.push_back(
          {node, launch_attribute(rule.value.attribute()), AttributeCodec::words(rule.value)});
    } else if (!rule.skip_unsupported) {
      throw GraphError("cannot set " + rule.value.str() + " on " + catalog.graph().describe(node) +
                       ": " + cause + ". Pass skip_unsupported=True to leave such nodes alone.");
    }
  }
  if (taken.size() == before && !rule.skip_unsupported) {
    throw GraphError("cannot set " + rule.value.str() + " on " + printable(rule.selector->str()) +
                     ": only kernel nodes have attributes, and none is selected");
  }
  return taken.size() - before;
}

}  // namespace

ResolvedAttributes resolve_attributes(std::span<const AttributeRule> rules,
                                      const Catalog& catalog) {
  ResolvedAttributes resolved;
  if (rules.empty()) return resolved;
  const GraphCopy copy = catalog.graph().copy(CapturedGraph::Purpose::TryAttributes);
  for (const AttributeRule& rule : rules) {
    resolved.from_last_rule = apply_rule(rule, catalog, copy.nodes, resolved.attributes);
  }
  return resolved;
}

Indices select_some(const Catalog& catalog, const Selector& selector) {
  Indices nodes = catalog.select(selector);
  if (nodes->empty()) {
    throw GraphError("cannot change an empty selection: " + catalog.explain_empty(selector));
  }
  return nodes;
}

void require_switchable(const Catalog& catalog, std::span<const uint32_t> nodes) {
  for (const uint32_t node : nodes) {
    const cudaGraphNodeType type = catalog.graph().type(node);
    if (!is_switchable(type) && type != cudaGraphNodeTypeEmpty) {
      throw GraphError("cannot disable " + catalog.graph().describe(node) + ": its kind is " +
                       kind_name(type) +
                       ", and CUDA disables only kernel, memcpy and memset nodes. Select those "
                       "with kind=.");
    }
  }
}

void refuse_toggle(const Catalog& catalog, const StarvedReader& starved) {
  throw GraphError(
      "cannot toggle these nodes: " + describe_starved(catalog, starved) + ". " +
      (starved.reader ? "Toggle the readers too, as with_dependents() does, or pass" : "Pass") +
      " force=True to go ahead.");
}

ToggleMask carry_over(const ToggleMask& earlier, std::span<const AttributeRule> attributes,
                      const Catalog& catalog) {
  for (const AttributeRule& rule : attributes) {
    select_again(catalog, *rule.selector, rule.value.str());
  }
  ToggleMask mask(catalog.graph().size(), catalog.graph().program());
  for (const ToggleRule& rule : earlier.rules()) {
    // Enabling nodes that are gone leaves nothing undone.
    const Indices nodes = rule.enabled
                              ? catalog.select(*rule.selector)
                              : select_again(catalog, *rule.selector, "set_enabled(False)");
    if (!rule.enabled) require_switchable(catalog, *nodes);
    mask.set(rule.selector, *nodes, rule.enabled, earlier.forced());
  }
  if (const auto starved = mask.starved(); starved && !mask.forced()) {
    refuse_capture(describe_starved(catalog, *starved));
  }
  return mask;
}

}  // namespace cudagraph_ext::detail
