#include "program.h"

#include <algorithm>

#include "words.h"

namespace cudagraph_ext::detail {
namespace {

void add_accesses(const Instruction& instruction, std::span<const Buffer> buffers,
                  std::vector<Access>& accesses) {
  for_each_view(instruction.operands, [&](const View& view) {
    const auto [begin, end, _] = access_to(view, buffers, Use::Read);
    if (buffers[view.buffer].origin == Buffer::Origin::Host || begin == end) return;
    if (view.effect != Effect::Overwrites) accesses.push_back({begin, end, Use::Read});
    if (view.effect != Effect::Reads) accesses.push_back({begin, end, Use::Write});
  });
  for (const Instruction& inner : instruction.inner) add_accesses(inner, buffers, accesses);
}

}  // namespace

Access access_to(const View& view, std::span<const Buffer> buffers, Use use) {
  const uintptr_t begin = buffers[view.buffer].address + view.offset * view.item_bytes();
  return {begin, begin + view.span_bytes(), use};
}

std::vector<Access> implied_accesses(const Instruction& instruction,
                                     std::span<const Buffer> buffers) {
  std::vector<Access> accesses;
  add_accesses(instruction, buffers, accesses);
  tidy(accesses);
  return accesses;
}

bool moves_storage(const Instruction& instruction) {
  return instruction.node_count() > 0 &&
         (is_one_of(instruction.name, {"aten::resize_", "aten::resize_as_", "aten::set_"}) ||
          std::ranges::any_of(instruction.inner, moves_storage));
}

}  // namespace cudagraph_ext::detail
