#pragma once

#include <string>
#include <vector>

#include "captured_graph.h"

namespace cudagraph_ext::detail {

/// Writes a line to standard error for each enabled kernel of a replay.
void log_launch(const std::string& graph, const CapturedGraph& captured,
                const std::vector<bool>& enabled);

}  // namespace cudagraph_ext::detail
