#include "launch_log.h"

#include <cstdio>

#include "spelling.h"

namespace cudagraph_ext::detail {

void log_launch(const std::string& graph, const Catalog& catalog,
                const std::vector<bool>& enabled) {
  std::string lines;
  for (uint32_t node = 0; node < catalog.size(); ++node) {
    if (!enabled[node] || !catalog.is_kernel(node)) continue;
    const Kernel kernel = catalog.kernel(node);
    lines += "[cudagraph_ext] graph " + in_quotes(graph) + ": " + catalog.describe(node) +
             " grid " + spell(kernel.grid) + " block " + spell(kernel.block) + " shared memory " +
             std::to_string(kernel.shared_memory) + " " + printable(catalog.kernel_name(node)) +
             "\n";
  }
  // One write keeps a replay's lines together among threads.
  std::fputs(lines.c_str(), stderr);
}

}  // namespace cudagraph_ext::detail
