#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <set>

#include "../../csrc/policy/cache_policy.h"
#include "../../csrc/policy/contest.h"
#include "../../csrc/policy/sizes.h"
#include "../dice.h"
#include "../recorded_programs.h"

namespace cudagraph_ext::detail {
namespace {

/// Plays the wrapper's part for one signature, whose calls behave as the public fields say.
class Calls {
 public:
  explicit Calls(Limits limits = {}) : state_{limits} {}

  FallbackKind refusal = FallbackKind::None;  ///< What an observation finds.
  bool guarded = false;
  bool worthwhile = true;
  std::map<Action, int> counts;

  [[nodiscard]] const PolicyState& state() const { return state_; }
  /// The state that the calls read is another from now on.
  void change() { observed_ = captured_ = false, changed_ = true; }

  /// Makes one call, and returns what was done. That is `None` for a replay.
  Action call() {
    ++now_;
    const Action action = captured_ ? send(event::Replayed{}) : choose();
    ++counts[action];
    if (action == Action::Observe || action == Action::ObserveFirst) {
      send(event::Observed{});
      observed_ = refusal == FallbackKind::None;
      if (!observed_) send(event::Refused{refusal, guarded});
      changed_ = false;
    } else if (action == Action::Capture) {
      send(event::Captured{});
      captured_ = true;
    } else if (action == Action::GiveUp) {
      send(event::Refused{FallbackKind::Segments, false});
    } else if (action == Action::FallBack && state_.signature->fallback == FallbackKind::Segments) {
      send(event::Split{now_, worthwhile});
    }
    return action;
  }

  /// The number of calls before the next replay.
  int until_replay(int most) {
    int calls = 0;
    while (calls < most && call() != Action::None) ++calls;
    return calls;
  }

  Action send(const Event& event) {
    const Transition transition = next(state_, event);
    state_ = transition.state;
    return transition.action;
  }

 private:
  Action choose() {
    if (!state_.signature) {
      const auto uses = static_cast<uint32_t>(now_);
      if (const Action action = send(event::Uncached{uses}); action != Action::Admit) return action;
      state_.signature.emplace();
      send(event::Admitted{uses});
    }
    using Observation = event::Missed::Observation;
    event::Missed missed{observed_ ? Observation::Capturable : Observation::None};
    if (const Action action = send(missed); action != Action::CheckGuards) return action;
    ++counts[Action::CheckGuards];
    missed.guards_changed = changed_;
    return send(missed);
  }

  PolicyState state_;
  int64_t now_ = 0;
  bool observed_ = false;
  bool captured_ = false;
  bool changed_ = false;
};

int observations(Calls& calls) {
  return calls.counts[Action::Observe] + calls.counts[Action::ObserveFirst];
}

Limits random_limits(Dice& dice) {
  return {.warmup = 1 + dice.below(40), .strict = dice.one_in(4), .is_segment = dice.one_in(2)};
}

TEST(CachePolicy, ATidyCallIsMonitoredObservedCapturedAndReplayed) {
  Calls calls;
  for (const Action action : {Action::Monitor, Action::Observe, Action::Capture, Action::None}) {
    EXPECT_EQ(calls.call(), action);
  }
}

TEST(CachePolicy, ExactlyTheWarmUpRunsEagerlyWithOneObservation) {
  for (int warmup = 1; warmup < 50; ++warmup) {
    Calls calls({.warmup = warmup});
    EXPECT_EQ(calls.until_replay(100), warmup + 1);
    EXPECT_EQ(observations(calls), 1);
  }
}

TEST(CachePolicy, AFrozenWrapperNeverObservesOrCaptures) {
  Dice dice(0);
  for (int round = 0; round < 200; ++round) {
    Calls calls(random_limits(dice));
    calls.refusal = static_cast<FallbackKind>(dice.below(4));
    calls.guarded = dice.one_in(2);
    for (uint32_t i = dice.below(400); i > 0; --i) calls.call();
    PolicyState frozen = calls.state();
    frozen.limits.may_capture = false;
    for (uint32_t i = 1; i < 2000; ++i) {
      const auto observation = static_cast<event::Missed::Observation>(dice.below(4));
      const auto [state, action] =
          next(frozen, frozen.signature ? Event(event::Missed{observation}) : event::Uncached{i});
      ASSERT_TRUE(action == Action::RunEagerly || action == Action::FallBack) << round;
      frozen = state;
    }
  }
}

TEST(CachePolicy, HoweverOftenTheStateChangesFewCallsAreObservedInVain) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    Calls calls(random_limits(dice));
    calls.guarded = dice.one_in(2);
    const uint32_t calm = 1 + dice.below(12);
    for (int i = 0; i < 20'000; ++i) {
      if (dice.one_in(calm)) {
        calls.change();
        calls.refusal = dice.one_in(4) ? FallbackKind::Segments : FallbackKind::None;
      }
      calls.call();
      ASSERT_GE(calls.state().signature.value_or(SignatureHistory()).debt, 0);
    }
    // Eight replays pay for one observation.
    ASSERT_LE(observations(calls), 40 + calls.counts[Action::None] / 8) << seed;
  }
}

TEST(CachePolicy, ARefusalIsTriedAgainEverMoreRarelyButNeverForgotten) {
  Calls calls;
  calls.refusal = FallbackKind::Segments;
  for (int i = 0; i < 10'000; ++i) calls.call();
  EXPECT_EQ(observations(calls), 6);
  calls.refusal = FallbackKind::None;
  EXPECT_LT(calls.until_replay(20'000), 20'000);
}

TEST(CachePolicy, AChangeOfWhatARefusedCallReadIsSoonNoticedByRareChecks) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    Calls calls({.is_segment = dice.one_in(2)});
    calls.refusal = FallbackKind::Segments;
    calls.guarded = true;
    calls.worthwhile = dice.one_in(2);
    for (uint32_t i = 2 + dice.below(10'000); i > 0; --i) calls.call();
    EXPECT_LT(calls.counts[Action::CheckGuards], 400) << seed;
    calls.refusal = FallbackKind::None;
    calls.change();
    EXPECT_LT(calls.until_replay(1000), 140) << seed;
  }
}

TEST(CachePolicy, ATargetWithNothingToReplayIsSeldomSplit) {
  Calls calls;
  calls.refusal = FallbackKind::Segments;
  calls.worthwhile = false;
  for (int i = 0; i < 10'000; ++i) calls.call();
  EXPECT_LT(calls.counts[Action::FallBack], 500);
}

TEST(CachePolicy, EndlessNewShapesAreProbedTwiceAndThenSplit) {
  for (const bool strict : {false, true}) {
    Calls calls({.strict = strict});
    std::map<Action, int> counts;
    for (int i = 0; i < 1000; ++i) {
      const Action action = calls.send(event::Uncached{1});
      ++counts[action];
      if (action == Action::Observe) calls.send(event::Refused{});
    }
    EXPECT_EQ(counts[Action::Observe], strict ? 0 : 2);
    EXPECT_EQ(counts[Action::RunSegments], strict ? 0 : 994);
    EXPECT_EQ(calls.send(event::Uncached{17}), Action::Admit);
  }
}

TEST(CachePolicy, StateThatGrowsForEverGoesToSegmentsUntilASizeComesBack) {
  const auto after_new_sizes = [](int count, bool has_stores, uint32_t uses) {
    Calls calls;
    for (int i = 0; i < count; ++i) calls.send(event::Uncached{1, has_stores});
    return calls.send(event::Uncached{uses, has_stores});
  };
  EXPECT_NE(after_new_sizes(200, true, 1), Action::RunSegments);
  EXPECT_EQ(after_new_sizes(300, true, 1), Action::RunSegments);
  EXPECT_NE(after_new_sizes(300, false, 1), Action::RunSegments);
  EXPECT_EQ(after_new_sizes(300, true, 2), Action::Admit);
}

TEST(CachePolicy, ACallThatFailsTheChecksOfFourPathsGetsNoFifth) {
  Calls calls;
  ASSERT_EQ(calls.until_replay(100), 3);
  event::Missed call{.observation = event::Missed::Observation::Capturable, .failed_paths = 3};
  EXPECT_EQ(calls.send(call), Action::Capture);
  call.failed_paths = 4;
  EXPECT_EQ(calls.send(call), Action::GiveUp);
}

/// Calls whose reads find `path(call)`. Gives the first of four replays in a row, or of the
/// give-up.
std::pair<Action, int> follow_paths(const std::function<int(int)>& path) {
  Calls calls;
  calls.call();
  calls.call();
  constexpr int kNone = -1;
  int observed = path(1);
  std::set<int> captured;
  for (int call = 2, replays = 0; call < 100; ++call) {
    if (captured.contains(path(call))) {
      calls.send(event::Replayed{});
      if (++replays == 4) return {Action::None, call - 3};
      continue;
    }
    replays = 0;
    using Observation = event::Missed::Observation;
    const Action action = calls.send(event::Missed{
        .observation = observed != kNone ? Observation::Capturable : Observation::None,
        .failed_paths = captured.size()});
    if (action == Action::RunEagerly) continue;
    if (action == Action::Observe) {
      calls.send(event::Observed{});
      observed = path(call);
    } else if (action != Action::Capture) {
      return {action, call};
    } else if (observed == path(call)) {
      calls.send(event::Captured{});
      captured.insert(path(call));
      observed = kNone;
    } else if (calls.send(event::Diverged{}) == Action::Forget) {
      observed = kNone;
    }
  }
  return {Action::RunEagerly, 100};
}

TEST(CachePolicy, PathsThatTakeTurnsAreAllCaptured) {
  for (const int paths : {2, 3, 4}) {
    const auto [action, call] = follow_paths([&](int it) { return it % paths; });
    EXPECT_EQ(action, Action::None) << paths;
    EXPECT_LE(call, 8 * paths) << paths;
  }
}

TEST(CachePolicy, APathThatIsGoneIsNotAwaitedAndEndlessPathsAreSoonGivenUp) {
  EXPECT_EQ(follow_paths([](int call) { return call < 2 ? 0 : 1; }), std::pair(Action::None, 5));
  EXPECT_EQ(follow_paths([](int call) { return call; }), std::pair(Action::GiveUp, 9));
}

TEST(CachePolicy, InACrowdASignatureMustComeMoreOften) {
  Calls calls({.max_graphs = 32});
  EXPECT_EQ(calls.send(event::Uncached{2}), Action::Admit);
  for (int i = 0; i < 100; ++i) calls.send(event::Uncached{1});
  EXPECT_EQ(calls.send(event::Uncached{4}), Action::RunEagerly);
  EXPECT_EQ(calls.send(event::Uncached{5}), Action::Admit);
}

TEST(CachePolicy, AFruitlessSegmentRestsUnlessItHasEverReplayed) {
  Calls calls({.is_segment = true});
  calls.send(event::Split{100, false});
  EXPECT_EQ(calls.send(event::Offered{163}), Action::None);
  EXPECT_EQ(calls.send(event::Offered{164}), Action::Intercept);
  calls.until_replay(10);
  EXPECT_EQ(calls.send(event::Offered{101}), Action::Intercept);
}

TEST(CachePolicy, AListOfSegmentsServesSixteenCalls) {
  Calls calls;
  int listings = 0;
  for (int64_t now = 0; now < 160; ++now)
    listings += calls.send(event::Splitting{now}) == Action::ListSegments ? 1 : 0;
  EXPECT_EQ(listings, 10);
}

TEST(Contest, GivesBothFormsTheirLaunchesAndKeepsTheNewOnlyForAGain) {
  Contest contest;
  int plain = 0;
  for (int i = 0; i < 100; ++i) plain += contest.next() == Contest::Form::Old ? 1 : 0;
  EXPECT_EQ(plain, 6);
  EXPECT_EQ(Contest::winner({6, 980}, {6, 1000}), Contest::Form::New);
  EXPECT_EQ(Contest::winner({6, 995, 5}, {6, 1000}), Contest::Form::Old);
  EXPECT_EQ(Contest::winner({6, 2000, 5}, {5, 1000}), Contest::Form::New);
}

TEST(Contest, GoesOnWhileTheNewFormsTimeMayBeAnotherProgramsDoing) {
  EXPECT_FALSE(Contest::is_decided({20, 3000, 1}, {6, 1000}));
  EXPECT_EQ(Contest::winner({20, 3000, 1}, {6, 1000}), Contest::Form::New);
  EXPECT_FALSE(Contest::is_decided({20, 3000, 19}, {6, 1000}));
  EXPECT_FALSE(Contest::is_decided({20, 1100, 1}, {6, 1000}));
  EXPECT_TRUE(Contest::is_decided({21, 700, 0}, {6, 1000}));
  EXPECT_EQ(Contest::winner({256, 3000, 1}, {6, 1000}), Contest::Form::Old);
}

using RecordedPolicy = RecordedProgram;
INSTANTIATE_FOR_WORKLOADS(RecordedPolicy);

/// The size of the instructions that `chosen` accepts, as a segment whose result is the program's.
CallSize size_of(const Program& program, const std::function<bool(const Instruction&)>& chosen) {
  CallSize size;
  for (const Instruction& op : program.instructions) {
    if (!chosen(op)) continue;
    size.launches += op.node_count() > 0 ? 1 : 0;
    size.allocations += std::ranges::count(op.accesses, Use::Allocate, &Access::use);
  }
  for (const Access& result : program.results) size.copied_bytes += result.end - result.begin;
  return size;
}

TEST_P(RecordedPolicy, ReplaysTheWholeAsASegmentAndLeavesItsFirstProductAlone) {
  Calls whole({.is_segment = true});
  whole.refusal = weigh_segment(size_of(program_, [](const Instruction&) { return true; }));
  EXPECT_EQ(whole.until_replay(100), 3);

  const Instruction& product =
      *std::ranges::find_if(program_.instructions, [](auto& op) { return op.flops > 0; });
  Calls part({.is_segment = true});
  part.refusal =
      weigh_segment(size_of(program_, [&](const Instruction& op) { return &op == &product; }));
  EXPECT_EQ(part.until_replay(1000), 1000);
  EXPECT_EQ(observations(part), 1);
  EXPECT_EQ(part.send(event::Offered{1000}), Action::None);
}

TEST_P(RecordedPolicy, EmptiesTorchsCacheOnlyOnADeviceThatIsNearlyFull) {
  const auto bytes =
      static_cast<int64_t>(std::ranges::max(program_.buffers, {}, &Buffer::bytes).bytes);
  EXPECT_TRUE(must_empty_cache(bytes, bytes));
  EXPECT_FALSE(must_empty_cache(bytes, int64_t{4} << 30));
}

}  // namespace
}  // namespace cudagraph_ext::detail
