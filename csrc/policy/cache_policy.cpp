#include "cache_policy.h"

#include <algorithm>
#include <utility>

namespace cudagraph_ext::detail {
namespace {

/// Tries at a graph that need no credit, unless `max_graphs` asks for more graphs than that.
constexpr int64_t kAllowance = 32;
/// A signature that comes again after its warm-up is a better bet, and each such call opens one
/// more allowance to it.
constexpr int64_t kAllowanceParts = 6;
/// Beyond what replays have saved, captures may take this part of the eager time.
constexpr int64_t kEagerShare = 40;
constexpr int64_t kReplayHostTime = 10'000;
/// An estimate follows a median in steps of this part of itself.
constexpr int64_t kMedianSteps = 32;
constexpr int kMaxIdleObservations = 4;
/// A model whose states come back, as adapters do, may have this many times as many.
constexpr int kReturningStatesFactor = 8;
/// Before it gives up on ever new states, it waits so many calls for one of them to come back.
constexpr int kWaitsForReturn = 12;
constexpr int kObservationDebt = 8;  ///< In replays.
constexpr int kMaxDebt = 12 * kObservationDebt;
/// Calls until a refused signature is tried again, if no guard would tell when that is worthwhile.
constexpr int64_t kFirstRetry = 16;
/// The same with such guards, and for a segment: a model may have hundreds.
constexpr int64_t kFirstRareRetry = 256;
constexpr int64_t kMaxCountedWarmup = 16;  ///< Use counts fade, so an entry counts the rest.
constexpr int64_t kCrowd = 64;
constexpr int64_t kUsesInCrowd = 3;
constexpr size_t kMaxPairs = 32;
constexpr size_t kMaxPaths = 4;
/// After this many new signatures in a row, a shape group is examined without waiting for a repeat.
constexpr int kProbeStreak = 5;
constexpr uint32_t kProbes = 2;
/// A cache that has grown for so many calls may never begin again, and segments have time to pay.
constexpr int kEndlessStreak = 256;
constexpr int kCandidates = 6;
constexpr int64_t kCloselyWatchedCalls = 32;
constexpr int64_t kCallsPerRest = 8;
constexpr int64_t kLongestRest = 64;
/// A segment in which nothing could be replayed is left alone for this many of the wrapper's calls.
constexpr int64_t kSegmentRest = 64;
/// Listing the segments takes longer than replaying a small one, so a list serves this many calls.
/// An outdated list costs speed alone: a new child runs eagerly, and nobody calls an old one.
constexpr int64_t kListingInterval = 16;

/// Looking for a chance to replay more costs a small model several percent. So a signature that
/// has fallen back for so many calls makes this many more before the next look.
int64_t calls_between_looks(int64_t fallback_calls) {
  if (fallback_calls < kCloselyWatchedCalls) return 0;
  return std::min(fallback_calls / kCallsPerRest, kLongestRest);
}

/// `calls` are those that the signature has made without a graph, before this one.
bool is_within_allowance(const PolicyState& state, int64_t calls) {
  const int64_t parts = std::clamp<int64_t>(calls - state.limits.warmup + 1, 1, kAllowanceParts);
  return state.callable.attempts <
         std::max(parts * kAllowance, state.limits.max_graphs.value_or(0));
}

/// Answers with the try if it can be afforded, and notes how it is paid for. Nobody knows what it
/// will cost, so one may overdraw the credit.
Action attempt(PolicyState& state, Action action, bool is_free) {
  state.callable.on_credit = !is_free;
  return is_free || state.callable.credit >= 0 ? action : Action::RunEagerly;
}

void count_attempt(PolicyState& state) {
  state.callable.attempts += state.callable.on_credit ? 0 : 1;
  if (!state.signature) return;
  ++state.signature->idle_observations;
  state.signature->divergences = 0;
  state.signature->debt += kObservationDebt;
}

Action warm_up(PolicyState& state) {
  return std::exchange(state.callable.monitored, true) ? Action::RunEagerly : Action::Monitor;
}

/// A family needs one member that was observed and then captured, before it vouches for others.
/// Among many signatures, it takes a few observed ones for any to come back soon, and no more.
bool awaits_first_member(const PolicyState& state) {
  return !state.group.captured && state.group.candidates > 0 &&
         state.callable.signatures_met > kAllowance;
}

/// A growing cache gives every call new shapes, so some of them are tried without a repeat.
bool is_worth_a_probe(const PolicyState& state) {
  const ShapeGroupHistory& group = state.group;
  if (state.limits.strict || group.captured) return false;
  if (awaits_first_member(state)) {
    return group.candidates < kCandidates && group.refusals == 0 && !state.limits.max_graphs;
  }
  return group.candidates == 0 && group.novel_streak >= kProbeStreak &&
         group.novel_streak < kProbeStreak + static_cast<int>(kProbes);
}

Action without_a_place(PolicyState& state) {
  if (!is_worth_a_probe(state)) return warm_up(state);
  return attempt(state, Action::Observe, is_within_allowance(state, 0));
}

Action on(PolicyState& state, const event::Uncached& call) {
  const Limits& limits = state.limits;
  ShapeGroupHistory& group = state.group;
  const bool novel = call.uses == 1;
  group.novel_streak = novel ? std::min(group.novel_streak + 1, kEndlessStreak) : 0;
  // Once some of a group have been refused, the rest go to their segments, unless one is used
  // enough to deserve a try of its own.
  if (!limits.strict && !group.captured && group.refusals >= kProbes &&
      call.uses <= 1U << std::min(2 * group.refusals, 16U)) {
    return Action::RunSegments;
  }
  if (!limits.strict && call.has_stores && group.novel_streak == kEndlessStreak) {
    return Action::RunSegments;
  }
  state.callable.signatures_met += novel ? 1 : 0;
  if (!limits.may_capture) return Action::RunEagerly;
  // Among far more signatures than there are places, some come twice by mere chance.
  const bool crowded =
      limits.max_graphs && state.callable.signatures_met > std::max(kCrowd, 2 * *limits.max_graphs);
  const int64_t due = std::min(limits.warmup, kMaxCountedWarmup) + (crowded ? kUsesInCrowd : 0);
  return call.uses >= due ? Action::Admit : without_a_place(state);
}

Action on(PolicyState& state, const event::Admitted& call) {
  state.signature.value().eager_calls = call.uses - 1;
  return Action::None;
}

Action on(PolicyState& state, const event::NoPlace&) { return without_a_place(state); }

/// Nothing once the fallback has ended.
std::optional<Action> under_fallback(PolicyState& state, const event::Missed& call) {
  SignatureHistory& signature = state.signature.value();
  const bool begins = !call.guards_changed.has_value();
  if (begins) ++signature.fallback_calls;
  if (begins && signature.rest > 0) {
    --signature.rest;
    return Action::RunEagerly;
  }
  if (!state.limits.may_capture || signature.fallback == FallbackKind::TooSmall)
    return Action::FallBack;
  if (begins && signature.guarded && signature.fallback_calls >= signature.next_check) {
    signature.next_check = signature.fallback_calls + calls_between_looks(signature.fallback_calls);
    return Action::CheckGuards;
  }
  const bool due = signature.fallback_calls > signature.calls_until_retry;
  const bool hopeful = call.guards_changed.value_or(false) && signature.debt < kMaxDebt / 2;
  const bool affordable = is_within_allowance(state, 0) || state.callable.credit >= 0;
  if ((!due && !hopeful) || !affordable) return Action::FallBack;
  signature.fallback = FallbackKind::None;
  signature.idle_observations = std::min(signature.idle_observations, kMaxIdleObservations - 2);
  signature.debt = std::min(signature.debt, kMaxDebt - 2 * kObservationDebt);
  return std::nullopt;
}

Action on(PolicyState& state, const event::Missed& call) {
  using Observation = event::Missed::Observation;
  SignatureHistory& signature = state.signature.value();
  if (signature.fallback != FallbackKind::None) {
    if (const auto action = under_fallback(state, call)) return *action;
  }
  if (!state.limits.may_capture) return Action::RunEagerly;
  if (call.observation == Observation::TapeUnfit) return Action::ExplainTape;
  if (call.failed_paths >= kMaxPaths) return Action::GiveUp;
  if (call.observation == Observation::Capturable) {
    const bool is_free = is_within_allowance(state, signature.eager_calls);
    const Action action = attempt(state, Action::Capture, is_free);
    // An observation is not left unused for want of credit.
    if (call.busy_pairs == 0) return Action::Capture;
    return call.busy_pairs < kMaxPairs ? action : Action::RunEagerly;
  }
  const int64_t earlier = signature.eager_calls++;
  const bool is_free = is_within_allowance(state, earlier);
  const int factor = state.group.states_return ? kReturningStatesFactor : 1;
  const bool indebted = signature.debt >= kMaxDebt * factor;
  const bool weary = indebted || signature.idle_observations >= kMaxIdleObservations * factor;
  if (call.observation == Observation::Precedent && !weary) {
    if (signature.captured || earlier >= state.limits.warmup) {
      return attempt(state, Action::Capture, is_free);
    }
    // Of the default warm-up, the second call is there only to be observed. But many a shape that
    // comes twice never comes again, so the allowance is not spent on that.
    const bool early = state.limits.warmup == Limits().warmup && earlier > 0;
    return early ? attempt(state, Action::Capture, false) : Action::RunEagerly;
  }
  if (earlier + 1 < state.limits.warmup) return warm_up(state);
  if (weary) {
    const bool waits = call.other_states && !indebted && signature.waits++ < kWaitsForReturn;
    return waits ? Action::RunEagerly : Action::GiveUp;
  }
  const bool enough = awaits_first_member(state) && state.group.candidates >= kCandidates;
  if (enough && earlier < state.limits.warmup) return Action::RunEagerly;
  return attempt(state, earlier > 0 ? Action::Observe : Action::ObserveFirst, is_free);
}

Action on(PolicyState& state, const event::Observed& call) {
  state.callable.monitored = true;
  state.group.candidates += call.capturable && !state.group.captured ? 1 : 0;
  if (!call.warming_up) count_attempt(state);
  return Action::None;
}

Action on(PolicyState& state, const event::Presumed&) {
  count_attempt(state);
  return Action::None;
}

/// The first time, the observed path may be gone for good. After that the paths take turns, and no
/// two calls in a row need take the same, so an observation waits a round for its own.
Action on(PolicyState& state, const event::Diverged&) {
  SignatureHistory& signature = state.signature.value();
  if (!std::exchange(signature.diverges, true)) return Action::Forget;
  if (signature.divergences++ < kMaxPaths) return Action::None;
  signature.idle_observations += kMaxIdleObservations / 2;
  return Action::Forget;
}

Action on(PolicyState& state, const event::StateReturned&) {
  state.group.states_return = true;
  return Action::None;
}

Action on(PolicyState& state, const event::Refused& refusal) {
  if (refusal.kind == FallbackKind::Segments) ++state.group.refusals;
  state.callable.too_small |= refusal.kind == FallbackKind::TooSmall && !state.callable.replayed;
  if (!state.signature) return Action::None;
  SignatureHistory& signature = *state.signature;
  signature.fallback = refusal.kind;
  signature.guarded = refusal.guarded;
  signature.fallback_calls = signature.rest = signature.next_check = 0;
  const int64_t first = state.limits.is_segment || refusal.guarded ? kFirstRareRetry : kFirstRetry;
  signature.calls_until_retry = first << std::min(2 * signature.fallbacks++, 16);
  return Action::None;
}

Action on(PolicyState& state, const event::Captured&) {
  state.signature.value().eager_calls = 0;
  state.signature->captured = state.group.captured = state.callable.replayed = true;
  return Action::None;
}

Action on(PolicyState& state, const event::Replayed& call) {
  SignatureHistory& signature = state.signature.value();
  signature.idle_observations = signature.waits = 0;
  signature.debt = std::max(0, signature.debt - 1);
  const int64_t saved = state.group.eager_time - std::max(call.gpu_time, kReplayHostTime);
  if (call.gpu_time > 0 && saved > 0) state.callable.credit += saved;
  return Action::None;
}

Action on(PolicyState& state, const event::Took& call) {
  using Work = event::Took::Work;
  int64_t& eager_time = state.group.eager_time;
  const int64_t bound = call.work == Work::Capture ? call.time / 2 : call.time;
  // Only a plain repeat may raise it: a first call makes plans for its shape, and we slow others.
  const bool typical = call.work == Work::Eager && state.signature && state.group.captured;
  if (eager_time == 0 || 3 * bound < 2 * eager_time) {
    eager_time = bound;
  } else if (typical || (call.work == Work::Eager && bound < eager_time)) {
    eager_time += (bound < eager_time ? -eager_time : eager_time) / kMedianSteps;
  }
  if (call.work == Work::Eager) {
    state.callable.credit += call.time / kEagerShare;
  } else if (state.callable.on_credit) {
    state.callable.credit -= call.time - eager_time;
  }
  return Action::None;
}

Action on(PolicyState& state, const event::Splitting& call) {
  if (call.now < state.callable.next_listing) return Action::None;
  state.callable.next_listing = call.now + kListingInterval;
  return Action::ListSegments;
}

Action on(PolicyState& state, const event::Split& call) {
  state.callable.rests_until = call.worthwhile ? 0 : call.now + kSegmentRest;
  // A segment rests by being left alone. The target has no parent to do that.
  if (!call.worthwhile && !state.limits.is_segment && state.signature) {
    state.signature->rest = calls_between_looks(state.signature->fallback_calls);
  }
  return Action::None;
}

Action on(PolicyState& state, const event::Offered& offer) {
  const CallableHistory& segment = state.callable;
  const bool rests = offer.now < segment.rests_until && !segment.replayed;
  return rests || segment.too_small ? Action::None : Action::Intercept;
}

}  // namespace

Transition next(PolicyState state, const Event& event) {
  const Action action = std::visit([&](const auto& it) { return on(state, it); }, event);
  return {state, action};
}

}  // namespace cudagraph_ext::detail
