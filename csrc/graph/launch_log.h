#pragma once

#include <string>
#include <vector>

#include "catalog.h"

namespace cudagraph_ext::detail {

/// Writes a line to standard error for each enabled kernel of a replay.
void log_launch(const std::string& graph, const Catalog& catalog, const std::vector<bool>& enabled);

}  // namespace cudagraph_ext::detail
