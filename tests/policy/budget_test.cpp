#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <vector>

#include "../../csrc/policy/cache_policy.h"
#include "../dice.h"

namespace cudagraph_ext::detail {
namespace {

constexpr int64_t kEager = 3'000'000;
constexpr int64_t kReplay = kEager / 6;

/// Plays the wrapper's part for one family, and adds up the time of its calls.
class Traffic {
 public:
  explicit Traffic(int64_t capture_time = 5 * kEager / 2) : capture_time_(capture_time) {}

  int64_t time = 0;
  int64_t most_uses = 0;
  int observations = 0;

  /// Returns whether the call was replayed.
  bool call(uint32_t shape) {
    Member& member = members_[shape];
    most_uses = std::max<int64_t>(most_uses, ++member.uses);
    if (member.captured) {
      time += kReplay;
      send(member, event::Replayed{kReplay});
      return true;
    }
    using Work = event::Took::Work;
    event::Took took{Work::Eager, kEager};
    const Action action = choose(member);
    if (action == Action::Observe || action == Action::ObserveFirst) {
      ++observations;
      member.observed = true;
      send(member, event::Observed{.capturable = true});
      if (!member.history) member.history.emplace();
      took = {Work::Examination, 2 * kEager};
    } else if (action == Action::Capture) {
      if (!member.observed) send(member, event::Presumed{});
      send(member, event::Captured{});
      member.captured = true;
      took = {Work::Capture, capture_time_};
    }
    time += took.time;
    send(member, took);
    return member.captured;
  }

 private:
  struct Member {
    std::optional<SignatureHistory> history;
    uint32_t uses = 0;
    bool observed = false;
    bool captured = false;
  };

  Action send(Member& member, const Event& event) {
    state_.signature = member.history;
    const Transition transition = next(state_, event);
    state_ = transition.state;
    member.history = state_.signature;
    return transition.action;
  }

  Action choose(Member& member) {
    if (!member.history) {
      const Action action = send(member, event::Uncached{member.uses});
      if (action != Action::Admit) return action;
      member.history.emplace();
      send(member, event::Admitted{member.uses});
    }
    using Observation = event::Missed::Observation;
    const auto others = state_.group.captured ? Observation::Precedent : Observation::None;
    return send(member, event::Missed{member.observed ? Observation::Capturable : others});
  }

  int64_t capture_time_;
  PolicyState state_;
  std::map<uint32_t, Member> members_;
};

TEST(Budget, AMemberIsCapturedInItsThirdCallOrOnCreditInItsSecond) {
  Traffic traffic;
  for (const bool replayed : {false, false, true}) EXPECT_EQ(traffic.call(0), replayed);
  for (const bool replayed : {false, true}) EXPECT_EQ(traffic.call(1), replayed);
  for (const bool replayed : {false, false, true}) EXPECT_EQ(traffic.call(2), replayed);
  for (int i = 0; i < 10; ++i) traffic.call(0);
  for (const bool replayed : {false, true}) EXPECT_EQ(traffic.call(3), replayed);
  EXPECT_EQ(traffic.observations, 1);
}

TEST(Budget, TheEagerTimeFollowsPlainRepeatsAndNeitherFirstCallsNorOutliers) {
  PolicyState state{.group = {.captured = true}};
  const auto took = [&](int64_t time) { state = next(state, event::Took{.time = time}).state; };
  for (const int64_t time : {10 * kEager, kEager, 20 * kEager, 20 * kEager}) took(time);
  EXPECT_EQ(state.group.eager_time, kEager);
  state.signature.emplace();
  for (int i = 1; i <= 100; ++i) took(i % 10 == 0 ? 100 * kEager : 2 * kEager);
  EXPECT_NEAR(state.group.eager_time, 2 * kEager, kEager / 5);
}

TEST(Budget, NoTrafficCostsMoreThanTheAllowanceAndAFortiethOfEager) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    const int64_t capture_time = kEager * (2 + dice.below(20));
    Traffic traffic(capture_time);
    const uint32_t shapes = 1 + dice.below(5000);
    const uint32_t burst = 1 + dice.below(3);
    uint32_t shape = 0;
    for (int64_t calls = 1; calls <= 4000; ++calls) {
      if (calls % burst == 0) shape = dice.below(shapes);
      traffic.call(shape);
      const int64_t allowance = 32 * std::clamp<int64_t>(traffic.most_uses - 2, 1, 6) + 8;
      ASSERT_LE(traffic.time, calls * kEager * 41 / 40 + allowance * capture_time) << seed;
    }
  }
}

TEST(Budget, ThreeHundredShapesThatComeEightTimesPayForTheirGraphs) {
  std::vector<uint32_t> order;
  Dice dice(0);
  for (uint32_t i = 0; i < 2400; ++i) order.insert(order.begin() + dice.below(i + 1), i % 300);
  Traffic traffic;
  for (const uint32_t shape : order) traffic.call(shape);
  EXPECT_LT(traffic.time * 13, 2400 * kEager * 10);
  EXPECT_LT(traffic.observations, 32);
  EXPECT_GT(std::ranges::count_if(order, [&](uint32_t it) { return traffic.call(it); }), 2390);
}

TEST(Budget, TrafficThatMovesIsFollowedWithinTenSightings) {
  Traffic traffic;
  for (const uint32_t first : {0, 1000, 2000}) {
    for (int sighting = 1; sighting <= 10; ++sighting) {
      for (uint32_t shape = first; shape < first + 200; ++shape) {
        ASSERT_TRUE(traffic.call(shape) || sighting < 10) << shape;
      }
    }
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
