#include <gtest/gtest.h>

#include "../../csrc/ir/text.h"
#include "../../csrc/passes/checks.h"

namespace cudagraph_ext::detail {
namespace {

bool ends_constant(const std::string& text) {
  return is_constant(parse("0: aten::arange() nodes 0..1 allocates 100..200\n" + text).instructions,
                     {300, 301});
}

TEST(Checks, AValueThatFollowsFromNoTensorIsConstant) {
  EXPECT_TRUE(ends_constant("1: aten::all() nodes 1..2 reads 100..200 allocates 300..310"));
}

TEST(Checks, AnyOtherValueIsNot) {
  for (const char* text : {
           "1: aten::eq() nodes 1..2 reads 100..200 reads 900..910 allocates 300..310",
           "1: aten::empty() nodes 1..1 allocates 300..310",
           "1: aten::add_() nodes 1..2 reads 100..108 writes 100..108 reads 900..910\n"
           "2: aten::all() nodes 2..3 reads 100..200 allocates 300..310",
           "1: aten::empty() nodes 1..1 allocates 300..310\n"
           "2: aten::copy_() nodes 1..2 reads 100..110 writes 300..310",
           "1: aten::ones() nodes 1..2 allocates 300..310\n"
           "2: aten::exp() nodes 2..3 reads 900..910 allocates 300..310",
       }) {
    EXPECT_FALSE(ends_constant(text)) << text;
  }
}

std::vector<Stop> stops_around(const std::string& between) {
  const Program program = parse(R"(
    buffer %0 bytes 64 at 0x100 outside
    0: aten::item() nodes 0..1
    1: )" + between + R"( nodes 1..2
    2: aten::item() nodes 2..3
    check before 1
    check before 3
    call before 3)");
  EXPECT_EQ(parse(to_text(program)), program);
  return share_waits(program).stops;
}

TEST(Checks, ShareAWaitAcrossArithmetic) {
  EXPECT_EQ(stops_around("aten::mul(%0 float32[4])"),
            (std::vector<Stop>{{Stop::Kind::Check, 3}, {Stop::Kind::Call, 3}}));
}

TEST(Checks, WaitBeforeWorkThatMayFail) {
  for (const char* op : {"aten::embedding(%0 int64[4])", "aten::multinomial(%0 float32[4])"}) {
    EXPECT_EQ(stops_around(op).size(), 3U) << op;
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
