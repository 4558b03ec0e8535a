#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "../policy/popularity.h"
#include "autograd/pair.h"
#include "observation.h"

namespace cudagraph_ext::detail {

/// A signature under one state of all that is watched. Until it is captured it has no graph.
struct Variant {
  std::shared_ptr<Observation> seen;
  std::shared_ptr<CapturedCall> captured;
  std::shared_ptr<Pair> pair;

  bool operator==(const Variant&) const = default;
};

using Variants = std::vector<Variant>;

/// One signature's place in the cache. The cache's lock protects it.
struct Entry {
  Signature signature;
  /// Replaced and never changed, so that guards are checked without the lock.
  std::shared_ptr<const Variants> variants = std::make_shared<Variants>();
  std::shared_ptr<const Fallback> fallback;
  int64_t fallback_calls = 0;     ///< Since `fallback` was set.
  int64_t calls_until_retry = 0;  ///< Counted from there too.
  int64_t next_look = 0;          ///< The count from which `looks` is true again.
  int64_t rest = 0;               ///< Calls that are to run plainly, with no look at anything.
  int fallbacks = 0;
  int64_t eager_calls = 0;    ///< Since its last capture.
  int idle_observations = 0;  ///< Since its last replay.
  /// Observations cost; replays pay them back. Too much debt ends the attempts for a while.
  int debt = 0;

  /// Counts a call under `fallback`, and returns whether it is one of the `rest`.
  bool rests() {
    ++fallback_calls;
    return std::exchange(rest, std::max<int64_t>(rest - 1, 0)) > 0;
  }

  /// Whether this call is to check the watch of `fallback`. That only tells when to try again.
  bool looks() {
    if (fallback_calls < next_look) return false;
    next_look = fallback_calls + calls_between_looks(fallback_calls);
    return true;
  }
};

/// What signatures that differ only in shapes and numbers have shown.
struct ShapeGroup {
  int novel_streak = 0;
  uint32_t refusals = 0;
  bool captured = false;
};

/// One callable that a wrapper replays, with its cache: the target, or a segment of it. Whatever
/// a member takes out of the cache it moves to `dropped`, to be destroyed after the lock is gone.
class CallCache {
 public:
  CallCache(std::string module, bool segment) : module(std::move(module)), segment(segment) {}

  [[nodiscard]] std::shared_ptr<Entry> find(const Signature& signature) const;
  [[nodiscard]] ShapeGroup& shape_group_of(const Signature& signature);
  /// The places in use: one for each variant, and one for a signature that has none.
  [[nodiscard]] size_t size() const;

  /// A new entry, if there is a place or it is used clearly more than some resident.
  std::shared_ptr<Entry> admit(const Signature& signature, size_t limit, Variants& dropped);
  /// Drops the least used other signature, if this one is used clearly more.
  bool displace(const Signature& signature, bool with_graphs, Variants& dropped);
  static void add(Entry& entry, Variant variant);
  template <class Predicate>
  static void remove(Entry& entry, Predicate predicate, Variants& dropped) {
    auto kept = std::make_shared<Variants>();
    for (const Variant& variant : *entry.variants) {
      (predicate(variant) ? dropped : *kept).push_back(variant);
    }
    entry.variants = std::move(kept);
  }

  const std::string module;
  const bool segment;
  std::atomic<int64_t> replays = 0;
  std::atomic<bool> too_small = false;  ///< It was, and it has never been captured.
  /// The calls that run eagerly are inside, and an exclusive capture closes it.
  Gate gate;

  std::mutex mutex;
  std::unordered_multimap<uint64_t, std::shared_ptr<Entry>> entries;
  std::unordered_map<uint64_t, ShapeGroup> shape_groups;
  Popularity popularity;
  size_t signatures_met = 0;  ///< How many signatures it has met.
  bool followed = false;      ///< Whether the frontend has seen which code a call runs.
};

}  // namespace cudagraph_ext::detail
