#include "launch_log.h"

#include <cstdio>

#include "../ir/printable.h"

namespace cudagraph_ext::detail {

void log_launch(const std::string& graph, const CapturedGraph& captured,
                const std::vector<bool>& enabled) {
  std::string lines;
  for (uint32_t node = 0; node < captured.size(); ++node) {
    if (!enabled[node] || !captured.is_kernel(node)) continue;
    const Kernel kernel = captured.kernel(node);
    lines += "[cudagraph_ext] graph " + in_quotes(graph) + ": " + captured.describe(node) +
             " grid " + spell(kernel.grid) + " block " + spell(kernel.block) + " shared memory " +
             std::to_string(kernel.shared_memory) + " " + printable(captured.kernel_name(node)) +
             "\n";
  }
  // One write keeps a replay's lines together among threads.
  std::fputs(lines.c_str(), stderr);
}

}  // namespace cudagraph_ext::detail
