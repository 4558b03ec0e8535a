#pragma once

#include <string>
#include <vector>

#include "loaded_library.h"

namespace cudagraph_ext::detail {

/// An extension's function, or an operator's kernels.
struct NativeFunction {
  std::vector<const void*> code;  ///< An address in each library that has some of it.
  /// What C++ lambdas have captured, and their padding. Whoever finds one keeps it alive for good.
  std::vector<Extent> closures{};
  bool is_operator = false;
};

struct ExtensionVariables {
  std::vector<Extent> shared;  ///< Global and static ones, and closures.
  std::vector<ThreadLocalBlock> thread_locals;

  /// Returns whether any shared ones were new.
  bool add(const ExtensionVariables& more);
};

/// The extensions that a call runs, with the libraries that they are linked with. Torch's and
/// NVIDIA's are left out, and the others stay loaded from then on.
struct Extensions {
  /// Before the function runs. `loaded` are the libraries of the process. Returns the variables
  /// that it may read, which for an operator are those of all that register operators.
  ExtensionVariables add(const NativeFunction& function, const std::vector<LoadedLibrary>& loaded);

  ExtensionVariables variables;
  /// The libraries and closures that may hide state from a guard, as no user has vouched for them.
  std::vector<LoadedLibrary> untrusted;
  std::vector<Extent> untrusted_closures;
  const char* unseen_function = nullptr;  ///< One that they import, whose calls no stub reports.
  bool has_untrusted_function = false;  ///< One that is no operator, so its arguments are unknown.
};

/// Vouches for the loaded libraries that have this name or path, or lie in this folder. Returns
/// whether there are any.
bool trust_libraries(const std::string& path);

}  // namespace cudagraph_ext::detail
