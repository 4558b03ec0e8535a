#pragma once

#include <memory>
#include <string>

#include "../plan/node_filter.h"

namespace cudagraph_ext::detail {

/// Which nodes a selection or a rule means, in whichever capture it is applied to.
struct Selector {
  NodeFilter filter;
  bool dependents = false;  ///< Also all that needs the results of the filter's nodes.
  std::string key;          ///< Equal for equal selectors, and only for them.

  static std::shared_ptr<const Selector> make(NodeFilter filter, bool dependents = false) {
    std::string key = dependents ? "+" : "";
    if (filter.index) key += std::to_string(*filter.index);
    for (const auto* text :
         {&filter.kind, &filter.op, &filter.module, &filter.region, &filter.kernel}) {
      key += *text ? ":" + std::to_string((*text)->size()) + ":" + **text : ",";
    }
    return std::make_shared<const Selector>(
        Selector{std::move(filter), dependents, std::move(key)});
  }

  [[nodiscard]] std::string str() const {
    return filter.str() + (dependents ? " with dependents" : "");
  }
};

}  // namespace cudagraph_ext::detail
