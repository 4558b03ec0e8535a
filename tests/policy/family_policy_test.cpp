#include "../../csrc/policy/family_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

namespace cudagraph_ext::detail {
namespace {

TEST(FamilyPolicy, AFamilyVouchesOnceItHasAGraphAndUntilItIsOftenSurprised) {
  EXPECT_FALSE(vouches({}));
  EXPECT_TRUE(vouches({.captures = 1, .surprises = 3}));
  EXPECT_FALSE(vouches({.captures = 1, .surprises = 4}));
  EXPECT_TRUE(vouches({.captures = 100, .surprises = 40}));
  EXPECT_FALSE(vouches({.captures = 100, .wary = true}));
}

TEST(FamilyPolicy, OfStatesThatNeverReturnFewKeepTheirPools) {
  StateLog log;
  std::array<FamilyHistory, 10> families;
  for (FamilyHistory& family : families) EXPECT_FALSE(visit(log, family));
  const auto kept = [&](bool own_pool) {
    return std::ranges::count(families, false,
                              [&](auto& it) { return is_forgotten(log, it, own_pool); });
  };
  EXPECT_EQ(kept(true), 2);
  EXPECT_EQ(kept(false), 10);
  log.calls += 1000;
  EXPECT_EQ(kept(false), 1);
}

TEST(FamilyPolicy, AStateThatHasReturnedIsKeptForLong) {
  StateLog log;
  std::array<FamilyHistory, 24> families;
  for (FamilyHistory& family : families) visit(log, family);
  for (FamilyHistory& family : families) EXPECT_TRUE(visit(log, family));
  EXPECT_FALSE(visit(log, families[1]));
  log.calls += kLongestAbsence;
  EXPECT_FALSE(is_forgotten(log, families[0], true));
  ++log.calls;
  EXPECT_TRUE(is_forgotten(log, families[0], false));
}

}  // namespace
}  // namespace cudagraph_ext::detail
