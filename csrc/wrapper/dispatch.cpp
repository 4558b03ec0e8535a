#include "dispatch.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "../graph/options.h"
#include "skipping.h"

namespace cudagraph_ext::detail {
namespace {

constexpr int kMaxIdleObservations = 4;
constexpr int kObservationDebt = 8;  ///< In replays.
constexpr int kMaxDebt = 12 * kObservationDebt;
/// Calls until a refused signature is tried again, if no watch would tell when that is worthwhile.
constexpr int64_t kFirstRetry = 16;
/// The same with such a watch, and for a segment: a model may have hundreds.
constexpr int64_t kFirstRareRetry = 256;
constexpr int64_t kMaxCountedWarmup = 16;  ///< Use counts fade, so an entry counts the rest.
constexpr int64_t kCrowd = 64;
constexpr int64_t kUsesInCrowd = 3;
constexpr size_t kMaxPairs = 32;
/// After this many new signatures in a row, a shape group is examined without waiting for a repeat.
constexpr int kProbeStreak = 5;
constexpr uint32_t kProbes = 2;
/// What overlap may add to a graph's memory.
constexpr int64_t kOverlapBytes = int64_t{128} << 20;

}  // namespace

void Dispatch::run() {
  std::shared_ptr<const Variants> variants;
  {
    const std::lock_guard lock(cache_.mutex);
    uses_ = cache_.popularity.count(call_.signature.hash());
    entry_ = cache_.find(call_.signature);
    if (entry_) variants = entry_->variants;
  }
  if (!variants) return run_uncached();
  if (replay(*variants)) return;
  variants.reset();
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
    entry_->idle_observations = 0;
    entry_->debt = std::max(0, entry_->debt - 1);
    return true;
  }
  return false;
}

Gate::Inside Dispatch::enter_gate() {
  Gate::Inside inside = cache_.gate.try_enter();
  if (!inside) call_.unlocked([&] { inside = cache_.gate.enter(); });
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

/// The signature has no place in the cache.
void Dispatch::run_uncached() {
  const GraphedOptions& options = context_->options;
  std::unique_lock lock(cache_.mutex);
  ShapeGroup& shape_group = cache_.shape_group_of(call_.signature);
  shape_group.novel_streak = uses_ == 1 ? shape_group.novel_streak + 1 : 0;
  // A growing cache gives every call new shapes. Once some of them have been refused, the rest
  // go to their segments, unless one is used enough to deserve a try of its own.
  if (!options.strict && !shape_group.captured && shape_group.refusals >= kProbes &&
      uses_ <= 1U << std::min(2 * shape_group.refusals, 16U)) {
    lock.unlock();
    run_in_segments(call_);
    return;
  }
  const bool probe = !options.strict && !shape_group.captured &&
                     shape_group.novel_streak >= kProbeStreak &&
                     shape_group.novel_streak < kProbeStreak + static_cast<int>(kProbes);
  // Among far more signatures than there are places, some come twice by mere chance.
  cache_.signatures_met += uses_ == 1 ? 1 : 0;
  const bool crowded =
      std::cmp_greater(cache_.signatures_met, std::max(kCrowd, 2 * options.max_graphs));
  const bool due =
      uses_ >= std::min(options.warmup, kMaxCountedWarmup) + (crowded ? kUsesInCrowd : 0);
  if (due && context_->may_capture()) {
    entry_ = cache_.admit(call_.signature, options.max_graphs, dropped_);
    if (entry_) entry_->eager_calls = uses_ - 1;
  }
  lock.unlock();
  if (entry_) return miss();
  if (!context_->may_capture()) return run_call();
  if (due) context_->note("The cache is full (max_graphs), so rarer signatures run eagerly.");
  probe ? observe_call(true) : run_plainly();
}

/// The signature has a place, but no graph for this call.
void Dispatch::miss() {
  std::unique_lock lock(cache_.mutex);
  CallCache::remove(
      *entry_, [&](auto& v) { return std::ranges::find(stale_, v) != stale_.end(); }, dropped_);
  const auto fallback = entry_->fallback;
  const bool resting = fallback && entry_->rests();
  lock.unlock();
  stale_.clear();
  dropped_.clear();
  if (resting) return run_call();
  if (fallback && keeps_falling_back(*fallback)) return fall_back(*fallback);
  if (!context_->may_capture()) return run_call();
  if (ready_ && ready_->tape_cause != nullptr) {
    context_->explain(call_, {cache_.module, ready_->tape_cause.load(), "",
                              "Wrap the whole step, with its backward passes."});
    return run_call();
  }
  if (ready_) return busy_pairs_ < kMaxPairs ? capture(ready_) : run_call();

  lock.lock();
  const int64_t earlier = entry_->eager_calls++;
  const bool storm = entry_->idle_observations >= kMaxIdleObservations || entry_->debt >= kMaxDebt;
  lock.unlock();
  if (earlier + 1 < context_->options.warmup) return run_plainly();
  if (!storm) return observe_call(earlier > 0);

  Reason reason = differing_ ? differing_->difference()
                             : Reason{"", "its operators, or the address of a tensor,", "", ""};
  reason.cause = "finds " + reason.cause + " changed too often to keep a graph";
  reason.remedy =
      "Keep a value that changes in a GPU tensor, and change that in place; for a "
      "learning rate, use cg.capturable.";
  const Fallback split{Fallback::Kind::Segments, std::move(reason), {}, {}};
  refuse(split);
  fall_back(split);
}

bool Dispatch::keeps_falling_back(const Fallback& fallback) {
  if (!context_->may_capture() || fallback.kind == Fallback::Kind::TooSmall) return true;
  std::unique_lock lock(cache_.mutex);
  const bool looks = fallback.watch && entry_->looks();
  lock.unlock();
  const bool changed = looks && fallback.watch->check(call_) != Match::Holds;
  lock.lock();
  const bool due = entry_->fallback_calls > entry_->calls_until_retry;
  if (!due && !(changed && entry_->debt < kMaxDebt / 2)) return true;
  entry_->fallback.reset();
  entry_->idle_observations = std::min(entry_->idle_observations, kMaxIdleObservations - 2);
  entry_->debt = std::min(entry_->debt, kMaxDebt - 2 * kObservationDebt);
  return false;
}

void Dispatch::fall_back(const Fallback& fallback) {
  if (fallback.reason) context_->raise_if_strict(*fallback.reason);
  if (fallback.kind != Fallback::Kind::Segments) return run_call();
  if (run_in_segments(call_) || cache_.segment) return;
  const std::lock_guard lock(cache_.mutex);
  entry_->rest = calls_between_looks(entry_->fallback_calls);
}

void Dispatch::refuse(Fallback fallback) {
  if (fallback.reason && fallback.reason->module.empty()) fallback.reason->module = cache_.module;
  const auto shared = std::make_shared<const Fallback>(std::move(fallback));
  std::shared_ptr<const Fallback> previous;
  {
    const std::lock_guard lock(cache_.mutex);
    ShapeGroup& shape_group = cache_.shape_group_of(call_.signature);
    if (shared->kind == Fallback::Kind::Segments) ++shape_group.refusals;
    if (shared->kind == Fallback::Kind::TooSmall && cache_.replays == 0) cache_.too_small = true;
    if (entry_) {
      previous = std::exchange(entry_->fallback, shared);
      entry_->fallback_calls = entry_->rest = entry_->next_look = 0;
      entry_->calls_until_retry = (cache_.segment || shared->watch ? kFirstRareRetry : kFirstRetry)
                                  << std::min(2 * entry_->fallbacks++, 16);
      CallCache::remove(
          *entry_, [](const Variant& variant) { return !variant.captured; }, dropped_);
    }
  }
  if (!shared->note.empty()) context_->note(shared->note);
  if (shared->reason) context_->explain(call_, *shared->reason);
}

/// The first call is followed, so that the next one's state can be watched from its start.
void Dispatch::run_plainly() {
  std::unique_lock lock(cache_.mutex);
  const bool first = !std::exchange(cache_.followed, true);
  lock.unlock();
  const Gate::Inside inside = enter_gate();
  const std::unique_ptr<EffectMonitor> monitor = first ? call_.make_monitor() : nullptr;
  run_eagerly(call_, monitor.get());
  if (monitor) monitor->finish();
}

void Dispatch::observe_call(bool warm) {
  drop_dead_variants();
  Gate::Inside inside = enter_gate();
  Verdict verdict = observe(call_, {cache_.segment, warm});
  inside.reset();
  {
    const std::lock_guard lock(cache_.mutex);
    cache_.followed = true;
    const auto* unsettled = std::get_if<Unsettled>(&verdict);
    if (entry_ && (unsettled == nullptr || !unsettled->warming_up)) {
      ++entry_->idle_observations;
      entry_->debt += kObservationDebt;
    }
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
  settings.pool = alone ? nullptr : context_->shared_pool(seen.device);
  const int64_t growth = std::max<int64_t>(
      0, static_cast<int64_t>(seen.bytes - (settings.pool ? settings.pool->bytes() : 0)));
  const int64_t room = context_->room() - growth;
  if (room < 0) {
    lock.lock();
    cache_.displace(call_.signature, true, dropped_);
    lock.unlock();
    context_->note("Graph memory is at its limit (max_memory), so rarer signatures run eagerly.");
    return std::nullopt;
  }
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "read the device's free memory");
  // A capture cannot use the blocks that torch has cached, nor free them.
  if (static_cast<int64_t>(free) < 2 * growth + kOverlapBytes) {
    c10::cuda::CUDACachingAllocator::emptyCache();
  }
  settings.for_overlap = context_->options.optimize && room >= kOverlapBytes;
  settings.lends = seen.lends && !settings.pool;
  if (!settings.pool) {
    settings.pool = Pool::make_private(seen.device, current_options().enable_unified_memory);
  }
  return settings;
}

void Dispatch::capture(const std::shared_ptr<Observation>& seen) {
  const std::shared_ptr<Call> kept = seen->needs_tape ? call_.keep() : nullptr;
  if (seen->needs_tape && !kept) {
    refuse({Fallback::Kind::Eager,
            because("needs gradients", "Call it under torch::NoGradGuard or InferenceMode."),
            {},
            seen->watch});
    return miss();
  }
  auto turn = CaptureTurn::try_take();
  std::optional<RecorderSettings> settings = turn ? find_memory(*seen) : std::nullopt;
  if (settings) {
    call_.unlocked([&] {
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
  Recorded recorded = record(call_, *seen, *context_, *std::move(turn), *settings);
  const std::optional<Reason> reason = recorded.reason;
  const bool once = recorded.once;
  const bool made = recorded.made;
  Variant variant{seen, recorded.captured, nullptr};
  if (recorded.tape) {
    variant.pair = std::make_shared<Pair>(std::move(recorded), *settings, seen, context_, kept);
  }
  if (!made) {
    launch(variant);
  } else if (variant.captured) {
    replayed_ = true;  // In its trial.
    if (variant.pair) variant.pair->release();
  }
  if (reason) {
    refuse({Fallback::Kind::Segments, reason, {}, {}});
    context_->raise_if_strict(*reason);
  } else if (once) {
    const std::lock_guard lock(cache_.mutex);
    CallCache::remove(
        *entry_, [&](const Variant& v) { return v.seen == seen; }, dropped_);
  } else {
    keep(variant, settings->pool);
  }
}

void Dispatch::keep(const Variant& variant, const std::shared_ptr<Pool>& pool) {
  const c10::cuda::CUDAGuard device(pool->device());
  if (context_->room() < 0) {
    // A pool never shrinks, so the graphs that share it must go too.
    variant.seen->bytes = pool->bytes();
    pool->retire();
    return drop_dead_variants();
  }
  if (!variant.pair && variant.captured->outputs.loan() == nullptr) context_->share(pool);
  {
    const std::lock_guard lock(cache_.mutex);
    CallCache::remove(
        *entry_, [&](auto& v) { return v.seen == variant.seen && !v.captured; }, dropped_);
    CallCache::add(*entry_, variant);
    entry_->eager_calls = 0;
    cache_.shape_group_of(call_.signature).captured = true;
  }
  for (const auto& [filter, _] : context_->options.attributes) {
    if (cache_.segment || !variant.captured->graph->nodes(filter).empty()) continue;
    context_->explain(call_, because("has no node for the attribute filter " + filter.str(),
                                     "cg.graphs(wrapper)[0].nodes() lists the names."));
  }
}

}  // namespace cudagraph_ext::detail
