#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>

#include "../../csrc/policy/sizes.h"
#include "../../csrc/policy/trims.h"

namespace cudagraph_ext::detail {
namespace {

TEST(Ladder, WastesAtMostAQuarterWithFewRungs) {
  std::set<int64_t> rungs;
  for (int64_t size = 1; size <= 4096; ++size) {
    const int64_t padded = padded_size(size, {}).value();
    ASSERT_GE(padded, size);
    ASSERT_LE(4 * (padded - size), padded) << size;
    ASSERT_EQ(padded_size(padded, {}), padded);
    rungs.insert(padded);
  }
  EXPECT_LE(rungs.size(), 3 * 12);
}

TEST(Ladder, GivenSizesEndWithTheLast) {
  const std::array<int64_t, 2> sizes{8, 20};
  EXPECT_EQ(padded_size(8, sizes), 8);
  EXPECT_EQ(padded_size(9, sizes), 20);
  EXPECT_EQ(padded_size(21, sizes), std::nullopt);
}

PaddedSizes one_pad(int64_t given, int64_t padded) { return {{given}, {padded}, 1}; }

/// Compares one call of a target whose one result has the shape that `shape_for` gives.
bool teach(Trims& trims, int64_t given, int64_t padded, Sizes (*shape_for)(int64_t)) {
  trims.compared(one_pad(given, padded));
  return trims.learn({given}, {shape_for(given)}) && trims.learn({padded}, {shape_for(padded)});
}

TEST(Trims, TellADimensionThatFollowsTheSizeFromOneThatEqualsItByChance) {
  Trims trims;
  EXPECT_FALSE(trims.covers(one_pad(13, 16)));
  ASSERT_TRUE(teach(trims, 13, 16, [](int64_t n) { return Sizes{n, 16, n - 1}; }));
  const PaddedSizes call = one_pad(35, 40);
  ASSERT_TRUE(trims.covers(call));
  EXPECT_EQ(trims.excess(call, 0, 0), 5);
  EXPECT_EQ(trims.excess(call, 0, 1), 0);
  EXPECT_EQ(trims.excess(call, 0, 2), 5);
}

TEST(Trims, ExplainNeitherAMultipleNorAHalfNorAnotherRank) {
  for (const auto shape_for : std::to_array<Sizes (*)(int64_t)>(
           {[](int64_t n) { return Sizes{2 * n}; }, [](int64_t n) { return Sizes{n / 2}; },
            [](int64_t n) { return Sizes(n / 8, 1); }})) {
    Trims trims;
    EXPECT_FALSE(teach(trims, 13, 16, shape_for));
  }
}

TEST(Trims, AskAgainForFarMorePaddingThanWasCompared) {
  Trims trims;
  ASSERT_TRUE(teach(trims, 31, 32, [](int64_t n) { return Sizes{n}; }));
  EXPECT_TRUE(trims.covers(one_pad(62, 64)));
  EXPECT_FALSE(trims.covers(one_pad(49, 64)));
}

TEST(Trims, AskAgainBelowADimensionThatMayBeCapped) {
  Trims trims;
  ASSERT_TRUE(teach(trims, 24, 32, [](int64_t n) { return Sizes{std::min<int64_t>(n, 4)}; }));
  EXPECT_TRUE(trims.covers(one_pad(7, 8)));
  EXPECT_FALSE(trims.covers(one_pad(3, 4)));
}

TEST(Trims, AskAgainWhileTwoPadsCouldExplainADimension) {
  Trims trims;
  ASSERT_TRUE(trims.learn({7, 7}, {{7}}) && trims.learn({8, 8}, {{8}}));
  trims.compared({{7, 7}, {8, 8}, 2});
  const PaddedSizes call{{14, 15}, {16, 16}, 2};
  EXPECT_FALSE(trims.covers(call));
  ASSERT_TRUE(trims.learn({14, 15}, {{15}}));
  ASSERT_TRUE(trims.covers(call));
  EXPECT_EQ(trims.excess(call, 0, 0), 1);
}

}  // namespace
}  // namespace cudagraph_ext::detail
