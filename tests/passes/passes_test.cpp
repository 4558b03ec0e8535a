#include <gtest/gtest.h>

#include <bitset>

#include "../../csrc/passes/passes.h"
#include "../../csrc/passes/toggles.h"
#include "../recorded_programs.h"
#include "traces.h"

namespace cudagraph_ext::detail {
namespace {

constexpr const char* kTwoBranches = R"(
  buffer %0 bytes 512 at 0x1000 outside
  buffer %1 bytes 512 at 0x2000 lives 0..3
  buffer %2 bytes 512 at 0x3000 lives 1..3
  0: aten::mm(%0 float32[8, 8], %0 float32[8, 8]) nodes 0..1 flops 9e9 allocates %1
  1: aten::mm(%0 float32[8, 8], %0 float32[8, 8]) nodes 1..2 flops 3e9 allocates %2
  2: aten::add_(inout %1 float32[8, 8], %2 float32[8, 8]) nodes 2..3
  node 0 kernel
  node 1 kernel
  node 2 kernel
  edges 0 -> 1 -> 2)";

std::string nodes_and_edges(const Program& program) {
  return to_text({.nodes = program.nodes, .edges = program.edges});
}

TEST(Passes, LetTwoBranchesOverlapAndRaiseTheLongerOne) {
  EXPECT_EQ(nodes_and_edges(improve(parse(kTwoBranches))), R"(node 0 kernel urgent
node 1 kernel
node 2 kernel urgent
edges 0 -> 2
edges 1 -> 2
)");
}

TEST(Passes, ScrambleThemIntoTheOtherOrder) {
  EXPECT_EQ(improve(parse(kTwoBranches), {.scramble = true}).edges,
            (std::vector<Edge>{{1, 0}, {0, 2}}));
}

constexpr size_t kMostNodes = 4096;
using Ancestors = std::vector<std::bitset<kMostNodes>>;

/// Empty if there is a cycle.
Ancestors ancestors_in(const Program& program) {
  Ancestors ancestors(program.nodes.size());
  std::vector<std::vector<uint32_t>> waiters(ancestors.size());
  std::vector<int> waiting(ancestors.size());
  for (const Edge& edge : program.edges) {
    waiters[edge.from].push_back(edge.to);
    ++waiting[edge.to];
  }
  std::vector<uint32_t> order;
  for (uint32_t node = 0; node < waiting.size(); ++node) {
    if (waiting[node] == 0) order.push_back(node);
  }
  for (size_t i = 0; i < order.size(); ++i) {
    for (const uint32_t waiter : waiters[order[i]]) {
      (ancestors[waiter] |= ancestors[order[i]]).set(order[i]);
      if (--waiting[waiter] == 0) order.push_back(waiter);
    }
  }
  return order.size() == ancestors.size() ? ancestors : Ancestors();
}

using RecordedPasses = RecordedProgram;
INSTANTIATE_FOR_WORKLOADS(RecordedPasses);

TEST_P(RecordedPasses, KeepEveryConflictInOrder) {
  const Ancestors captured = ancestors_in(program_);
  for (const bool scramble : {false, true}) {
    const Program improved = improve(program_, {.scramble = scramble});
    const Ancestors now = ancestors_in(improved);
    ASSERT_FALSE(now.empty());
    for (const Instruction& later : improved.instructions) {
      for (const Instruction* earlier = improved.instructions.data(); earlier != &later;
           ++earlier) {
        if (earlier->node_count() == 0 || later.node_count() == 0) continue;
        const uint32_t last = earlier->end_node - 1;
        if (now[later.first_node][last] || !captured[later.first_node][last]) continue;
        ASSERT_TRUE(earlier->understood && later.understood && !traces::conflict(*earlier, later))
            << "nodes " << last << " and " << later.first_node;
      }
    }
  }
}

TEST_P(RecordedPasses, FindOverlapInAllButAChain) {
  const size_t edges = improve(program_).edges.size();
  EXPECT_EQ(edges > program_.edges.size(), std::string_view(GetParam()) != "mlp") << edges;
}

TEST_P(RecordedPasses, GiveAProgramThatReadsBack) {
  const Program improved = improve(program_);
  EXPECT_TRUE(parse(to_text(improved)) == improved);
}

TEST_P(RecordedPasses, RefuseToStarveTheResultButLetAllDependentsGo) {
  const auto count = static_cast<uint32_t>(program_.nodes.size());
  const auto product =
      std::ranges::find_if(program_.instructions, [](auto& op) { return op.flops > 0; });
  ASSERT_NE(product, program_.instructions.end());
  const std::vector<bool> all(count, true);
  std::vector<bool> mask = all;
  mask[product->first_node] = false;
  EXPECT_TRUE(find_starved_reader(program_, all, mask).value().reader.has_value());

  for (const uint32_t node : dependents(program_, count, std::array{product->first_node}))
    mask[node] = false;
  EXPECT_FALSE(find_starved_reader(program_, all, mask).value().reader.has_value());
}

}  // namespace
}  // namespace cudagraph_ext::detail
