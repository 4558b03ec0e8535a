#pragma once

#include <string>

namespace cudagraph_ext::detail {

/// Names the operators that this thread, and any backward pass that it starts, runs until the
/// matching `end_region`. Outside a capture they only keep count.
void begin_region(std::string name);
/// Throws GraphError if no region is open.
void end_region();

/// This thread's open regions, joined with dots. The string lives as long as the thread.
const std::string& current_region();

}  // namespace cudagraph_ext::detail
