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

#include "../policy/cache_policy.h"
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
  std::shared_ptr<const Fallback> fallback;  ///< The latest; `history` says whether it stands.
  SignatureHistory history;
};

/// One callable that a wrapper replays, with its cache: the target, or a segment of it. Whatever
/// a member takes out of the cache it moves to `dropped`, to be destroyed after the lock is gone.
class CallCache {
 public:
  CallCache(std::string module, bool segment) : module(std::move(module)), segment(segment) {}

  [[nodiscard]] std::shared_ptr<Entry> find(const Signature& signature) const;
  [[nodiscard]] ShapeGroupHistory& shape_group_of(const Signature& signature);
  /// Gives the policy an event, and keeps its new state. `signature` and `entry` may be null if the
  /// event is not about them.
  Action advance(const Limits& limits, const Signature* signature, Entry* entry,
                 const Event& event);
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
  /// The calls that run eagerly are inside, and an exclusive capture closes it.
  Gate gate;

  std::mutex mutex;
  std::unordered_multimap<uint64_t, std::shared_ptr<Entry>> entries;
  std::unordered_map<uint64_t, ShapeGroupHistory> shape_groups;
  Popularity popularity;
  CallableHistory history;
};

}  // namespace cudagraph_ext::detail
