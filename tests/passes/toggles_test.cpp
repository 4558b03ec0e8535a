#include <gtest/gtest.h>

#include "../../csrc/passes/toggles.h"
#include "traces.h"

namespace cudagraph_ext::detail::traces {
namespace {

using Nodes = std::vector<uint32_t>;

std::vector<bool> without(const Trace& trace, const Nodes& disabled) {
  std::vector<bool> mask(trace.size(), true);
  for (const uint32_t node : disabled) mask[node] = false;
  return mask;
}

std::optional<StarvedReader> disable(Trace trace, const Nodes& nodes,
                                     const std::vector<Access>& results = {}) {
  trace.results = results;
  return find_starved_reader(trace, without(trace, {}), without(trace, nodes));
}

/// a = f(x); a.relu_(); b = g(a); weight.add_(b); c = h(x), in a's memory; d = i(c)
Trace program() {
  Trace trace;
  trace.add({reads(0), allocates(1)});
  trace.add({reads(1), writes(1)});
  trace.add({reads(1), allocates(2)});
  trace.add({reads(2), reads(9), writes(9)});
  trace.add({reads(0), allocates(1)});
  trace.add({reads(1), allocates(3)});
  return trace;
}

TEST(Toggles, NameTheFirstReaderAndItsWriter) {
  EXPECT_EQ(disable(program(), {0}), (StarvedReader{1, 0}));
  EXPECT_EQ(disable(program(), {0, 1}), (StarvedReader{2, 0}));
}

TEST(Toggles, UpdatesInPlaceMayBeDisabled) { EXPECT_FALSE(disable(program(), {1, 3})); }

TEST(Toggles, AReusedAddressIsNotTheOldTensor) { EXPECT_FALSE(disable(program(), {0, 1, 2, 3})); }

TEST(Toggles, AWrappersResultsAreRead) {
  EXPECT_FALSE(disable(program(), {5}));
  EXPECT_EQ(disable(program(), {5}, {reads(3)}), (StarvedReader{std::nullopt, 5}));
}

TEST(Toggles, WhatWasForcedEarlierBlocksNothingElse) {
  const Trace trace = program();
  const auto forced = without(trace, {0});
  EXPECT_FALSE(find_starved_reader(trace, forced, without(trace, {0, 3})));
  EXPECT_EQ(find_starved_reader(trace, forced, without(trace, {0, 4})), (StarvedReader{5, 4}));
}

TEST(Toggles, EnablingAReaderWithoutItsWriterIsFound) {
  const Trace trace = program();
  EXPECT_EQ(find_starved_reader(trace, without(trace, {4, 5}), without(trace, {4})),
            (StarvedReader{5, 4}));
}

TEST(Toggles, AnOperatorsLaterNodesReadItsEarlierOnes) {
  Trace trace;
  trace.add({allocates(1)}, 3);
  EXPECT_EQ(disable(trace, {1}), (StarvedReader{2, 1}));
  EXPECT_FALSE(disable(trace, {1, 2}));
  EXPECT_EQ(dependents(trace, 3, Nodes{1}), (Nodes{1, 2}));
}

TEST(Toggles, FollowSlicesOfAnEmptyTensorAndIgnoreViewsAndUnknownNodes) {
  Trace trace;
  trace.add({{0, 16, Use::Allocate}}, 0);
  trace.add({writes(0)});
  trace.add({writes(1)});
  trace.add({reads(0)}, 0);
  trace.add_node();
  trace.add({reads(1)});
  EXPECT_FALSE(disable(trace, {0}));
  EXPECT_EQ(disable(trace, {1}), (StarvedReader{3, 1}));
}

TEST(Dependents, FollowDataAndNotAddresses) {
  EXPECT_EQ(dependents(program(), 6, Nodes{0}), (Nodes{0, 1, 2, 3}));
  EXPECT_EQ(dependents(program(), 6, Nodes{4}), (Nodes{4, 5}));
}

bool has(const Instruction& op, uintptr_t address, Use use) {
  return std::ranges::any_of(op.accesses, [&](const Access& access) {
    return access.use == use && access.begin <= address && address < access.end;
  });
}

/// Looks back from a read for the allocation, and for a writer since then that is still enabled.
bool starved(const Trace& trace, const std::vector<bool>& enabled, size_t reader,
             uintptr_t address) {
  const Instruction& own = trace.instructions[reader];
  if (!has(own, address, Use::Read) || has(own, address, Use::Allocate)) return false;
  bool had_writer = false;
  for (size_t i = reader; i-- > 0;) {
    const Instruction& op = trace.instructions[i];
    const bool allocated = has(op, address, Use::Allocate);
    if (op.first_node < op.end_node && (allocated || has(op, address, Use::Write))) {
      if (enabled[op.first_node]) return false;
      had_writer = true;
    }
    if (allocated) return had_writer;
  }
  return false;
}

std::optional<uint32_t> first_starved(const Trace& trace, const std::vector<bool>& enabled) {
  for (size_t i = 0; i < trace.instructions.size(); ++i) {
    const Instruction& op = trace.instructions[i];
    if (op.first_node == op.end_node || !enabled[op.first_node]) continue;
    for (uintptr_t address = 0; address < kRandomAddresses; ++address) {
      if (starved(trace, enabled, i, address)) return op.first_node;
    }
  }
  return std::nullopt;
}

TEST(Toggles, AgreeWithBruteForceOnRandomTraces) {
  int refused = 0;
  for (uint32_t seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    const Trace trace = random_trace(dice);
    Nodes disabled;
    for (const Instruction& op : trace.instructions) {
      if (!dice.one_in(6)) continue;
      for (uint32_t node = op.first_node; node < op.end_node; ++node) disabled.push_back(node);
    }
    const auto found = disable(trace, disabled);
    ASSERT_EQ(found ? found->reader : std::nullopt, first_starved(trace, without(trace, disabled)))
        << "seed " << seed;
    refused += found ? 1 : 0;
  }
  EXPECT_GT(refused, 100);
  EXPECT_LT(refused, 400);
}

TEST(Dependents, CanAlwaysBeDisabledTogether) {
  for (uint32_t seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    const Trace trace = random_trace(dice);
    if (trace.size() == 0) continue;
    const Nodes selected{dice.below(trace.size()), dice.below(trace.size())};
    ASSERT_FALSE(disable(trace, dependents(trace, trace.size(), selected))) << seed;
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail::traces
