#include "prologues.h"

#include <algorithm>
#include <functional>
#include <optional>

namespace cudagraph_ext::detail {
namespace {

bool hits(const std::vector<uintptr_t>& addresses, const Access& access) {
  return std::ranges::any_of(addresses,
                             [&](uintptr_t at) { return access.begin <= at && at < access.end; });
}

void start_inner_at(Instruction& op, uint32_t node) {
  std::erase_if(op.inner, [&](const Instruction& inner) { return inner.end_node <= node; });
  for (Instruction& inner : op.inner) {
    inner.first_node = std::max(inner.first_node, node);
    start_inner_at(inner, node);
  }
}

std::optional<Instruction> find_prologue(const Instruction& op, std::span<const NodeFacts> nodes) {
  const auto main = std::ranges::max_element(op.accesses, {}, [](const Access& access) {
    return access.use == Use::Read ? access.end - access.begin : 0;
  });
  if (main == op.accesses.end()) return std::nullopt;
  Instruction prologue{op.name, op.module, op.region, {}, op.first_node, op.first_node, true, 0};
  for (const NodeFacts& node : nodes) {
    const std::vector<uintptr_t>& addresses = node.addresses;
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
      std::ranges::copy_if(op.accesses, std::back_inserter(prologue.accesses),
                           [&](const Access& it) { return meet(it, hit); });
    }
    ++prologue.end_node;
  }
  tidy(prologue.accesses);
  return prologue.end_node == op.first_node ? std::nullopt : std::optional(prologue);
}

}  // namespace

Program split_prologues(Program program) {
  std::vector<bool> chained(program.nodes.size() + 1, true);
  for (const Edge& edge : program.edges) {
    if (edge.to != edge.from + 1) chained[edge.from] = chained[edge.to] = false;
  }
  std::vector<Instruction> split;
  std::vector<uint32_t> new_index;
  for (Instruction& op : program.instructions) {
    new_index.push_back(static_cast<uint32_t>(split.size()));
    const bool splits = op.understood && op.node_count() > 1 &&
                        std::all_of(chained.begin() + op.first_node, chained.begin() + op.end_node,
                                    std::identity());
    if (auto prologue = splits ? find_prologue(op, program.nodes_of(op)) : std::nullopt) {
      op.first_node = prologue->end_node;
      start_inner_at(op, op.first_node);
      split.push_back(*std::move(prologue));
    }
    split.push_back(std::move(op));
  }
  new_index.push_back(static_cast<uint32_t>(split.size()));
  for (Buffer& buffer : program.buffers) {
    buffer.birth = new_index[buffer.birth];
    buffer.death = new_index[buffer.death];
  }
  program.instructions = std::move(split);
  return program;
}

}  // namespace cudagraph_ext::detail
