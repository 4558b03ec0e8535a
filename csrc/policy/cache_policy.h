#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

namespace cudagraph_ext::detail {

// When a wrapper observes, captures, falls back and tries again, as one state machine. A target and
// each of its segments has its own state. It reads no clock: events tell it how long calls took, in
// nanoseconds.

enum class FallbackKind : uint8_t { None, Segments, Eager, TooSmall };

/// What the machine reads and never changes.
struct Limits {
  int64_t warmup = 2;
  std::optional<int64_t> max_graphs{};
  bool strict = false;
  bool is_segment = false;
  bool may_capture = true;
};

/// Of the target or the segment.
struct CallableHistory {
  int64_t signatures_met = 0;
  bool monitored = false;  ///< The frontend has seen which code a call runs.
  bool replayed = false;
  bool too_small = false;
  int64_t rests_until = 0;   ///< Its parent leaves it alone until then.
  int64_t next_listing = 0;  ///< Of its own segments.
  /// Tries at a new graph that were free. The rest need `credit`.
  int64_t attempts = 0;
  bool on_credit = false;  ///< The latest try is not a free one.
  /// What replays have saved, and a share of the eager time, less what those tries have cost.
  int64_t credit = 0;
};

/// Of the signatures that differ only in shapes and numbers.
struct ShapeGroupHistory {
  int novel_streak = 0;
  uint32_t refusals = 0;
  int candidates = 0;  ///< Observations that were fit for capture.
  bool captured = false;
  bool states_return = false;  ///< The model has come back to a state that it had left.
  /// The median, or less. Zero until it is known.
  int64_t eager_time = 0;
};

/// Of a signature that has a place in the cache.
struct SignatureHistory {
  int64_t eager_calls = 0;    ///< Since its last capture.
  int idle_observations = 0;  ///< Since its last replay.
  /// Observations cost; replays pay them back. Too much debt ends the attempts for a while.
  int debt = 0;
  int waits = 0;  ///< Calls in which it has waited for a state to come back.
  bool captured = false;
  bool diverges = false;   ///< A capture has read other values than its observation did.
  size_t divergences = 0;  ///< Those that the latest observation has outlived.

  FallbackKind fallback = FallbackKind::None;
  bool guarded = false;  ///< Guards tell when the cause of the fallback may have gone.
  int fallbacks = 0;
  int64_t fallback_calls = 0;     ///< Since `fallback` was set.
  int64_t calls_until_retry = 0;  ///< Counted from there too, as the next is.
  int64_t next_check = 0;
  int64_t rest = 0;  ///< Calls that are to run eagerly, with no look at anything.
};

struct PolicyState {
  Limits limits{};
  CallableHistory callable{};
  ShapeGroupHistory group{};
  std::optional<SignatureHistory> signature{};
};

namespace event {

/// A call's signature has no place. `uses` is its `Popularity`, with this call.
struct Uncached {
  uint32_t uses = 1;
  bool has_stores = false;  ///< Its state is among its arguments, and may grow for ever.
};

/// These two answer `Action::Admit`. After the first, the call has `Missed`.
struct Admitted {
  uint32_t uses = 1;
};
struct NoPlace {};

/// A call's signature has a place, but no graph for this call.
struct Missed {
  enum class Observation : uint8_t {
    None,
    Precedent,  ///< Of another member of its family, which vouches for this one.
    Capturable,
    TapeUnfit,
  };
  Observation observation = Observation::None;  ///< One whose guards hold for this call.
  size_t busy_pairs = 0;
  bool other_states = false;             ///< It has variants for states that may come back.
  std::optional<bool> guards_changed{};  ///< Set when it is sent again after `Action::CheckGuards`.
  size_t failed_paths = 0;               ///< Its graphs whose checks have failed in this call.
};

struct Observed {
  bool warming_up = false;  ///< The call's own state asked for more eager calls.
  bool capturable = false;
};
/// A capture on a precedent has run, whatever has come of it.
struct Presumed {};
/// A capture has read other values than its observation did.
struct Diverged {};
/// The model is in a state again that it had left.
struct StateReturned {};
struct Refused {
  FallbackKind kind = FallbackKind::Segments;
  bool guarded = false;
};
struct Captured {};
struct Replayed {
  int64_t gpu_time = 0;  ///< Zero if it is not known yet.
};

/// Ends each call that was more than a replay.
struct Took {
  enum class Work : uint8_t { Eager, Examination, Capture };
  Work work = Work::Eager;
  int64_t time = 0;
};

/// These two bracket a call that runs as its segments.
struct Splitting {
  int64_t now = 0;
};
struct Split {
  int64_t now = 0;
  bool worthwhile = false;  ///< Some segment was called.
};
/// This segment's parent is about to run as its segments.
struct Offered {
  int64_t now = 0;
};

}  // namespace event

using Event = std::variant<event::Uncached, event::Admitted, event::NoPlace, event::Missed,
                           event::Observed, event::Presumed, event::Diverged, event::StateReturned,
                           event::Refused, event::Captured, event::Replayed, event::Took,
                           event::Splitting, event::Split, event::Offered>;

enum class Action : uint8_t {
  None,
  RunEagerly,
  /// Run eagerly and note the code, so that the next call's state can be watched from its start.
  Monitor,
  ObserveFirst,  ///< No call like it has run, so a change of state may be lazy set-up.
  Observe,
  Capture,
  Admit,  ///< Give it a place, if one is free or it `displaces` another.
  RunSegments,
  FallBack,     ///< Do what the refusal said.
  CheckGuards,  ///< Those of the refusal.
  ExplainTape,  ///< Say why the tape is unfit, and run eagerly.
  GiveUp,       ///< Refuse it for changing too often, and fall back.
  Forget,       ///< Drop the observation.
  ListSegments,
  Intercept,
};

struct Transition {
  PolicyState state;
  Action action = Action::None;
};

/// Whether a graph whose checks have failed so many times in a row is still worth a try.
inline bool is_worth_checking(int failures) { return failures < 32; }

Transition next(PolicyState state, const Event& event);

}  // namespace cudagraph_ext::detail
