#include <gtest/gtest.h>

#include "../../csrc/passes/preludes.h"

namespace cudagraph_ext::detail {
namespace {

constexpr Access kInput{1000, 2000, Use::Read};
constexpr Access kWeights{100, 110, Use::Read};
constexpr Access kScratch{200, 210, Use::Allocate};
constexpr Access kOutput{3000, 4000, Use::Allocate};

Operator three_nodes() {
  return {"op", "", "", {kWeights, kScratch, kInput, kOutput}, 5, 8, true, 0};
}

using Leading = std::vector<std::vector<uintptr_t>>;

TEST(Preludes, TakeTheNodesBeforeTheFirstThatUsesTheMainInput) {
  const Operator prelude =
      find_prelude(three_nodes(), Leading{{100, 205, 7}, {200, 1500}}).value_or(Operator{});
  EXPECT_EQ(prelude.first_node, 5U);
  EXPECT_EQ(prelude.end_node, 6U);
  EXPECT_EQ(prelude.accesses, (std::vector{kWeights, kScratch}));
}

TEST(Preludes, LeaveTheOperatorItsLastNode) {
  EXPECT_EQ(find_prelude(three_nodes(), Leading{{200}, {200}, {200}}).value_or(Operator{}).end_node,
            7U);
}

TEST(Preludes, DoNotTakeANodeThatIsNotSeenToWrite) {
  EXPECT_FALSE(find_prelude(three_nodes(), Leading{{100, 9999}}));
}

}  // namespace
}  // namespace cudagraph_ext::detail
