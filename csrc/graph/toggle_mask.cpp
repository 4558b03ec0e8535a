#include "toggle_mask.h"

#include <algorithm>

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kMostVerdicts = 16384;

/// SplitMix64's finalizer.
uint64_t scatter_bits(uint64_t word) {
  word += 0x9e3779b97f4a7c15ULL;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9ULL;
  word = (word ^ (word >> 27)) * 0x94d049bb133111ebULL;
  return word ^ (word >> 31);
}

}  // namespace

std::vector<ToggleRule> ToggleMask::rules() const {
  std::vector<ToggleRule> rules;
  rules.reserve(rules_.size());
  for (const auto& [key, rule] : rules_) rules.push_back(rule);
  std::ranges::sort(rules, {}, &ToggleRule::serial);
  return rules;
}

std::optional<StarvedReader> ToggleMask::starved_by(std::span<const uint32_t> nodes, bool enabled) {
  uint64_t hash = hash_;
  for (const uint32_t node : nodes) {
    if (enabled_[node] != enabled) hash ^= scatter_bits(node);
  }
  if (hash == hash_ || hash == 0) return std::nullopt;

  // Complemented, so that no mask's hash is scattered to a node's.
  const uint64_t change = scatter_bits(~hash_) ^ hash;
  if (const auto known = verdicts_.find(change); known != verdicts_.end()) return known->second;
  std::vector<bool> after = enabled_;
  for (const uint32_t node : nodes) after[node] = enabled;
  const auto verdict = find_starved_reader(*program_, enabled_, after);
  if (verdicts_.size() >= kMostVerdicts) verdicts_.clear();
  return verdicts_[change] = verdict;
}

std::optional<StarvedReader> ToggleMask::starved() const {
  if (all_enabled()) return std::nullopt;
  return find_starved_reader(*program_, std::vector<bool>(enabled_.size(), true), enabled_);
}

void ToggleMask::set(const std::shared_ptr<const Selector>& selector,
                     std::span<const uint32_t> nodes, bool enabled, bool forced) {
  for (const uint32_t node : nodes) {
    if (enabled_[node] == enabled) continue;
    enabled_[node] = enabled;
    hash_ ^= scatter_bits(node);
    enabled ? --disabled_count_ : ++disabled_count_;
  }
  forced_ = (forced_ || forced) && !all_enabled();
  if (all_enabled()) {
    // Not `clear`, whose time is that of the most rules there ever were.
    rules_.erase(rules_.begin(), rules_.end());
  } else {
    rules_[selector->key] = {selector, enabled, next_serial_++};
  }
}

}  // namespace cudagraph_ext::detail
