#include "call_cache.h"

#include <algorithm>

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kMaxShapeGroups = 1024;

}  // namespace

std::shared_ptr<Entry> CallCache::find(const Signature& signature) const {
  for (auto [at, end] = entries.equal_range(signature.hash()); at != end; ++at) {
    if (at->second->signature == signature) return at->second;
  }
  return nullptr;
}

ShapeGroupHistory& CallCache::shape_group_of(const Signature& signature) {
  if (shape_groups.size() > kMaxShapeGroups) shape_groups.clear();
  return shape_groups[signature.shape_group()];
}

Action CallCache::advance(const Limits& limits, const Signature* signature, Entry* entry,
                          const Event& event) {
  ShapeGroupHistory unused;
  ShapeGroupHistory& group = signature != nullptr ? shape_group_of(*signature) : unused;
  const auto [state, action] = next(
      {limits, history, group, entry != nullptr ? std::optional(entry->history) : std::nullopt},
      event);
  history = state.callable;
  group = state.group;
  if (entry != nullptr) entry->history = state.signature.value();
  return action;
}

size_t CallCache::size() const {
  size_t places = 0;
  for (const auto& [_, entry] : entries) {
    const Variants& variants = *entry->variants;
    // The pairs of one variant share its observation.
    const auto distinct = std::ranges::count_if(variants, [&](const Variant& variant) {
      return &*std::ranges::find(variants, variant.seen, &Variant::seen) == &variant;
    });
    places += std::max<size_t>(1, distinct);
  }
  return places;
}

std::shared_ptr<Entry> CallCache::admit(const Signature& signature, size_t limit,
                                        Variants& dropped) {
  if (size() >= limit && !displace(signature, false, dropped)) return nullptr;
  auto entry = std::make_shared<Entry>();
  entry->signature = signature;
  entries.emplace(signature.hash(), entry);
  return entry;
}

bool CallCache::displace(const Signature& signature, bool with_graphs, Variants& dropped) {
  auto least = entries.end();
  uint32_t least_uses = 0;
  for (auto at = entries.begin(); at != entries.end(); ++at) {
    const auto is_captured = [](const Variant& variant) { return variant.captured != nullptr; };
    if (at->first == signature.hash()) continue;
    if (with_graphs && std::ranges::none_of(*at->second->variants, is_captured)) continue;
    const uint32_t uses = popularity.peek(at->first);
    if (least == entries.end() || uses < least_uses)
      std::tie(least, least_uses) = std::pair(at, uses);
  }
  if (least == entries.end() || !displaces(popularity.peek(signature.hash()), least_uses)) {
    return false;
  }
  Entry& entry = *least->second;
  remove(
      entry, [](const Variant&) { return true; }, dropped);
  if (entry.fallback && entry.fallback->watch) {
    // Its watch, too, must die outside the lock.
    dropped.emplace_back().seen = std::make_shared<Observation>();
    dropped.back().seen->watch = entry.fallback->watch;
  }
  entries.erase(least);
  return true;
}

void CallCache::add(Entry& entry, Variant variant) {
  auto variants = std::make_shared<Variants>(*entry.variants);
  variants->push_back(std::move(variant));
  entry.variants = std::move(variants);
}

}  // namespace cudagraph_ext::detail
