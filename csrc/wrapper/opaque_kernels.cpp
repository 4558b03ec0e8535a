#include "opaque_kernels.h"

#include <algorithm>
#include <unordered_set>

#include "../driver/kernel.h"

namespace cudagraph_ext::detail {

bool uses_unknown_memory(Tracer& tracer, bool only_if_seen_launched) {
  std::unordered_set<uintptr_t> asked;
  return std::ranges::any_of(tracer.trace().pointers, [&](const KernelPointer& it) {
    return (it.seen_launched || !only_if_seen_launched) && asked.insert(it.address).second &&
           tracer.allocations().find_latest(it.address).bytes() == 0 &&
           tracer.allocations().find_latest(it.address - 1).bytes() == 0 &&
           !tracer.footprint().covers(it.address) &&
           memory_type(pointer(it.address)) != cudaMemoryTypeUnregistered;
  });
}

bool is_opaque(const Recording& recording) {
  size_t understood = 0;
  for (const Instruction& record : recording.operators) {
    if (record.understood) understood += record.end_node - record.first_node;
  }
  return understood != recording.nodes.size();
}

}  // namespace cudagraph_ext::detail
