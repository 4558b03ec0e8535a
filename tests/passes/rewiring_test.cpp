#include <gtest/gtest.h>

#include <optional>
#include <set>

#include "../../csrc/passes/costs.h"
#include "../../csrc/passes/lanes.h"
#include "../../csrc/passes/rewiring.h"
#include "traces.h"

namespace cudagraph_ext::detail::traces {
namespace {

/// These two give nothing where the pass leaves the edges as they were.
std::optional<Program> plan_lanes(const Program& program, const Tuning& tuning = {}) {
  Program planned = assign_lanes(program, tuning);
  return planned.edges == program.edges ? std::nullopt : std::optional(planned);
}

std::optional<Program> plan_scrambled(const Program& program) {
  Program planned = scramble(program);
  return planned.edges == program.edges ? std::nullopt : std::optional(planned);
}

/// Everything that a plan promises, checked for every pair of nodes.
void expect_sound(const Trace& trace, const Program& plan) {
  const Order was(trace.size(), trace.edges);
  const Order now(trace.size(), plan.edges);
  const std::set<Edge> edges(plan.edges.begin(), plan.edges.end());
  ASSERT_EQ(edges.size(), plan.edges.size()) << "an edge is listed twice";

  std::vector<const Instruction*> owner(trace.size());
  std::vector<bool> barrier(trace.size(), true);
  for (const Instruction& op : trace.instructions) {
    bool understood = op.understood;
    for (uint32_t n = op.first_node; n < op.end_node; ++n) understood &= trace.nodes[n].understood;
    for (uint32_t n = op.first_node; n < op.end_node; ++n) {
      owner[n] = &op;
      barrier[n] = !understood;
    }
  }
  for (const Edge& edge : trace.edges) {
    if (owner[edge.from] == owner[edge.to]) {
      ASSERT_TRUE(edges.contains(edge));
    }
  }
  for (uint32_t a = 0; a < trace.size(); ++a) {
    ASSERT_FALSE(now.before(a, a)) << "a cycle through " << a;
    for (uint32_t b = a + 1; b < trace.size(); ++b) {
      const bool must_stay = barrier[a] || barrier[b] || owner[a] == owner[b] ||
                             conflict(*owner[a], *owner[b]) ||
                             (trace.nodes[a].exclusive && trace.nodes[b].exclusive);
      ASSERT_TRUE(!must_stay || !was.before(a, b) || now.before(a, b)) << a << " and " << b;
    }
  }
}

/// Adds forks and joins, and removes some links, as streams do.
void add_streams(Trace& trace, Dice& dice) {
  std::set<Edge> edges;
  for (const Edge& edge : trace.edges) {
    if (!dice.one_in(15)) edges.insert(edge);
    if (dice.one_in(10)) edges.insert({edge.from - dice.below(std::min(edge.to, 8U)), edge.to});
  }
  trace.edges.assign(edges.begin(), edges.end());
}

/// Node 0 feeds `count` branches of one node each, and the last node joins them.
Trace branches(uint32_t count, double microseconds = 10) {
  Trace trace;
  trace.add({allocates(0)});
  std::vector<Access> join{allocates(99)};
  for (uint32_t i = 1; i <= count; ++i) {
    trace.add_slow({reads(0), allocates(i)}, microseconds);
    join.push_back(reads(i));
  }
  trace.add(join);
  return trace;
}

Order planned_order(const Trace& trace) { return {trace.size(), plan_lanes(trace).value().edges}; }

TEST(Rewiring, KeepsConflictsOrderedInFewLanesWithoutCycles) {
  int planned = 0;
  for (uint32_t seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Trace trace = random_trace(dice);
    const Tuning tuning = seed % 2 == 0 ? Tuning{}
                                        : Tuning{.lanes = 2 + dice.below(3),
                                                 .cross_edge_us = 1.0 * dice.below(3),
                                                 .window = 2 + dice.below(20)};
    const auto plan = plan_lanes(trace, tuning);
    if (!plan) continue;
    ++planned;
    ASSERT_NO_FATAL_FAILURE(expect_sound(trace, *plan));
    const size_t width = Order(trace.size(), plan->edges).width();
    ASSERT_GT(width, 1U);
    ASSERT_LE(width, tuning.lanes);
  }
  EXPECT_GT(planned, 400);
}

TEST(Rewiring, ScramblesIntoOneSoundChain) {
  int planned = 0;
  for (uint32_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Trace trace = random_trace(dice);
    const auto plan = plan_scrambled(trace);
    if (!plan) continue;
    ++planned;
    ASSERT_NO_FATAL_FAILURE(expect_sound(trace, *plan));
    ASSERT_EQ(Order(trace.size(), plan->edges).width(), 1U);
  }
  EXPECT_GT(planned, 250);
}

TEST(Rewiring, IsSoundForCapturesFromSeveralStreams) {
  int planned = 0;
  for (uint32_t seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Trace trace = random_trace(dice);
    add_streams(trace, dice);
    for (const auto& plan : {plan_lanes(trace), plan_scrambled(trace)}) {
      if (!plan) continue;
      ++planned;
      ASSERT_NO_FATAL_FAILURE(expect_sound(trace, *plan));
    }
  }
  EXPECT_GT(planned, 700);
}

TEST(Rewiring, IsSoundForLongBlocks) {
  Dice dice(1);
  Trace trace;
  for (int i = 0; i < 300; ++i) trace.add_slow({reads(dice.below(60)), writes(dice.below(60))});
  expect_sound(trace, plan_lanes(trace).value());
  expect_sound(trace, plan_scrambled(trace).value());
}

TEST(Rewiring, ForksAndJoinsBranchesWithNoSpareEdge) {
  const auto edges = plan_lanes(branches(3)).value().edges;
  EXPECT_EQ(std::set(edges.begin(), edges.end()),
            (std::set<Edge>{{0, 1}, {0, 2}, {0, 3}, {1, 4}, {2, 4}, {3, 4}}));
}

TEST(Rewiring, UsesAllFourLanesForManyBranches) {
  EXPECT_EQ(planned_order(branches(12)).width(), 4U);
}

TEST(Rewiring, ScramblingReversesIndependentOperators) {
  const auto edges = plan_scrambled(branches(3)).value().edges;
  EXPECT_EQ(std::set(edges.begin(), edges.end()), (std::set<Edge>{{0, 3}, {3, 2}, {2, 1}, {1, 4}}));
}

TEST(Rewiring, LeavesAChainAndAnEmptyGraphAlone) {
  for (const Trace& trace : {branches(1), Trace{}}) {
    EXPECT_FALSE(plan_lanes(trace));
    EXPECT_FALSE(plan_scrambled(trace));
  }
}

TEST(Rewiring, DoesNotForkForLessThanTheEdgesCost) {
  const Trace trace = branches(2, 0);
  EXPECT_FALSE(plan_lanes(trace, {.cross_edge_us = 1.0}));
  EXPECT_TRUE(plan_lanes(trace, {.cross_edge_us = 0.1}));
}

TEST(Rewiring, ForksForLongBranchesOfShortOperators) {
  Trace trace;
  for (const uintptr_t block : {0, 0, 0, 1, 1, 1}) trace.add({reads(block), writes(block)});
  const auto edges = plan_lanes(trace).value().edges;
  EXPECT_EQ(std::set(edges.begin(), edges.end()), (std::set<Edge>{{0, 1}, {1, 2}, {3, 4}, {4, 5}}));
}

TEST(Rewiring, AReusedAddressOrdersItsUsersButAViewDoesNot) {
  Trace trace;
  trace.add_slow({reads(0), allocates(1)});
  trace.add({reads(1), writes(2)}, 0);
  trace.add_slow({reads(2), allocates(3)});
  trace.add_slow({allocates(0)});
  const Order order = planned_order(trace);
  EXPECT_TRUE(order.overlap(0, 1));
  EXPECT_TRUE(order.before(0, 2));
}

TEST(Rewiring, WorkOnAStreamOfTheUsersStillOverlaps) {
  Trace trace;
  trace.add({allocates(0)});
  trace.add({reads(0), allocates(1)}).understood = false;
  trace.add_slow({reads(0), allocates(2)});
  trace.add_slow({reads(0), allocates(3)});
  trace.add({reads(1), reads(2), reads(3)});
  trace.edges = {{0, 1}, {0, 2}, {2, 3}, {3, 4}, {1, 4}};
  EXPECT_EQ(planned_order(trace).width(), 3U);
}

TEST(Rewiring, OnlyTheLongestPathIsUrgent) {
  Trace trace = branches(3);
  trace.instructions[2].flops *= 3;
  std::vector<bool> urgent;
  for (const NodeFacts& node : assign_lanes(trace).nodes) urgent.push_back(node.urgent);
  EXPECT_EQ(urgent, (std::vector{true, false, true, false, true}));
}

TEST(Lanes, TheBackwardChainKeepsOneLaneBesideItsWeightGradients) {
  // Each layer has a weight gradient, which nothing waits for, and then an input gradient.
  Dag dag{{}};
  for (uint32_t layer = 0; layer < 20; ++layer) dag.insert(dag.end(), 2, {2 * layer});
  std::vector<double> costs(dag.size(), 5);
  costs.back() = 8;
  const Schedule schedule = pack_lanes(dag, costs, {});
  for (uint32_t task = 0; task < dag.size(); ++task) {
    EXPECT_EQ(schedule.lanes[task] == 0, task % 2 == 0) << task;
  }
  EXPECT_DOUBLE_EQ(schedule.duration, 20 * 5 + 8);
}

TEST(Costs, GrowWithWorkAndWithANarrowGridButNotWithAWorkspace) {
  const auto cost = [](std::vector<Access> accesses, double flops, uint64_t blocks) {
    Instruction op;
    op.accesses = std::move(accesses);
    op.flops = flops;
    const NodeFacts node{.blocks = blocks, .threads_per_block = 256};
    return estimate_cost(op, {&node, 1}, {});
  };
  const Access input{0, 1 << 20};
  const double plain = cost({input}, 1e8, 256);
  EXPECT_GT(cost({input}, 1e9, 256), plain);
  EXPECT_GT(cost({{0, 1 << 22}}, 1e8, 256), plain);
  EXPECT_GT(cost({input}, 1e8, 16), plain);
  EXPECT_EQ(cost({input, input, {1 << 25, 1 << 26, Use::Write}}, 1e8, 256), plain);
}

}  // namespace
}  // namespace cudagraph_ext::detail::traces
