#include <gtest/gtest.h>

#include "../../csrc/ir/text.h"
#include "../../csrc/passes/prologues.h"

namespace cudagraph_ext::detail {
namespace {

/// One instruction of three nodes, with weights at 100, scratch at 200 and its input at 1000.
Program three_nodes(const std::array<std::string, 3>& uses) {
  std::string text =
      "0: op() nodes 0..3 reads 100..110 allocates 200..210 reads 1000..2000 allocates "
      "3000..4000\n";
  for (size_t i = 0; i < uses.size(); ++i)
    text += "node " + std::to_string(i) + " kernel " + uses[i] + "\n";
  return parse(text + "edges 0 -> 1 -> 2");
}

TEST(Prologues, TakeTheNodesBeforeTheFirstThatUsesTheMainInput) {
  EXPECT_EQ(
      split_prologues(three_nodes({"uses 100 uses 205", "uses 200 uses 1500", ""})).instructions,
      parse(R"(
    0: op() nodes 0..1 reads 100..110 allocates 200..210
    1: op() nodes 1..3 reads 100..110 allocates 200..210 reads 1000..2000 allocates 3000..4000)")
          .instructions);
}

TEST(Prologues, LeaveTheOperatorItsLastNode) {
  EXPECT_EQ(
      split_prologues(three_nodes({"uses 200", "uses 200", "uses 200"})).instructions[0].end_node,
      2U);
}

TEST(Prologues, DoNotTakeANodeThatIsNotSeenToWrite) {
  for (const char* first : {"uses 100", ""}) {
    const Program program = three_nodes({first, "uses 200", ""});
    EXPECT_EQ(split_prologues(program), program);
  }
}

TEST(Prologues, KeepBuffersAndInnerOperatorsInStep) {
  EXPECT_EQ(to_text(split_prologues(parse(R"(
    buffer %0 bytes 512 at 0x1000 outside
    buffer %1 bytes 16 at 0x2000 lives 0..1
    buffer %2 bytes 16 at 0x3000 lives 1..2
    0: sum(%0 float32[128]) nodes 0..2 allocates %1
      | zero_(out %1 float32[4]) nodes 0..1
    1: empty() nodes 2..2 allocates %2
    node 0 memset uses 0x2000
    node 1 kernel
    edges 0 -> 1)"))),
            R"(buffer %0 bytes 512 at 0x1000 outside
buffer %1 bytes 16 at 0x2000 lives 0..2
buffer %2 bytes 16 at 0x3000 lives 2..3
0: sum() nodes 0..1 writes 0x2000..0x2010 allocates %1
1: sum(%0 float32[128]) nodes 1..2 writes 0x2000..0x2010 allocates 0x2000..0x2010
2: empty() nodes 2..2 allocates %2
node 0 memset uses 0x2000
node 1 kernel
edges 0 -> 1
)");
}

}  // namespace
}  // namespace cudagraph_ext::detail
