#include "prologues.h"

#include <algorithm>

namespace cudagraph_ext::detail {
namespace {

bool hits(const std::vector<uintptr_t>& addresses, const Access& access) {
  return std::ranges::any_of(addresses,
                             [&](uintptr_t at) { return access.begin <= at && at < access.end; });
}

}  // namespace

std::optional<Instruction> find_prologue(const Instruction& op,
                                         std::span<const std::vector<uintptr_t>> leading) {
  const auto main = std::ranges::max_element(op.accesses, {}, [](const Access& access) {
    return access.use == Use::Read ? access.end - access.begin : 0;
  });
  if (main == op.accesses.end()) return std::nullopt;
  Instruction prologue{op.name, op.module, op.region, {}, op.first_node, op.first_node, true, 0};
  for (const std::vector<uintptr_t>& addresses : leading) {
    const auto written = [&](const Access& it) {
      return it.use != Use::Read && hits(addresses, it);
    };
    if (prologue.end_node + 1 == op.end_node || hits(addresses, *main) ||
        std::ranges::none_of(op.accesses, written)) {
      break;
    }
    // An address stands for every range that holds it, and for every range that meets one of those.
    for (const Access& hit : op.accesses) {
      if (!hits(addresses, hit)) continue;
      std::ranges::copy_if(
          op.accesses, std::back_inserter(prologue.accesses),
          [&](const Access& it) { return it.begin < hit.end && hit.begin < it.end; });
    }
    ++prologue.end_node;
  }
  return prologue.end_node == op.first_node ? std::nullopt : std::optional(prologue);
}

}  // namespace cudagraph_ext::detail
