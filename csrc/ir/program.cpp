#include "program.h"

#include <algorithm>

#include "words.h"

namespace cudagraph_ext::detail {
namespace {

void add_accesses(const Instruction& instruction, std::span<const Buffer> buffers,
                  std::vector<Access>& accesses) {
  for_each_view(instruction.operands, [&](const View& view) {
    const Buffer& buffer = buffers[view.buffer];
    const uintptr_t begin = buffer.address + view.offset * view.item_bytes();
    const uintptr_t end = begin + view.span_bytes();
    if (buffer.origin == Buffer::Origin::Host || begin == end) return;
    if (view.effect != Effect::Overwrites) accesses.push_back({begin, end, Use::Read});
    if (view.effect != Effect::Reads) accesses.push_back({begin, end, Use::Write});
  });
  for (const Instruction& inner : instruction.inner) add_accesses(inner, buffers, accesses);
}

}  // namespace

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

uint64_t peak_bytes(const Program& program) {
  std::vector<int64_t> growth(program.instructions.size() + 1);
  for (const Buffer& buffer : program.buffers) {
    if (buffer.origin != Buffer::Origin::Allocated) continue;
    growth.at(buffer.birth) += static_cast<int64_t>(buffer.bytes);
    growth.at(buffer.death) -= static_cast<int64_t>(buffer.bytes);
  }
  int64_t bytes = 0;
  int64_t peak = 0;
  for (const int64_t change : growth) peak = std::max(peak, bytes += change);
  return peak;
}

}  // namespace cudagraph_ext::detail
