#include <gtest/gtest.h>

#include "../../csrc/passes/prologues.h"

namespace cudagraph_ext::detail {
namespace {

constexpr Access kInput{1000, 2000, Use::Read};
constexpr Access kWeights{100, 110, Use::Read};
constexpr Access kScratch{200, 210, Use::Allocate};
constexpr Access kOutput{3000, 4000, Use::Allocate};

Instruction three_nodes() {
  return {"op", "", "", {kWeights, kScratch, kInput, kOutput}, 5, 8, true, 0};
}

using Leading = std::vector<std::vector<uintptr_t>>;

TEST(Prologues, TakeTheNodesBeforeTheFirstThatUsesTheMainInput) {
  const Instruction prologue =
      find_prologue(three_nodes(), Leading{{100, 205, 7}, {200, 1500}}).value_or(Instruction{});
  EXPECT_EQ(prologue.first_node, 5U);
  EXPECT_EQ(prologue.end_node, 6U);
  EXPECT_EQ(prologue.accesses, (std::vector{kWeights, kScratch}));
}

TEST(Prologues, LeaveTheOperatorItsLastNode) {
  EXPECT_EQ(
      find_prologue(three_nodes(), Leading{{200}, {200}, {200}}).value_or(Instruction{}).end_node,
      7U);
}

TEST(Prologues, DoNotTakeANodeThatIsNotSeenToWrite) {
  EXPECT_FALSE(find_prologue(three_nodes(), Leading{{100, 9999}}));
}

}  // namespace
}  // namespace cudagraph_ext::detail
