#pragma once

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

  /// Returns whether any shared ones were new.
  bool add(const ExtensionVariables& more);
};

/// The variables of the library that holds this code, and of those that it is linked with. Without
/// any code, as for an operator, they are those of all that register operators, as the program
/// itself may. Torch's and NVIDIA's libraries are left out. The others stay loaded from then on.
ExtensionVariables extension_variables(const void* code);

}  // namespace cudagraph_ext::detail
