#pragma once

#include <memory>

#include "call_cache.h"
#include "context.h"

namespace cudagraph_ext::detail {

/// Replays one call, whose signature is complete, or else does with it what the policy
/// says. The user's code and the frontend's never run under the cache's lock.
class Dispatch {
 public:
  Dispatch(const std::shared_ptr<WrapperContext>& context, CallCache& cache, Call& call)
      : context_(context), cache_(cache), call_(call) {}

  void run();
  /// For a call that has no signature, too.
  void run_segments();
  /// Whether it launched a graph of this cache's.
  [[nodiscard]] bool replayed() const { return replayed_; }

 private:
  bool replay(const Variants& variants);
  Gate::Inside enter_gate();
  void run_call();
  void launch(const Variant& variant);
  /// Hold the cache's lock for the first of these.
  Action advance(const Event& event);
  Action decide(const Event& event);
  void act(Action action);
  void admit();
  void miss(std::optional<bool> guards_changed = std::nullopt);
  void fall_back(const Fallback& fallback);
  void give_up();
  void refuse(Fallback fallback);
  void run_monitored();
  void observe_call(bool warm);
  void drop_dead_variants();
  void capture(const std::shared_ptr<Observation>& seen);
  std::optional<RecorderSettings> find_memory(const Observation& seen);
  Variant finish_call(const std::shared_ptr<Observation>& seen, Recorded recorded,
                      const RecorderSettings& settings, const std::shared_ptr<Call>& kept);
  void forget(const std::shared_ptr<Observation>& seen, const std::optional<Reason>& reason);
  void keep(const Variant& variant, const std::shared_ptr<Pool>& pool);

  const std::shared_ptr<WrapperContext>& context_;
  CallCache& cache_;
  Call& call_;
  std::shared_ptr<Entry> entry_;
  std::shared_ptr<const Fallback> fallback_;  ///< The entry's, as of the last decision.
  uint32_t uses_ = 0;
  std::shared_ptr<Observation> ready_;  ///< Matches this call, and has no graph that is free.
  std::shared_ptr<Watch> differing_;
  Variants stale_;
  Variants dropped_;
  size_t busy_pairs_ = 0;
  bool replayed_ = false;
};

}  // namespace cudagraph_ext::detail
