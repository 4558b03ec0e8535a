#include "dispatch.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "../exec/self_check.h"
#include "../policy/sizes.h"
#include "skipping.h"

namespace cudagraph_ext::detail {

void Dispatch::run() {
  std::shared_ptr<const Variants> variants;
  {
    const std::lock_guard lock(cache_.mutex);
    uses_ = cache_.popularity.count(call_.signature.hash());
    entry_ = cache_.find(call_.signature);
    if (entry_) variants = entry_->variants;
  }
  if (!variants) return act(decide(event::Uncached{uses_}));
  if (replay(*variants)) return;
  variants.reset();
  if (!stale_.empty()) {
    const std::lock_guard lock(cache_.mutex);
    const auto is_stale = [&](const Variant& v) {
      return std::ranges::find(stale_, v) != stale_.end();
    };
    CallCache::remove(*entry_, is_stale, dropped_);
  }
  stale_.clear();
  miss();
}

bool Dispatch::replay(const Variants& variants) {
  for (const Variant& variant : variants) {
    Match match = variant.seen->watch->check(call_);
    if (match != Match::Holds) {
      differing_ = variant.seen->watch;
    } else if (variant.captured) {
      match = variant.captured->check(call_.inputs);
    }
    if (match == Match::Gone) stale_.push_back(variant);
    if (match != Match::Holds) continue;
    if (!variant.captured && !variant.seen->vetted &&
        (variant.seen->cannot_be_left() || call_.toggles)) {
      stale_.push_back(variant);  // It may have to be repeated, so it is observed once more.
      continue;
    }
    if (!variant.captured || variant.seen->tape_cause != nullptr ||
        (variant.pair && !variant.pair->try_take())) {
      busy_pairs_ += variant.pair ? 1 : 0;
      ready_ = variant.seen;
      continue;
    }
    try {
      launch(variant);
    } catch (const PoolRetired&) {
      return false;  // Another thread's capture has just let a tensor escape; nothing has run.
    } catch (const StillOnLoan&) {
      // The memory stays the caller's, and the next graph hands out copies.
      variant.seen->lends = false;
      ready_ = variant.seen;
      if (context_->may_capture()) stale_.push_back(variant);
      continue;
    }
    const std::lock_guard lock(cache_.mutex);
    cache_.advance({}, nullptr, entry_.get(), event::Replayed{});
    return true;
  }
  return false;
}

Gate::Inside Dispatch::enter_gate() {
  Gate::Inside inside = cache_.gate.try_enter();
  if (!inside) call_.frontend.unlocked([&] { inside = cache_.gate.enter(); });
  return inside;
}

void Dispatch::run_call() {
  const Gate::Inside inside = enter_gate();
  run_eagerly(call_);
}

void Dispatch::launch(const Variant& variant) {
  const SkippingPause pause(call_.inputs);
  const bool shares_streams = !variant.captured->recording().side_streams.all().empty();
  const Gate::Inside inside = shares_streams ? enter_gate() : nullptr;
  const Tensors outputs =
      variant.pair ? variant.pair->forward(call_) : variant.captured->run(call_, call_.inputs);
  replayed_ = true;
  call_.set_result(*variant.captured->shape, outputs);
}

Action Dispatch::advance(const Event& event) {
  return cache_.advance(context_->limits(cache_.segment), &call_.signature, entry_.get(), event);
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
  switch (action) {
    case Action::Monitor:
      return run_monitored();
    case Action::ObserveFirst:
    case Action::Observe:
      return observe_call(action == Action::Observe);
    case Action::Capture:
      return capture(ready_);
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

void Dispatch::admit() {
  {
    const std::lock_guard lock(cache_.mutex);
    entry_ = cache_.find(call_.signature);  // Another thread may have been quicker.
    if (!entry_) {
      entry_ = cache_.admit(call_.signature, context_->options.max_graphs, dropped_);
      if (entry_) advance(event::Admitted{uses_});
    }
  }
  if (entry_) return miss();
  context_->diagnostics.note("The cache is full (max_graphs), so rarer signatures run eagerly.");
  act(decide(event::NoPlace{}));
}

void Dispatch::miss(std::optional<bool> guards_changed) {
  using Seen = event::Missed::Observation;
  dropped_.clear();
  const Seen seen = !ready_                         ? Seen::None
                    : ready_->tape_cause != nullptr ? Seen::TapeUnfit
                                                    : Seen::Capturable;
  act(decide(event::Missed{seen, busy_pairs_, guards_changed}));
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
  Reason reason = differing_ ? differing_->difference()
                             : Reason{"", "its operators, or the address of a tensor,", "", ""};
  reason.cause = "finds " + reason.cause + " changed too often to keep a graph";
  reason.remedy =
      "Keep a value that changes in a GPU tensor, and change that in place; for a "
      "learning rate, use cg.capturable.";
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
      CallCache::remove(
          *entry_, [](const Variant& variant) { return !variant.captured; }, dropped_);
    }
  }
  if (!shared->note.empty()) context_->diagnostics.note(shared->note);
  if (shared->reason) context_->explain(call_, *shared->reason);
}

void Dispatch::run_monitored() {
  const Gate::Inside inside = enter_gate();
  const std::unique_ptr<EffectMonitor> monitor = call_.make_monitor();
  run_eagerly(call_, monitor.get());
  monitor->finish();
}

void Dispatch::observe_call(bool warm) {
  drop_dead_variants();
  Gate::Inside inside = enter_gate();
  Verdict verdict = observe(call_, {cache_.segment, warm});
  inside.reset();
  {
    const std::lock_guard lock(cache_.mutex);
    const auto* unsettled = std::get_if<Unsettled>(&verdict);
    advance(event::Observed{unsettled != nullptr && unsettled->warming_up});
    const auto* seen = std::get_if<std::shared_ptr<Observation>>(&verdict);
    if (entry_ && seen != nullptr) {
      // With no place to spare, a new state of the signature takes that of its oldest.
      if (!entry_->variants->empty() &&
          cache_.size() >= static_cast<size_t>(context_->options.max_graphs)) {
        const auto oldest = entry_->variants->front().seen;
        CallCache::remove(
            *entry_, [&](const Variant& v) { return v.seen == oldest; }, dropped_);
      }
      CallCache::add(*entry_, {*seen, nullptr, nullptr});
    }
  }
  dropped_.clear();
  if (auto* fallback = std::get_if<Fallback>(&verdict)) refuse(std::move(*fallback));
}

/// What has spoilt one signature's graphs has often spoilt the others', which hold memory.
void Dispatch::drop_dead_variants() {
  Variants dead;
  {
    const std::lock_guard lock(cache_.mutex);
    for (const auto& [_, entry] : cache_.entries) {
      dead.insert(dead.end(), entry->variants->begin(), entry->variants->end());
    }
  }
  std::erase_if(dead, [](const Variant& variant) {
    return !variant.seen->watch->expired() && (!variant.captured || variant.captured->alive());
  });
  if (dead.empty()) return;
  {
    const std::lock_guard lock(cache_.mutex);
    for (const auto& [_, entry] : cache_.entries) {
      CallCache::remove(
          *entry, [&](auto& v) { return std::ranges::find(dead, v) != dead.end(); }, dropped_);
    }
  }
  dead.clear();
  dropped_.clear();
}

std::optional<RecorderSettings> Dispatch::find_memory(const Observation& seen) {
  const c10::cuda::CUDAGuard device(seen.device);
  std::unique_lock lock(cache_.mutex);
  const bool proven = cache_.shape_group_of(call_.signature).captured;
  lock.unlock();
  const bool alone =
      seen.needs_tape || seen.leaves_alive || seen.foreign || (seen.may_leave && !proven);
  RecorderSettings settings;
  settings.module = cache_.module;
  settings.pool = alone ? nullptr : context_->memory.shared_pool(seen.device);
  const int64_t growth = std::max<int64_t>(
      0, static_cast<int64_t>(seen.bytes - (settings.pool ? settings.pool->bytes() : 0)));
  const int64_t room = context_->memory.room() - growth;
  if (room < 0) {
    lock.lock();
    cache_.displace(call_.signature, true, dropped_);
    lock.unlock();
    context_->diagnostics.note(
        "Graph memory is at its limit (max_memory), so rarer signatures run eagerly.");
    return std::nullopt;
  }
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "read the device's free memory");
  if (must_empty_cache(growth, static_cast<int64_t>(free)))
    c10::cuda::CUDACachingAllocator::emptyCache();
  settings.for_overlap = context_->options.optimize && has_room_for_overlap(room);
  settings.lends = seen.lends && !settings.pool;
  if (!settings.pool) {
    settings.pool = Pool::make_private(seen.device, current_options().enable_unified_memory);
  }
  return settings;
}

void Dispatch::capture(const std::shared_ptr<Observation>& seen) {
  const std::shared_ptr<Call> kept = seen->needs_tape ? call_.keep() : nullptr;
  std::optional<Reason> obstacle;
  call_.frontend.unlocked([&] {
    if (const auto failure = failed_self_check(seen->device))
      obstacle = because("runs eagerly, because " + *failure, kSelfCheckRemedy);
  });
  if (seen->needs_tape && !kept) {
    obstacle = because("needs gradients", "Call it under torch::NoGradGuard or InferenceMode.");
  }
  if (obstacle) {
    refuse({FallbackKind::Eager, std::move(obstacle), {}, seen->watch});
    return miss();
  }
  auto turn = CaptureTurn::try_take();
  std::optional<RecorderSettings> settings = turn ? find_memory(*seen) : std::nullopt;
  if (settings) {
    call_.frontend.unlocked([&] {
      if ((seen->exclusive && !turn->try_close(cache_.gate)) || !turn->try_close(device_gate())) {
        turn->open_gates();
        settings.reset();
      }
    });
  }
  if (!settings) {
    turn.reset();
    dropped_.clear();
    return run_call();
  }
  CaptureOutcome outcome = record(call_, *seen, *context_, *std::move(turn), *settings);
  if (auto* reusable = std::get_if<Reusable>(&outcome)) {
    keep(finish_call(seen, std::move(reusable->recorded), *settings, kept), settings->pool);
  } else if (auto* once = std::get_if<GoodOnce>(&outcome)) {
    finish_call(seen, std::move(once->recorded), *settings, kept);
    forget(seen, once->reason);
  } else {
    forget(seen, std::get<RanEagerly>(outcome).reason);
  }
}

Variant Dispatch::finish_call(const std::shared_ptr<Observation>& seen, Recorded recorded,
                              const RecorderSettings& settings, const std::shared_ptr<Call>& kept) {
  const bool tried = recorded.tried;
  Variant variant{seen, recorded.captured, nullptr};
  if (recorded.tape)
    variant.pair = std::make_shared<Pair>(std::move(recorded), settings, seen, context_, kept);
  if (!tried) {
    launch(variant);
  } else if (variant.pair) {
    variant.pair->release();
  }
  replayed_ = true;
  return variant;
}

/// Without a reason, the next call is observed anew.
void Dispatch::forget(const std::shared_ptr<Observation>& seen,
                      const std::optional<Reason>& reason) {
  if (reason) {
    refuse({FallbackKind::Segments, reason, {}, {}});
    return context_->diagnostics.raise_if_strict(*reason);
  }
  const std::lock_guard lock(cache_.mutex);
  CallCache::remove(
      *entry_, [&](const Variant& v) { return v.seen == seen; }, dropped_);
}

void Dispatch::keep(const Variant& variant, const std::shared_ptr<Pool>& pool) {
  const c10::cuda::CUDAGuard device(pool->device());
  if (context_->memory.room() < 0) {
    // A pool never shrinks, so the graphs that share it must go too.
    variant.seen->bytes = pool->bytes();
    pool->retire();
    return drop_dead_variants();
  }
  if (!variant.pair && variant.captured->outputs.loan() == nullptr) context_->memory.share(pool);
  {
    const std::lock_guard lock(cache_.mutex);
    CallCache::remove(
        *entry_, [&](auto& v) { return v.seen == variant.seen && !v.captured; }, dropped_);
    CallCache::add(*entry_, variant);
    advance(event::Captured{});
  }
  for (const auto& [filter, _] : context_->options.attributes) {
    if (cache_.segment || !variant.captured->graph->nodes(filter).empty()) continue;
    context_->explain(call_, because("has no node for the attribute filter " + filter.str(),
                                     "cg.graphs(wrapper)[0].nodes() lists the names."));
  }
}

}  // namespace cudagraph_ext::detail
