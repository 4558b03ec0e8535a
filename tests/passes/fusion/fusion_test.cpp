#include "../../../csrc/passes/fusion/fusion.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>

#include "../../../csrc/passes/fusion/index.h"
#include "../../../csrc/passes/passes.h"
#include "../../recorded_programs.h"

namespace cudagraph_ext::detail {
namespace {

using Groups = std::vector<std::vector<uint32_t>>;

/// Takes buffers, and instructions of one node each. %n is a float32[8, 8] unless it says
/// otherwise.
Program chain_of(const std::vector<std::string>& buffers, const std::vector<std::string>& calls) {
  std::string text;
  for (size_t i = 0; i < buffers.size(); ++i) {
    text += "buffer %" + std::to_string(i) + " bytes 512 at " + buffers[i] + "\n";
  }
  std::string nodes;
  std::string edges = "edges 0";
  for (size_t i = 0; i < calls.size(); ++i) {
    std::string call = calls[i];
    for (size_t at = call.find('%'); at != std::string::npos; at = call.find('%', at + 1)) {
      if (call[at + 2] != ' ') call.insert(at + 2, " float32[8, 8]");
    }
    const size_t end = call.rfind(')') + 1;
    const std::string own = std::to_string(i);
    const size_t result = call.rfind('%');
    const bool allocates = call.find("out ") == std::string::npos;
    text += own + ": aten::" + call.substr(0, end) + " nodes " + own + ".." +
            std::to_string(i + 1) + call.substr(end) +
            (allocates ? " allocates " + call.substr(result, 2) : "") + "\n";
    nodes += "node " + own + " kernel\n";
    if (i > 0) edges += " -> " + own;
  }
  return parse(text + nodes + edges + "\n");
}

Groups nodes_of_groups(const Grouping& grouping) {
  Groups groups;
  for (const Group& group : grouping.groups) groups.push_back(group.nodes);
  return groups;
}

std::vector<uintptr_t> written_by(const Group& group) {
  std::vector<uintptr_t> addresses;
  for (const Access& access : group.kernel.accesses) {
    if (access.use == Use::Write) addresses.push_back(access.begin);
  }
  return addresses;
}

const std::string kInput = "0x8000 outside live_out";

TEST(Fusion, JoinsAChainAndStoresOnlyWhatIsNeededAfterIt) {
  const Grouping found = find_groups(chain_of({kInput, "0x1000 lives 0..2", "0x1200 lives 1..4",
                                               "0x1400 lives 2..4", "0x1600 lives 3..4 live_out"},
                                              {"sin(%0) -> (%1)", "mul.Tensor(%1, 2.0) -> (%2)",
                                               "tanh(%2) -> (%3)", "mm(%2, %3) -> (%4)"}));
  ASSERT_EQ(nodes_of_groups(found), (Groups{{0, 1, 2}}));
  EXPECT_THAT(written_by(found.groups[0]), testing::ElementsAre(0x1200, 0x1400));
}

TEST(Fusion, StoresWhatAnOpaqueKernelCouldRead) {
  const Grouping found = find_groups(
      chain_of({kInput, "0x1000 lives 0..3", "0x1200 lives 1..3", "0x1400 lives 2..3 live_out"},
               {"sin(%0) -> (%1)", "cos(%1) -> (%2)", "mystery(%0) -> (%3) opaque"}));
  EXPECT_THAT(written_by(found.groups.at(0)), testing::ElementsAre(0x1000, 0x1200));
}

TEST(Fusion, StoresACallStepsArgumentThoughItIsFreedBeforeTheCaptureEnds) {
  Program program = chain_of({kInput, "0x1000 lives 0..2", "0x1200 lives 1..2 live_out"},
                             {"sin(%0) -> (%1)", "cos(%1) -> (%2)"});
  program.results = {{0x1000, 0x1100}};
  EXPECT_THAT(written_by(find_groups(program).groups.at(0)), testing::ElementsAre(0x1000, 0x1200));
}

TEST(Fusion, StoresTheCopyThatAutogradMakesInsideAnOperatorThatWorksInPlace) {
  const Grouping found = find_groups(parse(R"(buffer %0 bytes 512 at 0x8000 outside live_out
buffer %1 bytes 512 at 0x1000 lives 0..1 live_out
0: aten::silu_(inout %0 float32[8]) -> (%0 float32[8]) nodes 0..2 allocates %1
  | aten::copy_(out %1 float32[8], %0 float32[8], false) -> (%1 float32[8]) nodes 0..1
node 0 memcpy
node 1 kernel
edges 0 -> 1
)"));
  ASSERT_EQ(nodes_of_groups(found), (Groups{{0, 1}}));
  EXPECT_THAT(written_by(found.groups[0]), testing::ElementsAre(0x1000, 0x8000));
}

TEST(Fusion, MovesAProductOutOfAGroupsWayUnlessTheGroupNeedsIt) {
  const auto groups_with = [](const std::string& last) {
    return find_groups(chain_of(
        {kInput, "0x1000 lives 0..3", "0x1200 lives 1..3 live_out", "0x1400 lives 2..3 live_out"},
        {"sin(%0) -> (%1)", "mm(%1, %0) -> (%2)", last}));
  };
  const Grouping moved = groups_with("cos(%1) -> (%3)");
  EXPECT_EQ(nodes_of_groups(moved), (Groups{{0, 2}}));
  EXPECT_EQ(moved.program.nodes[2].captured, std::vector<uint32_t>{1});
  EXPECT_EQ(nodes_of_groups(groups_with("mul.Tensor(%1, %2) -> (%3)")), Groups());
}

TEST(Fusion, WritesIntoAnInputsOldBlockOnlyWhereEachThreadKeepsToItsOwnElements) {
  const auto groups_with = [](const std::string& last) {
    return nodes_of_groups(find_groups(
        chain_of({kInput, "0x1000 lives 0..2", "0x1200 lives 1..3", "0x1000 lives 2..3 live_out"},
                 {"mm(%0, %0) -> (%1)", "sin(%1) -> (%2)", last})));
  };
  EXPECT_EQ(groups_with("cos(%2) -> (%3)"), (Groups{{1, 2}}));
  EXPECT_EQ(groups_with("cos(%2 float32[8, 8] strides [1, 8]) -> (%3)"), Groups{{2}});
}

TEST(Fusion, KeepsRegionsApart) {
  const Grouping found =
      find_groups(chain_of({kInput}, {"sin_(inout %0) -> (%0)", "cos_(inout %0) -> (%0)",
                                      "sin_(inout %0) -> (%0) region \"update\"",
                                      "cos_(inout %0) -> (%0) region \"update\""}));
  EXPECT_EQ(nodes_of_groups(found), (Groups{{0, 1}, {2, 3}}));
}

TEST(Fusion, TakesASumOverRowsButNotOverColumns) {
  const auto groups_with = [](const std::string& dim) {
    return nodes_of_groups(
        find_groups(chain_of({kInput, "0x1000 lives 0..2", "0x1200 lives 1..2 live_out"},
                             {"sin(%0) -> (%1)", "sum.dim_IntList(%1, [" + dim +
                                                     "], false, none) -> (%2 float32[8])"})));
  };
  EXPECT_EQ(groups_with("-1"), (Groups{{0, 1}}));
  EXPECT_EQ(groups_with("0"), Groups());
}

TEST(Fusion, LeavesAloneANumberThatIsKeptOnTheHost) {
  EXPECT_EQ(nodes_of_groups(find_groups(chain_of(
                {kInput, "0x9000 host live_out"},
                {"sin_(inout %0) -> (%0)", "mul_.Tensor(inout %0, %1 float32[]) -> (%0)"}))),
            Groups());
}

TEST(Fusion, LeavesAloneANumberThatAnIntegerDtypeDoesNotHold) {
  const auto is_fused = [](const std::string& call) {
    const std::string flip = "neg_(inout %0 uint8[8]) -> (%0 uint8[8])";
    return !find_groups(chain_of({kInput, "0x9000 outside live_out"}, {flip, call})).groups.empty();
  };
  const auto clamp = [](const std::string& bound) {
    return "clamp.out(%0 uint8[8], none, " + bound + ", out %1 float32[8]) -> (%1 float32[8])";
  };
  EXPECT_TRUE(is_fused(clamp("255")));
  for (const char* bound : {"256", "-1", "0.5"}) EXPECT_FALSE(is_fused(clamp(bound))) << bound;
}

TEST(Fusion, DoesNotOverwriteAnIndexThatASpareThreadMayStillCheck) {
  const Grouping found =
      find_groups(chain_of({kInput, "0x9000 outside live_out", "0x1000 lives 1..2 live_out"},
                           {"neg_(inout %0 int64[3]) -> (%0 int64[3])",
                            "index_select(%1 float32[8], 0, %0 int64[3]) -> (%2 float32[3])"}));
  EXPECT_THAT(nodes_of_groups(found), testing::Each(testing::SizeIs(1)));
}

TEST(Fusion, KnowsAnOperatorThatCopiesAStorageToGrowIt) {
  const Instruction grows{.name = "aten::resize_", .end_node = 1};
  EXPECT_TRUE(moves_storage({.name = "aten::add", .end_node = 2, .inner = {grows}}));
  EXPECT_FALSE(moves_storage({.name = "aten::resize_"}));
}

int64_t evaluate(const Indexer& indexer, const Index& index, int64_t thread) {
  int64_t sum = index.constant;
  for (const auto& [digit, factor] : index.terms) {
    const auto& [extent, definition, clamped] = indexer[digit.variable];
    int64_t value = definition ? evaluate(indexer, *definition, thread) : thread;
    if (clamped && (value < 0 || value >= extent)) value = extent - 1;
    sum += value / digit.divisor % digit.extent * factor;
  }
  return sum;
}

TEST(Indices, AgreeWithPlainArithmetic) {
  std::mt19937 dice(0);
  const auto upto = [&](int64_t most) { return static_cast<int64_t>(dice() % most) + 1; };
  for (int round = 0; round < 2000; ++round) {
    Indexer indexer;
    const int64_t threads = upto(200);
    const int64_t thread = upto(threads) - 1;
    Index index = indexer.whole(indexer.add_variable(threads));
    int64_t expected = thread;
    for (int step = 0; step < 5; ++step) {
      const int64_t divisor = upto(12);
      const int64_t factor = dice() % 2 == 0 ? divisor : upto(16);
      const int64_t shift = upto(9) - 1;
      const auto [quotient, remainder] = indexer.divide(index, divisor);
      index = indexer.add(remainder.plus(shift), quotient, factor);
      expected = expected % divisor + shift + expected / divisor * factor;
      ASSERT_EQ(evaluate(indexer, index, thread), expected);
      ASSERT_LE(expected, index.highest());

      const int64_t extent = upto(300);
      const auto [inside, never, test] = indexer.clamp(index.plus(-factor), extent);
      const bool is_inside = expected >= factor && expected - factor < extent;
      const int64_t tested = test ? evaluate(indexer, test->first, thread) : 0;
      ASSERT_EQ(test ? 0 <= tested && tested < test->second : !never, is_inside);
      index = inside;
      const int64_t found = evaluate(indexer, index, thread);
      ASSERT_TRUE(is_inside ? found == expected - factor : 0 <= found && found < extent);
      expected = found;
    }
  }
}

TEST(Indices, LoseTheirDivisionsWhenAReshapeIsUndone) {
  Indexer indexer;
  const Index flat = indexer.add({.constant = 3}, indexer.whole(indexer.add_variable(1000)), 4);
  for (const int64_t divisor : {8, 7, 6}) {
    const auto [quotient, remainder] = indexer.divide(flat, divisor);
    EXPECT_EQ(indexer.add(remainder, quotient, divisor), flat);
  }
}

using FusedWorkload = RecordedProgram;
INSTANTIATE_FOR_WORKLOADS(FusedWorkload);

TEST_P(FusedWorkload, HasEveryCapturedNodeOnceInFarFewer) {
  const std::map<std::string, double> kMostLeft = {
      {"mlp", 1},      {"resnet50", 0.4},        {"inception", 0.35},  {"bert", 0.85},
      {"llama", 0.35}, {"train_resnet18", 0.95}, {"train_bert", 0.92}, {"train_llama", 0.35}};
  const Grouping found = find_groups(program_);
  Choices choices;
  for (const Group& group : found.groups) choices.fused.push_back(&group);
  const Program fused = improve(found.program, choices);
  std::vector<int> seen(program_.nodes.size());
  for (const NodeFacts& node : fused.nodes) {
    for (const uint32_t captured : node.captured) ++seen.at(captured);
  }
  EXPECT_THAT(seen, testing::Each(1));
  EXPECT_LE(fused.nodes.size(), kMostLeft.at(GetParam()) * program_.nodes.size());
}

TEST_P(FusedWorkload, KeepsTheOrderOfAllThatShareMemory) {
  const Program reordered = find_groups(program_).program;
  for (auto later = reordered.instructions.begin(); later != reordered.instructions.end();
       ++later) {
    const auto captured = [&](auto it) { return reordered.nodes[it->first_node].captured[0]; };
    for (auto earlier = reordered.instructions.begin(); earlier != later; ++earlier) {
      if (captured(earlier) < captured(later)) continue;
      for (const Access& one : earlier->accesses) {
        for (const Access& other : later->accesses) {
          ASSERT_TRUE((one.use == Use::Read && other.use == Use::Read) || one.end <= other.begin ||
                      other.end <= one.begin);
        }
      }
    }
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
