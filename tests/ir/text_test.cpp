#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "../recorded_programs.h"

namespace cudagraph_ext::detail {
namespace {

constexpr const char* kEverything = R"(buffer %0 bytes 512 at 0x1000 outside live_out
buffer %1 bytes 512 at 0x2000 lives 0..2
buffer %2 bytes 8 at 0x50 host live_out
0: aten::f.out(%0 float16[2, 3] strides [1, 4] offset 8, [1, -2], 0.5, none, true, "cuda:0") -> (%1 float32[6]) nodes 0..2 module "a.b" region "r" flops 1e+09 allocates %1 writes 0x9000..0x9100
  | aten::g(out %1 float32[6], [%2 int64[], none]) nodes 0..2
  || aten::h() nodes 1..2
1: () nodes 2..3 opaque reads 0x2000..0x2200
results reads 0x2000..0x2018
node 0 memset uses 0x2000
node 1 kernel blocks 4 threads 128 exclusive urgent
node 2 host opaque
edges 0 -> 1 -> 2
edges 0 -> 2
)";

std::string error_of(std::string_view text) {
  try {
    parse(text);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "no error";
}

TEST(Text, ReadsBackAsItWasWritten) { EXPECT_EQ(to_text(parse(kEverything)), kEverything); }

TEST(Text, OperandsImplyTheirAccessesButForThoseOnTheHost) {
  EXPECT_EQ(parse(kEverything).instructions[0].accesses,
            (std::vector<Access>{{0x1010, 0x1024, Use::Read},
                                 {0x2000, 0x2018, Use::Write},
                                 {0x2000, 0x2200, Use::Allocate},
                                 {0x9000, 0x9100, Use::Write}}));
}

TEST(Text, KeepsEveryScalarExactlyAndAUsersTextAsText) {
  using Limits = std::numeric_limits<double>;
  Program program;
  Instruction& op = program.instructions.emplace_back();
  op.module = "x\" opaque\n1: () nodes 0..0 \\x41 \\n \t\xc3\xa9";
  op.operands = {{2.0},
                 {int64_t{2}},
                 {0.1 + 0.2},
                 {-1e300},
                 {Limits::denorm_min()},
                 {-Limits::infinity()},
                 {std::numeric_limits<int64_t>::min()},
                 {std::string("none")}};
  EXPECT_EQ(parse(to_text(program)), program);

  op.operands = {{-0.0}, {Limits::quiet_NaN()}};
  const auto operands = parse(to_text(program)).instructions[0].operands;
  EXPECT_TRUE(std::signbit(std::get<double>(operands[0].value)));
  EXPECT_TRUE(std::isnan(std::get<double>(operands[1].value)));
}

TEST(Text, AnErrorNamesItsLineAndWhatWasExpected) {
  EXPECT_EQ(error_of("\n0: f(%3 float32[1]) nodes 0..1"),
            "line 2 of a program: expected a buffer that is declared above; found ' float32[1]) "
            "nodes 0..1'");
  for (const char* text :
       {"1: f() nodes 0..1", "0: f(\"open", "0: f() nodes 2..1", "| f() nodes 0..1", "edges 0 -> 1",
        "0: f() nodes 0..1 extra", "0: f() nodes 0..2\nnode 0 kernel",
        "buffer %0 bytes 1 at 0 lives 0..1", "0: f(1 2) nodes 0..1"}) {
    EXPECT_NE(error_of(text), "no error") << text;
  }
}

TEST(Text, TheGuidesExampleIsAProgram) {
  const std::string guide = read_file(CONTRIBUTORS_GUIDE);
  const size_t begin = guide.find("\nbuffer %0") + 1;
  const std::string example = guide.substr(begin, guide.find("```", begin) - begin);
  EXPECT_EQ(to_text(parse(example)), example);
}

using RecordedText = RecordedProgram;
INSTANTIATE_FOR_WORKLOADS(RecordedText);

TEST_P(RecordedText, ReadsBack) { EXPECT_TRUE(to_text(program_) == text_); }

void expect_inside_buffers(const Program& program, const Instruction& op, uint32_t index) {
  const auto check = [&](const View& view) {
    const Buffer& buffer = program.buffers[view.buffer];
    if (view.span_bytes() == 0) return;
    ASSERT_LE(view.offset * view.item_bytes() + view.span_bytes(),
              static_cast<int64_t>(buffer.bytes))
        << index;
    if (buffer.origin != Buffer::Origin::Allocated) return;
    ASSERT_TRUE(buffer.birth <= index && index < buffer.death)
        << "%" << view.buffer << " in " << index;
  };
  for_each_view(op.operands, check);
  for_each_view(op.results, check);
  for (const Instruction& inner : op.inner) {
    ASSERT_TRUE(op.first_node <= inner.first_node && inner.end_node <= op.end_node) << index;
    ASSERT_GT(inner.node_count(), 0U) << index;
    expect_inside_buffers(program, inner, index);
  }
}

TEST_P(RecordedText, HasEveryViewInALiveBufferAndEveryNodeInOneInstruction) {
  uint32_t nodes = 0;
  for (uint32_t i = 0; i < program_.instructions.size(); ++i) {
    const Instruction& op = program_.instructions[i];
    ASSERT_NO_FATAL_FAILURE(expect_inside_buffers(program_, op, i));
    ASSERT_EQ(op.first_node, nodes);
    nodes = op.end_node;
  }
  EXPECT_EQ(nodes, program_.nodes.size());
}

}  // namespace
}  // namespace cudagraph_ext::detail
