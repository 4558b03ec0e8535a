#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "../../wrapper/graphed_options.h"

namespace cudagraph_ext::detail {

/// A format version and "key=value" fields. The type is the same in every version, so that any
/// release can read the version of any file.
using SavedOptions = std::tuple<int64_t, std::vector<std::string>>;

SavedOptions save_options(const GraphedOptions& options);

/// Throws GraphError if the format is newer than this release's, or the fields are damaged.
GraphedOptions restore_options(const SavedOptions& saved);

}  // namespace cudagraph_ext::detail
