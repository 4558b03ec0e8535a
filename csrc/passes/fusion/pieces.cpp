#include "pieces.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "views.h"

namespace cudagraph_ext::detail {
namespace {

struct Found {
  const Instruction* instruction;
  uint32_t first_node;
  Primitive primitive;
};

/// Finds the primitives in the outermost instruction of this number.
struct Finder {
  std::span<const Buffer> buffers;
  uint32_t origin;
  std::vector<Found> found{};

  /// Whether it writes something that outlasts the outermost instruction, and `primitive` does not.
  [[nodiscard]] bool leaves_more(const Instruction& op, const Primitive& primitive) const {
    bool more = false;
    const auto note = [&](const View& view) {
      const Buffer& buffer = buffers[view.buffer];
      const auto is_it = [&](const Write& it) { return it.view.buffer == view.buffer; };
      more |= view.span_bytes() > 0 && (buffer.live_out || buffer.death > origin + 1) &&
              std::ranges::none_of(primitive.writes, is_it);
    };
    for_each_view(op.results, note);
    for_each_view(op.operands, [&](const View& view) {
      if (view.effect != Effect::Reads) note(view);
    });
    return more ||
           std::ranges::any_of(op.inner, [&](auto& it) { return leaves_more(it, primitive); });
  }

  /// Before an operator works in place, autograd may copy the old value for the backward pass. That
  /// happens inside the operator, and is no part of its formula.
  void search(const Instruction& op) {
    std::optional<Primitive> primitive = lift(op, buffers);
    Instruction rest;
    if (primitive) rest = op;
    auto inner = op.inner.begin();
    for (; primitive && inner != op.inner.end() && leaves_more(rest, *primitive); ++inner) {
      search(*inner);
      rest.first_node = inner->end_node;
      rest.inner.erase(rest.inner.begin());
    }
    if (primitive && rest.node_count() > 0 && !leaves_more(rest, *primitive)) {
      primitive->node_count = rest.node_count();
      found.push_back({&op, rest.first_node, *std::move(primitive)});
      return;
    }
    for (; inner != op.inner.end(); ++inner) search(*inner);
  }
};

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

/// A call step's argument is let go just before the capture ends, but a replay hands it over. And a
/// block that was freed as an operator began is not that operator's, which may be given it anew.
void correct_lives(Program& program) {
  for (uint32_t number = 0; number < program.buffers.size(); ++number) {
    Buffer& buffer = program.buffers[number];
    const auto is_in_it = [&](const Access& result) {
      return meet(result, {buffer.address, buffer.address + buffer.bytes});
    };
    buffer.live_out |= buffer.death == program.instructions.size() &&
                       std::ranges::any_of(program.results, is_in_it);
    if (buffer.live_out || buffer.death <= buffer.birth + 1) continue;
    const Instruction& last = program.instructions[buffer.death - 1];
    if (last.understood && !is_given(last, number)) --buffer.death;
  }
}

}  // namespace

Opened open_primitives(Program program) {
  correct_lives(program);
  const std::vector<bool> linked = find_links(program);
  const std::vector<Instruction> captured = std::exchange(program.instructions, {});
  Opened opened{std::move(program)};
  const std::span<const Buffer> buffers = opened.program.buffers;
  for (uint32_t origin = 0; origin < captured.size(); ++origin) {
    const Instruction& op = captured[origin];
    if (op.node_count() == 0) continue;
    Finder finder{buffers, origin};
    if (op.understood && std::all_of(linked.begin() + op.first_node + 1,
                                     linked.begin() + op.end_node, std::identity())) {
      finder.search(op);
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
    for (Found& it : finder.found) {
      add(it.first_node, op.accesses, std::nullopt);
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
