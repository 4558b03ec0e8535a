#pragma once

#include <memory>
#include <optional>
#include <string>

#include "../ir/instruction.h"
#include "../ir/node_filter.h"

namespace cudagraph_ext::detail {

/// Tells one node from all others in a way that holds in a wrapper's other graphs, as its index
/// does not.
struct NodeIdentity {
  std::string op;
  std::string module;
  std::string region;
  bool backward = false;
  uint32_t ordinal = 0;  ///< Of its operator, among those with these three names.
  uint32_t part = 0;     ///< Its place among the `parts` nodes of that operator.
  uint32_t parts = 1;

  [[nodiscard]] bool has_names_of(const Instruction& record) const {
    return record.name == op && record.module == module && record.region == region;
  }
};

/// Which nodes a selection or a rule means, in whichever capture it is applied to.
struct Selector {
  NodeFilter filter;
  bool dependents = false;               ///< Also all that needs the results of the filter's nodes.
  std::string key;                       ///< Equal for equal selectors, and only for them.
  std::optional<NodeIdentity> identity;  ///< If set, `filter` only words it.

  static std::shared_ptr<const Selector> make(NodeFilter filter, bool dependents = false,
                                              std::optional<NodeIdentity> identity = std::nullopt) {
    std::string key = dependents ? "+" : "";
    if (filter.index) key += std::to_string(*filter.index);
    for (const auto* text :
         {&filter.kind, &filter.op, &filter.module, &filter.region, &filter.kernel}) {
      key += *text ? ":" + std::to_string((*text)->size()) + ":" + **text : ",";
    }
    if (identity) {
      key += (identity->backward ? "<" : ">") + std::to_string(identity->ordinal) + "." +
             std::to_string(identity->part) + "/" + std::to_string(identity->parts);
    }
    return std::make_shared<const Selector>(
        Selector{std::move(filter), dependents, std::move(key), std::move(identity)});
  }

  [[nodiscard]] std::string str() const {
    return (identity ? "a node with " : "") + filter.str() + (dependents ? " with dependents" : "");
  }
};

}  // namespace cudagraph_ext::detail
