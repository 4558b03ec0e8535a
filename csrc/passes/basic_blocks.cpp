#include "basic_blocks.h"

#include "dag.h"

#include <algorithm>

namespace cudagraph_ext::detail {
namespace {

bool movable(const Instruction& op, std::span<const NodeFacts> nodes) {
  return op.understood && op.first_node < op.end_node &&
         std::ranges::all_of(nodes.subspan(op.first_node, op.node_count()), &NodeFacts::understood);
}

}  // namespace

std::vector<BasicBlock> find_basic_blocks(const Program& program, uint32_t longest) {
  std::vector<const Instruction*> tasks;
  std::vector<uint32_t> task_of(program.nodes.size(), kNone);
  for (const Instruction& op : program.instructions) {
    if (!movable(op, program.nodes)) continue;
    std::fill(task_of.begin() + op.first_node, task_of.begin() + op.end_node,
              static_cast<uint32_t>(tasks.size()));
    tasks.push_back(&op);
  }

  // Whether each task continues the one before it.
  std::vector<bool> continues(tasks.size() + 1);
  for (const Edge& edge : program.edges) {
    const uint32_t from = task_of[edge.from];
    const uint32_t to = task_of[edge.to];
    if (from != kNone && to == from + 1 && tasks[from]->end_node == tasks[to]->first_node) {
      continues[to] = true;
    }
  }

  // A library that uses a stream of its own in two operators leaves an edge from one to the other.
  // The chain between them implies it, so only edges that leave a chain cut it.
  std::vector<uint32_t> chain_of(tasks.size());
  for (uint32_t task = 0; task < tasks.size(); ++task) {
    chain_of[task] = continues[task] ? chain_of[task - 1] : task;
  }
  for (const Edge& edge : program.edges) {
    const uint32_t from = task_of[edge.from];
    const uint32_t to = task_of[edge.to];
    if (from != kNone && to != kNone && chain_of[from] == chain_of[to]) continue;
    if (from != kNone) continues[from + 1] = false;
    if (to != kNone) continues[to] = false;
  }

  std::vector<BasicBlock> blocks;
  for (uint32_t task = 0; task < tasks.size(); ++task) {
    if (!continues[task] || blocks.back().size() >= longest) blocks.emplace_back();
    blocks.back().push_back(tasks[task]);
  }
  std::erase_if(blocks, [](const BasicBlock& block) { return block.size() < 2; });
  return blocks;
}

}  // namespace cudagraph_ext::detail
