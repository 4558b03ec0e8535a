#include "pieces.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "views.h"

namespace cudagraph_ext::detail {
namespace {

struct Found {
  const Instruction* instruction;
  Primitive primitive;
};

void find_primitives(const Instruction& instruction, std::span<const Buffer> buffers,
                     std::vector<Found>& found) {
  if (auto primitive = lift(instruction, buffers)) {
    found.push_back({&instruction, *std::move(primitive)});
    return;
  }
  for (const Instruction& inner : instruction.inner) find_primitives(inner, buffers, found);
}

/// For each node, whether the only edge between it and its own instruction is from the node before.
std::vector<bool> find_links(const Program& program) {
  std::vector<uint32_t> first_of(program.nodes.size());
  for (const Instruction& op : program.instructions) {
    std::fill(first_of.begin() + op.first_node, first_of.begin() + op.end_node, op.first_node);
  }
  std::vector<bool> linked(program.nodes.size());
  for (const Edge& edge : program.edges) {
    if (edge.to == edge.from + 1) linked[edge.to] = true;
  }
  for (const Edge& edge : program.edges) {
    if (edge.to > edge.from + 1 && edge.from >= first_of[edge.to]) linked[edge.to] = false;
  }
  return linked;
}

/// What a primitive's own nodes touch. Their scratch memory is among the outer operator's blocks.
std::vector<Access> accesses_of(const Found& found, const Instruction& outer,
                                std::span<const Buffer> buffers) {
  std::vector<Access> accesses = implied_accesses(*found.instruction, buffers);
  for (const Write& write : found.primitive.writes) {
    accesses.push_back(access_to(write.view, buffers, Use::Write));
  }
  std::ranges::copy_if(outer.accesses, std::back_inserter(accesses),
                       [](const Access& it) { return it.use == Use::Allocate; });
  tidy(accesses);
  return accesses;
}

bool is_given(const Instruction& op, uint32_t buffer) {
  bool found = false;
  for_each_view(op.operands, [&](const View& view) { found |= view.buffer == buffer; });
  return found || std::ranges::any_of(op.inner, [&](auto& it) { return is_given(it, buffer); });
}

/// A block that was freed as an operator began is not that operator's, which may be given it anew.
void shorten_lives(Program& program) {
  for (uint32_t number = 0; number < program.buffers.size(); ++number) {
    Buffer& buffer = program.buffers[number];
    if (buffer.live_out || buffer.death <= buffer.birth + 1) continue;
    const Instruction& last = program.instructions[buffer.death - 1];
    if (last.understood && !is_given(last, number)) --buffer.death;
  }
}

}  // namespace

Opened open_primitives(Program program) {
  shorten_lives(program);
  const std::vector<bool> linked = find_links(program);
  const std::vector<Instruction> captured = std::exchange(program.instructions, {});
  Opened opened{std::move(program)};
  const std::span<const Buffer> buffers = opened.program.buffers;
  for (uint32_t origin = 0; origin < captured.size(); ++origin) {
    const Instruction& op = captured[origin];
    if (op.node_count() == 0) continue;
    std::vector<Found> found;
    if (op.understood && std::all_of(linked.begin() + op.first_node + 1,
                                     linked.begin() + op.end_node, std::identity())) {
      find_primitives(op, buffers, found);
    }
    uint32_t next = op.first_node;
    const auto add = [&](uint32_t end, std::vector<Access> accesses,
                         std::optional<Primitive> primitive) {
      if (end == next) return;
      const double flops = primitive ? 0 : op.flops * (end - next) / op.node_count();
      opened.program.instructions.push_back({op.name, op.module, op.region, std::move(accesses),
                                             std::exchange(next, end), end, op.understood, flops});
      opened.pieces.push_back({origin, std::move(primitive)});
    };
    for (Found& it : found) {
      add(it.instruction->first_node, op.accesses, std::nullopt);
      std::vector<Access> accesses = accesses_of(it, op, buffers);
      add(it.instruction->end_node, std::move(accesses), std::move(it.primitive));
    }
    add(op.end_node, op.accesses, std::nullopt);
  }
  return opened;
}

// One that only overwrites it counts too: a toggle may take that one away.
std::optional<std::vector<uint32_t>> Opened::users(uint32_t writer, const View& view) const {
  constexpr uint32_t kLongestLife = 1024;
  const Buffer& buffer = program.buffers[view.buffer];
  if (buffer.live_out) return std::nullopt;
  const Access range = access_to(view, program.buffers, Use::Write);
  std::vector<uint32_t> found;
  for (uint32_t next = writer + 1; next < pieces.size() && pieces[next].origin < buffer.death;
       ++next) {
    if (next - writer > kLongestLife) return std::nullopt;
    const Instruction& op = program.instructions[next];
    const auto touches = [&](const Access& it) {
      return (it.use != Use::Allocate || !pieces[next].primitive) && meet(it, range);
    };
    if (!op.understood || std::ranges::any_of(op.accesses, touches)) found.push_back(next);
  }
  return found;
}

}  // namespace cudagraph_ext::detail
