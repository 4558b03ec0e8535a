#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "../../csrc/policy/popularity.h"

namespace cudagraph_ext::detail {
namespace {

/// A cache that follows the policy, and counts how often one signature displaces another.
struct Cache {
  size_t capacity;
  Popularity popularity{};
  std::vector<uint64_t> residents{};
  int displacements = 0;

  /// Returns whether the signature is resident afterwards.
  bool use(uint64_t hash) {
    const uint32_t count = popularity.count(hash);
    if (std::ranges::find(residents, hash) != residents.end()) return true;
    if (residents.size() < capacity) {
      residents.push_back(hash);
      return true;
    }
    const auto peek = [&](uint64_t resident) { return popularity.peek(resident); };
    uint64_t& least = *std::ranges::min_element(residents, {}, peek);
    if (!displaces(count, peek(least))) return false;
    least = hash;
    ++displacements;
    return true;
  }
};

TEST(Popularity, CountsExactlyAndPeeksWithoutCounting) {
  Popularity popularity;
  for (const uint64_t hash : {uint64_t{0}, uint64_t{7}, ~uint64_t{0}}) {
    EXPECT_EQ(popularity.peek(hash), 0U);
    for (uint32_t use = 1; use <= 50; ++use) {
      EXPECT_EQ(popularity.count(hash), use);
      EXPECT_EQ(popularity.peek(hash), use);
    }
  }
}

TEST(Popularity, AmongEndlessNewSignaturesFirstAndSecondSightingsAreExact) {
  Popularity popularity;
  std::mt19937_64 random(1);
  uint64_t previous = random();
  popularity.count(previous);
  for (int i = 0; i < 100'000; ++i) {
    const uint64_t hash = random();
    ASSERT_EQ(popularity.count(hash), 1U);
    if (i % 50 == 0) {
      ASSERT_EQ(popularity.count(previous), 2U);
    }
    previous = hash;
  }
}

TEST(Popularity, AThousandShapesInTurnNeverLookPopular) {
  Popularity popularity;
  for (uint64_t i = 0; i < 100'000; ++i) ASSERT_LE(popularity.count(i % 1000), 3U);
}

TEST(CachePolicy, EvenUseDisplacesNothing) {
  for (const size_t capacity : {1, 4, 32}) {
    for (const uint64_t more : {1, 8, 40, 200, 1000}) {
      const uint64_t shapes = capacity + more;
      Cache cyclic{capacity};
      Cache uniform{capacity};
      std::mt19937_64 random(shapes);
      for (uint64_t i = 0; i < 30'000; ++i) {
        cyclic.use(i % shapes);
        uniform.use(random() % shapes);
      }
      EXPECT_EQ(cyclic.displacements, 0) << shapes << " shapes in " << capacity;
      EXPECT_EQ(uniform.displacements, 0) << shapes << " shapes in " << capacity;
    }
  }
}

TEST(CachePolicy, ANewHotSignatureGetsInHoweverHotTheResidentsWere) {
  for (const size_t capacity : {1, 2, 32}) {
    for (const uint64_t history : {100, 1'000, 50'000}) {
      Cache cache{capacity};
      for (uint64_t i = 0; i < history; ++i) cache.use(i % capacity);
      int calls = 1;
      while (!cache.use(999) && calls < 1000) ++calls;
      EXPECT_GT(calls, 10);
      EXPECT_LE(calls, 300) << capacity << " residents after " << history << " uses";
    }
  }
}

TEST(CachePolicy, AWholeNewWorkingSetGetsInOnce) {
  Cache cache{16};
  for (uint64_t i = 0; i < 20'000; ++i) cache.use(i % 16 + (i < 10'000 ? 0 : 100));
  EXPECT_EQ(cache.displacements, 16);
  EXPECT_EQ(std::ranges::min(cache.residents), 100U);
}

}  // namespace
}  // namespace cudagraph_ext::detail
