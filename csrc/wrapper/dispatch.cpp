#include "dispatch.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <chrono>

#include "autograd/inner_results.h"
#include "toggles/skipping.h"

namespace cudagraph_ext::detail {

void Dispatch::run() {
  std::shared_ptr<const Variants> variants;
  {
    const std::lock_guard lock(cache_.mutex);
    auto [entry, group, uses] = cache_.look_up(call_.signature, limits_, dropped_);
    entry_ = std::move(entry);
    group_ = std::move(group);
    uses_ = uses;
    if (entry_) variants = entry_->variants;
  }
  if (variants && replay(*variants)) return;
  const auto began = std::chrono::steady_clock::now();
  variants.reset();
  if (!stale_.empty()) {
    const std::lock_guard lock(cache_.mutex);
    cache_.remove_stale(*entry_, stale_, dropped_);
  }
  stale_.clear();
  if (entry_) {
    find_family();
    miss();
  } else {
    meet_uncached();
  }
  const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - began;
  const std::lock_guard lock(cache_.mutex);
  advance(event::Took{work_, time.count()});
  shape_group()->traffic.note_call(replayed_);
}

bool Dispatch::replay(const Variants& variants) {
  for (const Variant& variant : variants) {
    Match match = variant.seen->watch->check(call_);
    if (match != Match::Holds) {
      differing_ = variant.seen->watch;
      other_states_ |= match == Match::Differs;
    } else if (variant.captured) {
      match = variant.pair && variant.pair->outdated() ? Match::Gone
                                                       : variant.captured->check(call_.inputs);
    }
    if (match == Match::Gone) stale_.push_back(variant);
    if (match != Match::Holds) continue;
    if (variant.seen->stores && !call_.can_store(*variant.seen->watch)) continue;
    if (!variant.captured && !variant.seen->vetted &&
        (variant.seen->cannot_be_left() || !variant.seen->steps.empty() || call_.toggles)) {
      stale_.push_back(variant);  // It may have to be repeated, so it is observed once more.
      continue;
    }
    const bool usable = variant.captured && variant.seen->tape_cause == nullptr;
    if (usable && padding_ != nullptr && !trusts_padding(*variant.family, *variant.seen)) {
      run_call();
      return true;
    }
    if (!usable || (variant.pair && !variant.pair->try_take())) {
      busy_pairs_ += variant.pair ? 1 : 0;
      ready_ = variant.seen;
      family_ = variant.family;
      continue;
    }
    try {
      launch(variant);
    } catch (const PoolRetired&) {
      run_call();  // Another thread's call has tensors in the pool; nothing has run.
      return true;
    } catch (const CheckFailed& failure) {
      note_failure(variant, failure);
      continue;
    } catch (const StillOnLoan&) {
      // The memory stays the caller's, and the next graph hands out copies.
      variant.seen->lends = false;
      ready_ = variant.seen;
      family_ = variant.family;
      if (context_->may_capture()) stale_.push_back(variant);
      continue;
    }
    variant.captured->failures.store(0, std::memory_order_relaxed);
    const std::lock_guard lock(cache_.mutex);
    if (!stale_.empty()) cache_.remove_stale(*entry_, stale_, dropped_);
    visit_family(*variant.family);
    advance(event::Replayed{gpu_time_.emplace(variant.captured->launcher->gpu_time())});
    entry_->group->traffic.note_call(true);
    return true;
  }
  return false;
}

void Dispatch::note_failure(const Variant& variant, const CheckFailed& failure) {
  if (std::ranges::count(failed_paths_, variant.seen.get()) == 0) {
    failed_paths_.push_back(variant.seen.get());
  }
  if (!is_worth_checking(++variant.captured->failures) && context_->may_capture()) {
    stale_.push_back(variant);
  }
  const std::lock_guard lock(cache_.mutex);
  entry_->changing_read = failure.reason;
}

Gate::Inside Dispatch::enter_gate() {
  Gate::Inside inside = cache_.gate.try_enter();
  if (!inside) call_.frontend.unlocked([&] { inside = cache_.gate.enter(); });
  return inside;
}

void Dispatch::run_call(EffectMonitor* monitor) {
  const Gate::Inside inside = enter_gate();
  run_eagerly(call_, monitor);
  if (monitor != nullptr) monitor->finish();
  // This may be the only eager call of a member, and so the only chance to see its caller's hooks.
  if (uses_ == 1 && c10::GradMode::is_enabled()) {
    on_inner_hook(call_.peek_result(), [found = cache_.inner_hooks] { *found = true; });
  }
}

void Dispatch::launch(const Variant& variant) {
  const SkippingPause pause(call_.inputs);
  const bool shares_streams = !variant.captured->recording().side_streams.all().empty();
  const Gate::Inside inside = shares_streams ? enter_gate() : nullptr;
  if (padding_ != nullptr) {
    launch_padded(variant);
  } else {
    call_.set_result(*variant.captured->shape, variant.pair
                                                   ? variant.pair->forward(call_)
                                                   : variant.captured->run(call_, call_.inputs));
  }
  replayed_ = true;
}

Action Dispatch::advance(const Event& event) {
  return cache_.advance(limits_, shape_group(), entry_.get(), event);
}

void Dispatch::visit_family(Family& family) {
  if (visit(shape_group()->states, family.history)) {
    advance(event::StateReturned{});
  }
}

Action Dispatch::decide(const Event& event) {
  const auto previous = std::move(fallback_);  // Its guards must not die under the lock.
  const std::lock_guard lock(cache_.mutex);
  const Action action = advance(event);
  if (!entry_) return action;
  const bool stands = entry_->history.fallback != FallbackKind::None;
  fallback_ = stands ? entry_->fallback : std::move(entry_->fallback);
  return action;
}

void Dispatch::act(Action action) {
  if (fallback_) cause_ = fallback_;
  switch (action) {
    case Action::Monitor:
      return run_call(call_.make_monitor().get());
    case Action::ObserveFirst:
    case Action::Observe:
      return observe_call(action == Action::Observe);
    case Action::Capture:
      return ready_ ? capture(ready_) : capture_member();
    case Action::Admit:
      return admit();
    case Action::RunSegments:
      return run_segments();
    case Action::FallBack:
      return fall_back(*std::exchange(fallback_, nullptr));
    case Action::CheckGuards:
      return miss(fallback_->watch->check(call_) != Match::Holds);
    case Action::GiveUp:
      return give_up();
    case Action::ExplainTape:
      context_->explain(call_, {cache_.module, ready_->tape_cause.load(), "",
                                "Wrap the whole step, with its backward passes."});
      return run_call();
    default:
      return run_call();
  }
}

void Dispatch::meet_uncached() {
  std::unique_lock lock(cache_.mutex);
  // The eager calls of any size warm up a padded signature.
  if (padding_ != nullptr) {
    uses_ = static_cast<uint32_t>(std::min<int64_t>(group_->states.calls, UINT16_MAX));
  } else if (uses_ == 1 && group_->traffic.note_signature(call_.inputs)) {
    lock.unlock();
    std::vector<Argument> arguments = call_.arguments();
    lock.lock();
    group_->traffic.arguments = std::move(arguments);
  }
  const Action action = advance(event::Uncached{uses_, call_.has_stores});
  lock.unlock();
  act(action);
}

void Dispatch::admit() {
  {
    const std::lock_guard lock(cache_.mutex);
    entry_ = cache_.admit(call_.signature, group_, limits_.max_graphs, dropped_);
    if (entry_) advance(event::Admitted{uses_});
  }
  if (entry_) {
    find_family();
    return miss();
  }
  context_->diagnostics.note("The cache is full (max_graphs), so rarer signatures run eagerly.");
  act(decide(event::NoPlace{}));
}

bool Dispatch::presumes(const Observation& precedent) const {
  return precedent.generalizes && vouches(family_->history) && !entry_->needs_observation;
}

void Dispatch::find_family() {
  ShapeGroup& group = *entry_->group;
  std::vector<std::pair<std::shared_ptr<Family>, std::shared_ptr<Observation>>> candidates;
  std::unique_lock lock(cache_.mutex);
  if (family_) return visit_family(*family_);
  if (entry_->history.fallback != FallbackKind::None || !limits_.may_capture) return;
  for (const auto& family : group.families) candidates.emplace_back(family, family->precedent);
  for (const auto& [family, precedent] : candidates) {
    lock.unlock();
    const Match match = precedent->watch->check(call_);
    if (match == Match::Holds && precedent->watch->is_current()) precedent_ = precedent;
    may_presume_ = precedent_ && precedent->vetted && precedent->held->holds() &&
                   (padding_ != nullptr || failed_paths_.empty());
    lock.lock();
    if (match == Match::Gone) std::erase(group.families, family);
    if (match != Match::Holds) continue;
    family_ = family;
    visit_family(*family);
    may_presume_ &= precedent->tape_cause == nullptr && !*cache_.inner_hooks;
    // A padded signature that needs an observation gets it on the side.
    may_presume_ &= padding_ != nullptr || presumes(*precedent);
    break;
  }
  lock.unlock();
}

void Dispatch::miss(std::optional<bool> guards_changed) {
  using Seen = event::Missed::Observation;
  dropped_.clear();
  const Seen seen = !ready_                         ? (may_presume_ ? Seen::Precedent : Seen::None)
                    : ready_->tape_cause != nullptr ? Seen::TapeUnfit
                                                    : Seen::Capturable;
  act(decide(
      event::Missed{seen, busy_pairs_, other_states_, guards_changed, failed_paths_.size()}));
}

void Dispatch::run_segments() {
  const bool list_anew = decide(event::Splitting{context_->calls}) == Action::ListSegments;
  const bool worthwhile = run_in_segments(call_, list_anew);
  decide(event::Split{context_->calls, worthwhile});
}

void Dispatch::fall_back(const Fallback& fallback) {
  if (fallback.reason) context_->diagnostics.raise_if_strict(*fallback.reason);
  fallback.kind == FallbackKind::Segments ? run_segments() : run_call();
}

void Dispatch::give_up() {
  std::unique_lock lock(cache_.mutex);
  std::optional<Reason> reason = std::exchange(entry_->changing_read, std::nullopt);
  lock.unlock();
  if (!reason) {
    reason = differing_
                 ? differing_->difference()
                 : Reason{"", "its operators, native state, or the address of a tensor,", "", ""};
    reason->cause = "finds " + reason->cause + " changed too often to keep a graph";
    reason->remedy =
        "Keep a value that changes in a GPU tensor, and change that in place; for a "
        "learning rate, use cg.capturable.";
  }
  const Fallback split{FallbackKind::Segments, std::move(reason), {}, {}};
  refuse(split);
  fall_back(split);
}

void Dispatch::refuse(Fallback fallback) {
  if (fallback.reason && fallback.reason->module.empty()) fallback.reason->module = cache_.module;
  const auto shared = std::make_shared<const Fallback>(std::move(fallback));
  std::shared_ptr<const Fallback> previous;
  {
    const std::lock_guard lock(cache_.mutex);
    advance(event::Refused{shared->kind, shared->watch != nullptr});
    if (entry_) {
      previous = std::exchange(entry_->fallback, shared);
      cache_.remove(
          *entry_, [](const Variant& variant) { return !variant.captured; }, dropped_);
    }
  }
  if (!shared->note.empty()) context_->diagnostics.note(shared->note);
  if (shared->reason) context_->explain(call_, *shared->reason);
}

}  // namespace cudagraph_ext::detail
