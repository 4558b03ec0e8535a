#include "fusion.h"

#include <algorithm>
#include <numeric>

#include "../dag.h"
#include "../rewiring.h"
#include "clusters.h"
#include "kernel_plan.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

/// Torch's kernels are as good as ours where they stream through memory, or reduce a row.
bool gains_alone(const Primitive& primitive, const NodeFacts& node) {
  const View& result = primitive.writes[0].view;
  const auto streams = [&](const View& view) {
    return view.sizes == result.sizes && is_dense(view) &&
           memory_order(view) == memory_order(result);
  };
  return primitive.node_count > 1 || primitive.window > 1 || node.kind != "kernel" ||
         (!primitive.rows && primitive.window == 0 &&
          !(is_dense(result) && std::ranges::all_of(primitive.reads, streams)));
}

std::optional<Group> plan_group(const Opened& opened, std::span<const uint32_t> members,
                                const Tuning& tuning) {
  std::vector<const Primitive*> primitives;
  std::vector<View> needed;
  std::vector<uint32_t> nodes;
  for (const uint32_t member : members) {
    const std::optional<Primitive>& primitive = opened.pieces[member].primitive;
    if (!primitive) return std::nullopt;
    primitives.push_back(&*primitive);
    for (const Write& write : primitive->writes) {
      const auto users = opened.users(member, write.view);
      if (!users || !std::ranges::includes(members, *users)) needed.push_back(write.view);
    }
    const Instruction& op = opened.program.instructions[member];
    for (uint32_t node = op.first_node; node < op.end_node; ++node) nodes.push_back(node);
  }
  if (members.size() == 1 && !gains_alone(*primitives[0], opened.program.nodes[nodes[0]])) {
    return std::nullopt;
  }
  auto kernel = plan_kernel(primitives, needed, opened.program.buffers, tuning);
  if (!kernel) return std::nullopt;
  return Group{std::move(nodes), *std::move(kernel)};
}

/// Where one kernel cannot do it all, the first takes as much as it can.
void add_groups(const Opened& opened, std::span<const uint32_t> cluster, const Tuning& tuning,
                std::vector<Group>& groups) {
  while (!cluster.empty()) {
    size_t count = cluster.size();
    std::optional<Group> group;
    while (!(group = plan_group(opened, cluster.first(count), tuning)) && count > 1) --count;
    if (group) groups.push_back(*std::move(group));
    cluster = cluster.subspan(count);
  }
}

/// Gives a program these instructions, and numbers the nodes in their order. The nodes of an
/// instruction for which `merged` has one become that one.
Program renumber(Program program, std::vector<Instruction> instructions,
                 const std::vector<std::optional<NodeFacts>>& merged) {
  std::vector<uint32_t> numbers(program.nodes.size());
  std::vector<NodeFacts> nodes;
  for (size_t i = 0; i < instructions.size(); ++i) {
    Instruction& op = instructions[i];
    const auto first = static_cast<uint32_t>(nodes.size());
    for (uint32_t node = op.first_node; node < op.end_node; ++node) {
      numbers[node] = merged[i] ? first : nodes.size();
      if (!merged[i]) nodes.push_back(std::move(program.nodes[node]));
    }
    if (const auto& one = merged[i]) nodes.push_back(*one);
    op.first_node = first;
    op.end_node = nodes.size();
  }
  std::vector<Edge> edges;
  for (const auto& [from, to] : program.edges) {
    if (numbers[from] != numbers[to]) edges.push_back({numbers[from], numbers[to]});
  }
  std::ranges::sort(edges);
  edges.erase(std::ranges::unique(edges).begin(), edges.end());
  // Lives and stops were counted in the old order, and no later pass needs them.
  return {.instructions = std::move(instructions), .nodes = std::move(nodes), .edges = edges};
}

}  // namespace

Grouping find_groups(Program program, const Tuning& tuning) {
  for (uint32_t node = 0; node < program.nodes.size(); ++node)
    program.nodes[node].captured = {node};
  Opened opened = open_primitives(std::move(program));
  const std::vector<Instruction>& pieces = opened.program.instructions;
  std::vector<Instruction> reordered = pieces;
  std::vector<BasicBlock> blocks = find_basic_blocks(opened.program, tuning.window);
  std::vector<Group> groups;
  for (BasicBlock& block : blocks) {
    auto place = reordered.begin() + (block.front() - pieces.data());
    const std::vector<Cluster> clusters = find_clusters(opened, block);
    block.clear();
    for (const Cluster& cluster : clusters) {
      add_groups(opened, cluster, tuning, groups);
      for (const uint32_t member : cluster) *place++ = *block.emplace_back(&pieces[member]);
    }
  }
  opened.program.edges = chain(opened.program, blocks);
  const std::vector<std::optional<NodeFacts>> none(reordered.size());
  return {renumber(std::move(opened.program), std::move(reordered), none), std::move(groups)};
}

Program fuse(Program program, std::span<const Group* const> groups) {
  if (groups.empty()) return program;
  std::vector<const Group*> group_of(program.nodes.size());
  for (const Group* group : groups) {
    for (const uint32_t node : group->nodes) group_of[node] = group;
  }
  std::vector<Instruction> instructions;
  std::vector<std::optional<NodeFacts>> merged;
  for (Instruction& op : program.instructions) {
    const uint32_t captured = program.nodes[op.first_node].captured[0];
    const Group* group = group_of[captured];
    if (group == nullptr) {
      instructions.push_back(std::move(op));
      merged.emplace_back();
    } else if (captured == group->nodes[0]) {
      const FusedKernel& kernel = group->kernel;
      instructions.push_back({kernel.name, op.module, op.region, kernel.accesses, op.first_node,
                              op.first_node + static_cast<uint32_t>(group->nodes.size())});
      merged.emplace_back(NodeFacts{
          .blocks = kernel.blocks, .threads_per_block = kernel.threads, .captured = group->nodes});
    }
  }
  return renumber(std::move(program), std::move(instructions), merged);
}

}  // namespace cudagraph_ext::detail
