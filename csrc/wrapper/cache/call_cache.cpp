#include "call_cache.h"

#include <algorithm>
#include <set>

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kSpareShapeGroups = 1024;
constexpr size_t kSample = 32;
constexpr int64_t kCallsPerSweep = 256;
constexpr int kWaitsForMemory = 6;
/// A loop with one shape and a short last batch keeps the speed of lent gradients.
constexpr size_t kMostOwnPools = 2;

/// The pairs of one variant share its observation.
int64_t places_of(const Variants& variants) {
  const auto distinct = std::ranges::count_if(variants, [&](const Variant& variant) {
    return &*std::ranges::find(variants, variant.seen, &Variant::seen) == &variant;
  });
  return std::max<int64_t>(1, distinct);
}

}  // namespace

std::shared_ptr<Entry> CallCache::find(const Signature& signature) const {
  for (auto [at, end] = by_hash_.equal_range(signature.hash()); at != end; ++at) {
    if (at->second->signature == signature) return at->second;
  }
  return nullptr;
}

std::shared_ptr<ShapeGroup> CallCache::group_of(const Signature& signature, Dropped& dropped) {
  if (groups_.size() > 2 * entries_.size() + kSpareShapeGroups) {
    for (auto& [_, group] : groups_) {
      if (group.use_count() == 1) dropped.push_back(std::move(group));
    }
    std::erase_if(groups_, [](const auto& it) { return !it.second; });
  }
  auto& group = groups_[signature.shape_group()];
  if (!group) group = std::make_shared<ShapeGroup>();
  return group;
}

CallCache::Found CallCache::look_up(const Signature& signature, const Limits& limits,
                                    Dropped& dropped) {
  if (++calls_ % kCallsPerSweep == 0 && limits.may_capture) [[unlikely]] {
    for (const auto& entry : sample()) {
      forget_states(*entry, dropped);
      if (calls_ - entry->last_use > kLongestAbsence) erase(entry, dropped);
    }
  }
  Found found{find(signature), nullptr};
  if (found.entry) {
    found.entry->last_use = calls_;
  } else {
    found.group = group_of(signature, dropped);
  }
  ++(found.entry ? found.entry->group : found.group)->states.calls;
  if (!found.entry || limits.max_graphs) found.uses = popularity_.count(signature.hash());
  return found;
}

Action CallCache::advance(const Limits& limits, ShapeGroup* group, Entry* entry,
                          const Event& event) {
  const auto [state, action] =
      next({limits, history_, group != nullptr ? group->history : ShapeGroupHistory(),
            entry != nullptr ? std::optional(entry->history) : std::nullopt},
           event);
  history_ = state.callable;
  if (group != nullptr) group->history = state.group;
  if (entry != nullptr) entry->history = state.signature.value();
  return action;
}

std::vector<std::shared_ptr<Entry>> CallCache::sample() {
  std::vector<std::shared_ptr<Entry>> some(std::min(kSample, entries_.size()));
  for (auto& entry : some) entry = entries_[hand_++ % entries_.size()];
  return some;
}

std::shared_ptr<Entry> CallCache::admit(const Signature& signature,
                                        std::shared_ptr<ShapeGroup> group,
                                        std::optional<int64_t> max_graphs, Dropped& dropped) {
  if (auto entry = find(signature)) return entry;  // Another thread was quicker.
  if (max_graphs && places_ >= *max_graphs && !displace(signature, dropped)) return nullptr;
  auto entry = std::make_shared<Entry>();
  entry->signature = signature;
  entry->group = std::move(group);
  entry->last_use = calls_;
  entry->place = entries_.size();
  entries_.push_back(entry);
  by_hash_.emplace(signature.hash(), entry);
  ++places_;
  return entry;
}

void CallCache::erase(std::shared_ptr<Entry> entry, Dropped& dropped) {
  set_variants(*entry, {}, dropped);
  --places_;
  entries_.back()->place = entry->place;
  entries_[entry->place.value()] = entries_.back();
  entries_.pop_back();
  entry->place.reset();
  auto at = by_hash_.equal_range(entry->signature.hash()).first;
  while (at->second != entry) ++at;
  by_hash_.erase(at);
  dropped.push_back(std::move(entry));
}

bool CallCache::displace(const Signature& signature, Dropped& dropped) {
  const auto uses = [&](const auto& entry) { return popularity_.peek(entry->signature.hash()); };
  const auto least = std::ranges::min(sample(), {}, uses);
  if (!displaces(popularity_.peek(signature.hash()), uses(least))) return false;
  erase(least, dropped);
  return true;
}

void CallCache::make_room(Entry& entry, Dropped& dropped) {
  if (entry.waits++ == 0) entry.waiting_since = calls_;
  if (entry.waits < kWaitsForMemory) return;
  entry.waits = 0;
  for (const auto& other : sample()) {
    const bool has_graph =
        std::ranges::any_of(*other->variants, [](auto& v) { return !!v.captured; });
    if (has_graph && other->last_use < entry.waiting_since) erase(other, dropped);
  }
}

void CallCache::set_variants(Entry& entry, Variants variants, Dropped& dropped) {
  if (entry.place) places_ += places_of(variants) - places_of(*entry.variants);
  dropped.push_back(std::exchange(entry.variants, std::make_shared<Variants>(std::move(variants))));
}

// The variants of one state stay oldest first, so that a call takes the pair that it took before.
void CallCache::add(Entry& entry, Variant variant, Dropped& dropped) {
  Variants variants = *entry.variants;
  const auto last =
      std::ranges::find(variants.rbegin(), variants.rend(), variant.family, &Variant::family);
  variants.insert(last.base(), std::move(variant));
  set_variants(entry, std::move(variants), dropped);
}

void CallCache::remove(Entry& entry, VariantTest test, Dropped& dropped) {
  if (std::ranges::none_of(*entry.variants, test)) return;
  Variants kept;
  std::ranges::remove_copy_if(*entry.variants, std::back_inserter(kept), test);
  set_variants(entry, std::move(kept), dropped);
}

void CallCache::forget_states(Entry& entry, Dropped& dropped) {
  const auto is_old = [&](const Variant& variant) {
    return is_forgotten(entry.group->states, variant.family->history, variant.has_own_pool);
  };
  remove(entry, is_old, dropped);
}

bool CallCache::must_share_pool(Entry& entry, const Family& family, Dropped& dropped) {
  ShapeGroup& group = *entry.group;
  if (group.shares_pools) return true;
  std::set<std::shared_ptr<Entry>> owners;
  std::set<std::pair<const Entry*, const Family*>> pools{{&entry, &family}};
  for (const auto& weak : std::exchange(group.pool_owners, {})) {
    const auto owner = weak.lock();
    if (!owner) continue;
    dropped.push_back(owner);
    forget_states(*owner, dropped);
    for (const Variant& variant : *owner->variants) {
      if (!variant.has_own_pool) continue;
      pools.emplace(owner.get(), variant.family.get());
      owners.insert(owner);
    }
  }
  group.shares_pools = pools.size() > kMostOwnPools;
  for (const auto& owner : owners) {
    if (group.shares_pools) {
      remove(
          *owner, [](const Variant& variant) { return variant.has_own_pool; }, dropped);
    } else {
      group.pool_owners.push_back(owner);
    }
  }
  return group.shares_pools;
}

void CallCache::remove_shape_group(const ShapeGroup& group, Dropped& dropped) {
  for (const auto& entry : std::vector(entries_)) {
    if (entry->group.get() == &group) erase(entry, dropped);
  }
}

std::optional<Reason> CallCache::complaint() const {
  for (const auto& [_, group] : groups_) {
    // Where no signature could be captured, their number is not the trouble.
    if (group->history.refusals > 0 && !group->history.captured) continue;
    if (auto reason = group->traffic.complaint(!segment)) {
      reason->module = module;
      return reason;
    }
  }
  return std::nullopt;
}

void CallCache::clear(Dropped& dropped) {
  while (!entries_.empty()) erase(entries_.back(), dropped);
  for (auto& [_, group] : std::exchange(groups_, {})) dropped.push_back(std::move(group));
  leases.clear();
  popularity_ = {};
  history_ = {.monitored = history_.monitored};
  *inner_hooks = false;
}

}  // namespace cudagraph_ext::detail
