#pragma once

#include <unordered_set>
#include <vector>

#include "extent.h"

namespace cudagraph_ext::detail {

/// A library's thread-local variables.
struct ThreadLocalBlock {
  size_t module = 0;
  size_t bytes = 0;

  /// A thread that has not used them gets them now, with their first values.
  [[nodiscard]] Extent on_this_thread() const;
};

struct ExtensionVariables {
  std::vector<Extent> shared;  ///< Global and static ones.
  std::vector<ThreadLocalBlock> thread_locals;
};

/// The variables of the libraries that hold this code, and of those that register operators, which
/// may be any operator's. The program itself counts only for the latter, and torch's and NVIDIA's
/// libraries never. The libraries stay loaded from then on.
ExtensionVariables extension_variables(const std::unordered_set<const void*>& code);

}  // namespace cudagraph_ext::detail
