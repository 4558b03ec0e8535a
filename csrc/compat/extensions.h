#pragma once

#include <unordered_set>
#include <vector>

#include "extent.h"

namespace cudagraph_ext::detail {

/// The global and static variables of the libraries that hold this code, and of those that register
/// operators, which may be any operator's. Torch's, NVIDIA's and the program itself are left out.
/// The libraries stay loaded from then on.
std::vector<Extent> extension_variables(const std::unordered_set<const void*>& code);

}  // namespace cudagraph_ext::detail
