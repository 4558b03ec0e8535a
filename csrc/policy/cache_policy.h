#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

namespace cudagraph_ext::detail {

// When a wrapper observes, captures, falls back and tries again, as one state machine. A target and
// each of its segments has its own state. It knows no clock but the wrapper's count of calls.

enum class FallbackKind : uint8_t { None, Segments, Eager, TooSmall };

/// What the machine reads and never changes.
struct Limits {
  int64_t warmup = 2;
  int64_t max_graphs = 32;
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
};

/// Of the signatures that differ only in shapes and numbers.
struct ShapeGroupHistory {
  int novel_streak = 0;
  uint32_t refusals = 0;
  bool captured = false;
};

/// Of a signature that has a place in the cache.
struct SignatureHistory {
  int64_t eager_calls = 0;    ///< Since its last capture.
  int idle_observations = 0;  ///< Since its last replay.
  /// Observations cost; replays pay them back. Too much debt ends the attempts for a while.
  int debt = 0;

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
};

/// These two answer `Action::Admit`. After the first, the call has `Missed`.
struct Admitted {
  uint32_t uses = 1;
};
struct NoPlace {};

/// A call's signature has a place, but no graph for this call.
struct Missed {
  enum class Observation : uint8_t { None, Capturable, TapeUnfit };
  Observation observation = Observation::None;  ///< One whose guards hold for this call.
  size_t busy_pairs = 0;
  std::optional<bool> guards_changed{};  ///< Set when it is sent again after `Action::CheckGuards`.
};

struct Observed {
  bool warming_up = false;  ///< The call's own state asked for more eager calls.
};
struct Refused {
  FallbackKind kind = FallbackKind::Segments;
  bool guarded = false;
};
struct Captured {};
struct Replayed {};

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
                           event::Observed, event::Refused, event::Captured, event::Replayed,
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
  ListSegments,
  Intercept,
};

struct Transition {
  PolicyState state;
  Action action = Action::None;
};

Transition next(PolicyState state, const Event& event);

}  // namespace cudagraph_ext::detail
