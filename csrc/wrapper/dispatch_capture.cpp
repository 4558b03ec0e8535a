// What a dispatch does on the way to a new graph: it observes, finds memory and captures.

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "../driver/devices.h"
#include "../exec/self_check.h"
#include "../policy/sizes.h"
#include "dispatch.h"

namespace cudagraph_ext::detail {
namespace {

/// Every call that misses looks at the families of its shape group.
constexpr size_t kMostFamilies = 32;

void add_pattern(Family& family, uint64_t pattern) {
  constexpr size_t kMostPatterns = 64;
  if (family.patterns.size() < kMostPatterns && std::ranges::count(family.patterns, pattern) == 0) {
    family.patterns.push_back(pattern);
  }
}

}  // namespace

struct Dispatch::Memory {
  RecorderSettings settings;
  std::shared_ptr<Lease> lease;  ///< Taken, for a call that needs a tape.
  bool has_own_pool = false;

  [[nodiscard]] bool has_lost_shared_pool() const {
    return settings.shares_pool && settings.pool->retired();
  }
};

void Dispatch::observe_call(bool warm) {
  work_ = event::Took::Work::Examination;
  drop_dead_variants();
  Gate::Inside inside = enter_gate();
  Verdict verdict =
      observe(call_, {cache_.segment, warm, precedent_ ? precedent_->watch : nullptr});
  inside.reset();
  if (const auto* found = std::get_if<std::shared_ptr<Observation>>(&verdict)) {
    const std::shared_ptr<Observation> seen = *found;
    if (std::ranges::any_of(seen->reads, &Read::is_exact_float)) verdict = judge_floats(seen);
    if (padding_ != nullptr && (!seen->steps.empty() || seen->stores)) {
      context_->padder.exclude_shape_group(call_.signature);
      context_->explain(
          call_, because("is not padded, since it has a store, a call step or a returned read",
                         "Do those outside the wrapped call."));
      verdict = Unsettled{};
    }
  }
  {
    const std::lock_guard lock(cache_.mutex);
    const auto* unsettled = std::get_if<Unsettled>(&verdict);
    const auto* seen = std::get_if<std::shared_ptr<Observation>>(&verdict);
    advance(event::Observed{unsettled != nullptr && unsettled->warming_up, seen != nullptr});
    if (seen != nullptr) join_family(*seen);
  }
  dropped_.clear();
  if (auto* fallback = std::get_if<Fallback>(&verdict)) refuse(std::move(*fallback));
}

/// Such a call is captured only once two observations agree.
Verdict Dispatch::judge_floats(const std::shared_ptr<Observation>& seen) {
  std::unique_lock lock(cache_.mutex);
  const auto earlier = entry_ ? std::exchange(entry_->reads, seen->reads) : std::nullopt;
  const bool waits = entry_ && !earlier && entry_->group->history.refusals == 0;
  lock.unlock();
  if (waits) return Unsettled{};
  const auto is_new = [&](const Read& read) {
    return read.is_exact_float() &&
           (!earlier || std::ranges::count(*earlier, read.bytes, &Read::bytes) == 0);
  };
  const auto changing = std::ranges::find_if(seen->reads, is_new);
  if (changing == seen->reads.end()) return seen;
  return Fallback{FallbackKind::Segments, changing->reason, {}, seen->watch};
}

/// Hold the cache's lock.
void Dispatch::join_family(const std::shared_ptr<Observation>& seen) {
  auto& families = shape_group()->families;
  if (!family_) {
    family_ = *families.insert(families.begin(), std::make_shared<Family>());
    if (families.size() > kMostFamilies) {
      dropped_.push_back(std::move(families.back()));
      families.pop_back();
    }
  }
  dropped_.push_back(std::exchange(family_->precedent, seen));
  add_pattern(*family_, seen->pattern);
  visit_family(*family_);
  if (family_->graph_bytes == 0) {
    family_->input_bytes = Inputs(call_.inputs).bytes();
    family_->graph_bytes = seen->bytes;
  }
  if (padding_ != nullptr) return;  // The observed call was not padded.
  if (!entry_) {
    if (limits_.max_graphs || limits_.warmup > Limits().warmup) return;
    entry_ = cache_.admit(call_.signature, group_, std::nullopt, dropped_);
  }
  cache_.forget_states(*entry_, dropped_);
  // With no place to spare, a new state of the signature takes that of its oldest.
  if (!entry_->variants->empty() && cache_.places() >= limits_.max_graphs.value_or(INT64_MAX)) {
    const auto oldest = entry_->variants->back().seen;
    cache_.remove(
        *entry_, [&](const Variant& v) { return v.seen == oldest; }, dropped_);
  }
  cache_.add(*entry_, {seen, family_, nullptr, nullptr}, dropped_);
}

/// What has spoilt one signature's graphs has often spoilt the others', which hold memory. It
/// looks at more of them for as long as it finds such.
void Dispatch::drop_dead_variants() {
  for (bool found = true; std::exchange(found, false);) {
    std::unique_lock lock(cache_.mutex);
    const auto entries = cache_.sample();
    for (const auto& entry : entries) {
      Variants dead = *entry->variants;
      lock.unlock();
      std::erase_if(dead, [](const Variant& variant) {
        return !variant.seen->watch->expired() && (!variant.captured || variant.captured->alive());
      });
      found |= !dead.empty();
      const auto kept = std::make_shared<const Variants>(std::move(dead));
      dropped_.push_back(kept);
      lock.lock();
      cache_.remove_stale(*entry, *kept, dropped_);
    }
    lock.unlock();
    dropped_.clear();
  }
}

void Dispatch::capture_member() {
  Call& call = padding_ != nullptr ? padded_call() : call_;
  std::unique_lock lock(cache_.mutex);
  const bool is_vouched_for = presumes(*precedent_);
  // Memory may grow faster than the inputs do, but seldom much faster.
  const double growth = static_cast<double>(Inputs(call.inputs).bytes()) /
                        static_cast<double>(std::max<size_t>(1, family_->input_bytes));
  const double bytes = static_cast<double>(family_->graph_bytes) * std::max(1.0, growth);
  lock.unlock();
  // A member that overflowed the shared pool would take it from all, so near the limit it is
  // measured first.
  const c10::cuda::CUDAGuard device(precedent_->device);
  const bool fits = growth <= 1 || bytes <= static_cast<double>(context_->memory.room());
  const auto seen = is_vouched_for && fits ? presume(*precedent_, call) : nullptr;
  if (seen) {
    seen->bytes = static_cast<size_t>(bytes);
    return capture(seen);
  }
  if (padding_ == nullptr) return observe_call(true);
  const auto observed = observe_padded(*precedent_);
  observed ? capture(observed) : run_call();
}

/// One whose pool no call is using, with that pool vacated.
std::shared_ptr<Lease> Dispatch::take_shared_lease(c10::DeviceIndex device) {
  std::unique_lock lock(cache_.mutex);
  std::erase_if(cache_.leases, [](const auto& weak) { return weak.expired(); });
  const auto leases = cache_.leases;
  lock.unlock();
  for (const auto& weak : leases) {
    const auto lease = weak.lock();
    const auto pool = lease ? lease->pool.lock() : nullptr;
    if (!pool || pool->device() != device || pool->retired() || !lease->try_take()) continue;
    std::erase_if(lease->tenants, [](const auto& tenant) {
      const auto pair = tenant.lock();
      return !pair || pair->vacate();
    });
    return lease;
  }
  return nullptr;
}

std::optional<Dispatch::Memory> Dispatch::find_memory(const Observation& seen) {
  const c10::cuda::CUDAGuard device(seen.device);
  Memory memory;
  RecorderSettings& settings = memory.settings;
  {
    const std::lock_guard lock(cache_.mutex);
    // A stray kernel of an extension's would run at once, in the memory of other graphs.
    const bool isolated =
        seen.foreign || seen.steps.resumes || !current_options().enable_memory_pooling;
    memory.has_own_pool = (seen.needs_tape || seen.leaves_alive) && !seen.foreign &&
                          (isolated || !cache_.must_share_pool(*entry_, *family_, dropped_));
    settings.shares_pool = !isolated && !memory.has_own_pool;
    settings.overlap_later = family_->history.captures > 0;
    settings.patterns = family_->patterns;
  }
  dropped_.clear();
  if (settings.shares_pool && seen.needs_tape) memory.lease = take_shared_lease(seen.device);
  if (settings.shares_pool && !seen.needs_tape) {
    settings.pool = context_->memory.shared_pool(seen.device);
  }
  if (memory.lease) settings.pool = memory.lease->pool.lock();
  const int64_t growth = std::max<int64_t>(
      0, static_cast<int64_t>(seen.bytes - (settings.pool ? settings.pool->bytes() : 0)));
  const int64_t room = context_->memory.room() - growth;
  if (room < 0) {
    if (memory.lease) memory.lease->release();
    context_->diagnostics.note(
        "Graph memory is at its limit (max_memory), so rarer signatures run eagerly.");
    const std::lock_guard lock(cache_.mutex);
    cache_.make_room(*entry_, dropped_);
    return std::nullopt;
  }
  if (growth > 0 && must_empty_cache(growth, static_cast<int64_t>(free_device_bytes()))) {
    c10::cuda::CUDACachingAllocator::emptyCache();
  }
  settings.module = cache_.module;
  settings.is_segment = cache_.segment;
  settings.for_overlap = context_->options.optimize && has_room_for_overlap(room);
  settings.spare_bytes = settings.pool && settings.overlap_later ? room / 2 : 0;
  settings.lends = seen.lends && !settings.shares_pool;
  if (!settings.pool) {
    settings.pool = Pool::make_private(seen.device, current_options().enable_unified_memory);
    if (seen.needs_tape) memory.lease = std::make_shared<Lease>(settings.pool);
    const std::lock_guard lock(cache_.mutex);
    if (memory.lease && settings.shares_pool) cache_.leases.push_back(memory.lease);
  }
  return memory;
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
  const bool is_new_member = seen->presumed && seen != ready_;
  // Without memory, the runs on the side would be for nothing.
  if (padding_ != nullptr && context_->memory.room() >= 0 &&
      !(is_new_member ? prepare_padded(*seen) : trusts_padding(*family_, *seen))) {
    return run_call();
  }
  auto turn = call_.claim_state() ? CaptureTurn::try_take() : std::nullopt;
  std::optional<Memory> memory = turn ? find_memory(*seen) : std::nullopt;
  std::shared_ptr<Lease> unused = memory ? memory->lease : nullptr;
  const auto release = c10::make_scope_exit([&] {
    if (unused) unused->release();
  });
  bool may = memory && (padding_ == nullptr || padding_->trims);
  if (may) {
    const bool uses_leaves = (seen->exclusive || seen->needs_tape) && !is_in_backward_pass();
    call_.frontend.unlocked([&] {
      may = (!seen->exclusive || turn->try_close(cache_.gate)) &&
            (!uses_leaves || turn->try_close(backward_gate())) && turn->try_close(device_gate());
    });
  }
  if (!may) {
    if (turn && !memory && padding_ != nullptr) {
      const std::lock_guard lock(cache_.mutex);
      entry_->needs_observation = true;  // That is kept, which ends the runs on the side.
    }
    turn.reset();
    dropped_.clear();
    return run_call();
  }
  work_ = event::Took::Work::Capture;
  if (is_new_member) {
    const std::lock_guard lock(cache_.mutex);
    advance(event::Presumed{});
    entry_->needs_observation = true;  // Until it has ended well.
  }
  Call& call = padding_ != nullptr ? padded_call() : call_;
  Onlookers onlookers(call_.frontend);
  RecorderSettings settings = memory->settings;
  if (call_.shares_state) settings.onlookers = &onlookers;
  CaptureOutcome outcome = record(call, *seen, *context_, *std::move(turn), std::move(settings));
  if (const auto* eager = std::get_if<RanEagerly>(&outcome)) {
    if (eager->on_other_path) {
      note_divergence(seen, memory->has_lost_shared_pool());
      const std::lock_guard lock(cache_.mutex);
      entry_->changing_read = eager->reason;
      return;
    }
    // An observed call that its own capture does not repeat speaks for no other.
    return forget(seen, eager->reason, !seen->presumed || memory->has_lost_shared_pool());
  }
  auto* once = std::get_if<GoodOnce>(&outcome);
  Recorded& recorded = once != nullptr ? once->recorded : std::get<Reusable>(outcome).recorded;
  if (padding_ != nullptr && !can_trim(*recorded.captured)) return run_call();
  const auto [tried, pattern, peak_bytes] =
      std::tuple(recorded.tried, recorded.pattern, recorded.peak_bytes);
  Variant variant{seen, family_, recorded.captured, nullptr, memory->has_own_pool};
  if (recorded.tape) {
    variant.pair = std::make_shared<Pair>(std::move(recorded), memory->settings, seen, context_,
                                          kept, memory->lease);
    memory->lease->tenants.push_back(variant.pair);
    if (!tried) unused.reset();  // The forward call has the lease now.
  }
  try {
    if (!tried) launch(variant);
  } catch (const CheckFailed& failure) {
    note_failure(variant, failure);
    note_divergence(seen, false);
    return run_call();
  }
  replayed_ = true;
  once != nullptr ? forget(seen, once->reason, memory->has_lost_shared_pool())
                  : keep(variant, *memory, pattern, peak_bytes);
}

void Dispatch::note_divergence(const std::shared_ptr<Observation>& seen, bool warns_family) {
  std::unique_lock lock(cache_.mutex);
  const bool may_wait = !warns_family && !seen->presumed && padding_ == nullptr;
  if (may_wait && advance(event::Diverged{}) != Action::Forget) return;
  lock.unlock();
  forget(seen, std::nullopt, warns_family);
}

/// Without a reason, the next call is observed anew. That also finds the reason of a surprise.
void Dispatch::forget(const std::shared_ptr<Observation>& seen, const std::optional<Reason>& reason,
                      bool warns_family) {
  {
    const std::lock_guard lock(cache_.mutex);
    cache_.remove(
        *entry_, [&](const Variant& v) { return v.seen == seen; }, dropped_);
    entry_->needs_observation = true;
    family_->history.surprises += seen->presumed ? 1 : 0;
    family_->history.wary |= warns_family;
  }
  if (!reason || seen->presumed) return;
  refuse({FallbackKind::Segments, reason, {}, {}});
  context_->diagnostics.raise_if_strict(*reason);
}

void Dispatch::keep(const Variant& variant, const Memory& memory, uint64_t pattern,
                    size_t peak_bytes) {
  const std::shared_ptr<Pool>& pool = memory.settings.pool;
  const c10::cuda::CUDAGuard device(pool->device());
  if (context_->memory.room_for_pools() < 0) {
    // A pool never shrinks, so the graphs that share it must go too.
    variant.seen->bytes = pool->bytes();
    pool->retire();
    return drop_dead_variants();
  }
  if (!variant.pair && variant.captured->outputs.loan() == nullptr &&
      variant.captured->launches == 1) {
    context_->memory.share(pool);
  }
  {
    const std::lock_guard lock(cache_.mutex);
    const auto is_draft = [&](const Variant& v) { return v.seen == variant.seen && !v.captured; };
    cache_.remove(*entry_, is_draft, dropped_);
    cache_.add(*entry_, variant, dropped_);
    if (variant.has_own_pool) entry_->group->pool_owners.push_back(entry_);
    entry_->needs_observation = false;
    entry_->changing_read.reset();
    ++family_->history.captures;
    add_pattern(*family_, pattern);
    if (variant.captured->inputs.bytes() >= family_->input_bytes) {
      family_->input_bytes = variant.captured->inputs.bytes();
      family_->graph_bytes = std::min(peak_bytes, pool->bytes());
    }
    advance(event::Captured{});
  }
  for (const auto& [filter, _] : context_->options.attributes) {
    if (cache_.segment || !variant.captured->graph->nodes(filter).empty()) continue;
    context_->explain(call_, because("has no node for the attribute filter " + filter.str(),
                                     "cg.graphs(wrapper)[0].nodes() lists the names."));
  }
}

}  // namespace cudagraph_ext::detail
