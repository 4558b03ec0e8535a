#include "popularity.h"

#include <algorithm>
#include <utility>

namespace cudagraph_ext::detail {
namespace {

constexpr uint64_t kHalfLife = 1024;

/// A count is at most this over the uses since its last one. Chance alone hardly ever leaves a gap
/// so long, so the bound only bites when a signature has really gone out of use.
constexpr uint64_t kPatience = 16 * kHalfLife;

/// Well above the noise in small counts, and above what a capture costs in eager calls.
constexpr uint64_t kMargin = 24;

}  // namespace

uint64_t Popularity::bucket_of(uint64_t hash) noexcept {
  return (hash * 0x9E3779B97F4A7C15ULL) >> (64 - kBucketBits);
}

uint32_t Popularity::aged(const Slot& slot) const noexcept {
  if (slot.count == 0) return 0;
  const uint64_t last_use = slot.last_use;
  const uint64_t halvings = std::min<uint64_t>(uses_ / kHalfLife - last_use / kHalfLife, 16);
  const uint64_t absence = uses_ - last_use;
  uint64_t count = static_cast<uint64_t>(slot.count) >> halvings;
  if (count * absence > kPatience) count = kPatience / absence;
  return static_cast<uint32_t>(std::max<uint64_t>(count, 1));
}

uint32_t Popularity::count(uint64_t hash) noexcept {
  ++uses_;
  Bucket& bucket = buckets_[bucket_of(hash)];
  auto slot = std::ranges::find(bucket, hash, &Slot::hash);
  if (slot == bucket.end()) {
    slot = std::ranges::min_element(bucket, {}, [&](const Slot& other) {
      return std::pair<uint32_t, uint64_t>(aged(other), +other.last_use);
    });
    *slot = {};
  }
  const uint32_t count = aged(*slot) + 1;
  *slot = {hash, count, uses_};
  return count;
}

uint32_t Popularity::peek(uint64_t hash) const noexcept {
  const Bucket& bucket = buckets_[bucket_of(hash)];
  const auto slot = std::ranges::find(bucket, hash, &Slot::hash);
  return slot == bucket.end() ? 0 : aged(*slot);
}

bool displaces(uint32_t candidate, uint32_t least_used) noexcept {
  return candidate >= 2 * uint64_t{least_used} + kMargin;
}

}  // namespace cudagraph_ext::detail
