#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "../../policy/popularity.h"
#include "../autograd/pair.h"
#include "family.h"

namespace cudagraph_ext::detail {

/// A signature under one state of all that is watched. Until it is captured it has no graph.
struct Variant {
  std::shared_ptr<Observation> seen;
  std::shared_ptr<Family> family;
  std::shared_ptr<CapturedCall> captured;
  std::shared_ptr<Pair> pair;
  bool has_own_pool = false;  ///< For the sake of its gradients or activations.

  bool operator==(const Variant&) const = default;
};

using Variants = std::vector<Variant>;
using VariantTest = c10::function_ref<bool(const Variant&)>;

/// What was taken out of a cache under its lock, to be destroyed once that is gone.
using Dropped = std::vector<std::shared_ptr<const void>>;

/// One signature's place in the cache. The cache's lock protects it.
struct Entry {
  Signature signature;
  std::shared_ptr<ShapeGroup> group;  ///< Never changes.
  /// The newest state first. Replaced and never changed, so guards are checked without the lock.
  std::shared_ptr<const Variants> variants = std::make_shared<Variants>();
  std::shared_ptr<const Fallback> fallback;  ///< The latest; `history` says whether it stands.
  SignatureHistory history;
  bool needs_observation = false;  ///< Its family's precedent has not served for it.
  std::optional<std::vector<Read>>
      reads;                            ///< Those of its latest observation with floats among them.
  std::optional<Reason> changing_read;  ///< Why a graph or an observation has last been no use.
  int64_t last_use = 0;
  /// Since when it has found no memory, and in how many calls.
  int64_t waiting_since = 0;
  int waits = 0;
  std::optional<size_t> place;  ///< In the cache's list, while it is there.
};

/// One callable that a wrapper replays, with its cache: the target, or a segment of it. Hold
/// `mutex` for all members but `replays`, `inner_hooks` and `gate`.
class CallCache {
 public:
  CallCache(std::string module, bool segment) : module(std::move(module)), segment(segment) {}

  struct Found {
    std::shared_ptr<Entry> entry;
    std::shared_ptr<ShapeGroup> group;  ///< Only if there is no entry.
    uint32_t uses = 0;                  ///< Only if there is no entry, or under `max_graphs`.
  };
  /// Counts a call, and now and then forgets what has gone out of use.
  Found look_up(const Signature& signature, const Limits& limits, Dropped& dropped);
  /// Gives the policy an event, and keeps its new state. `group` and `entry` may be null if the
  /// event is not about them.
  Action advance(const Limits& limits, ShapeGroup* group, Entry* entry, const Event& event);

  /// The signature's entry, or a new one if there is a place or it is used clearly more than some
  /// resident.
  std::shared_ptr<Entry> admit(const Signature& signature, std::shared_ptr<ShapeGroup> group,
                               std::optional<int64_t> max_graphs, Dropped& dropped);
  /// The places in use: one for each variant, and one for a signature that has none.
  [[nodiscard]] int64_t places() const { return places_; }
  /// For an entry that has found no memory. Once that has happened a few times, it drops graphs
  /// that have not been used meanwhile.
  void make_room(Entry& entry, Dropped& dropped);

  void add(Entry& entry, Variant variant, Dropped& dropped);
  void remove(Entry& entry, VariantTest test, Dropped& dropped);
  void remove_stale(Entry& entry, const Variants& stale, Dropped& dropped) {
    remove(
        entry, [&](const Variant& it) { return std::ranges::count(stale, it) > 0; }, dropped);
  }
  /// Drops the graphs of states that have not come back.
  void forget_states(Entry& entry, Dropped& dropped);
  /// Whether a graph of this entry and family, which leaves something alive, is to share a pool.
  /// When that becomes so, the group's graphs that have their own are dropped.
  bool must_share_pool(Entry& entry, const Family& family, Dropped& dropped);
  void remove_shape_group(const ShapeGroup& group, Dropped& dropped);
  /// The next few entries, in a circle.
  [[nodiscard]] std::vector<std::shared_ptr<Entry>> sample();
  [[nodiscard]] std::optional<Reason> complaint() const;
  void clear(Dropped& dropped);

  const std::string module;
  const bool segment;
  std::atomic<int64_t> replays = 0;
  /// Whether a caller has hooked a result that went into another, which only an observation finds.
  const std::shared_ptr<std::atomic<bool>> inner_hooks = std::make_shared<std::atomic<bool>>();
  /// The calls that run eagerly are inside, and an exclusive capture closes it.
  Gate gate;

  std::mutex mutex;
  std::vector<std::weak_ptr<Lease>> leases;  ///< Of the pools that pairs share.

 private:
  [[nodiscard]] std::shared_ptr<Entry> find(const Signature& signature) const;
  std::shared_ptr<ShapeGroup> group_of(const Signature& signature, Dropped& dropped);
  void set_variants(Entry& entry, Variants variants, Dropped& dropped);
  void erase(std::shared_ptr<Entry> entry, Dropped& dropped);
  bool displace(const Signature& signature, Dropped& dropped);

  std::vector<std::shared_ptr<Entry>> entries_;
  std::unordered_multimap<uint64_t, std::shared_ptr<Entry>> by_hash_;
  std::unordered_map<uint64_t, std::shared_ptr<ShapeGroup>> groups_;
  size_t hand_ = 0;
  int64_t places_ = 0;
  int64_t calls_ = 0;
  Popularity popularity_;
  CallableHistory history_;
};

}  // namespace cudagraph_ext::detail
