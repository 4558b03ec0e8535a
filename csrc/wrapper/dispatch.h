#pragma once

#include <memory>

#include "call_cache.h"
#include "context.h"

namespace cudagraph_ext::detail {

/// Takes one call, whose signature is complete, to a replay, a capture, an observation, its
/// segments or a plain run. The user's code and the frontend's never run under the cache's lock.
class Dispatch {
 public:
  Dispatch(const std::shared_ptr<WrapperContext>& context, CallCache& cache, Call& call)
      : context_(context), cache_(cache), call_(call) {}

  void run();
  /// Whether it launched a graph of this cache's.
  [[nodiscard]] bool replayed() const { return replayed_; }

 private:
  bool replay(const Variants& variants);
  Gate::Inside enter_gate();
  void run_call();
  void launch(const Variant& variant);
  void miss();
  void run_uncached();
  bool keeps_falling_back(const Fallback& fallback);
  void fall_back(const Fallback& fallback);
  void refuse(Fallback fallback);
  void run_plainly();
  void observe_call(bool warm);
  void drop_dead_variants();
  void capture(const std::shared_ptr<Observation>& seen);
  std::optional<RecorderSettings> find_memory(const Observation& seen);
  void keep(const Variant& variant, const std::shared_ptr<Pool>& pool);

  const std::shared_ptr<WrapperContext>& context_;
  CallCache& cache_;
  Call& call_;
  std::shared_ptr<Entry> entry_;
  uint32_t uses_ = 0;
  std::shared_ptr<Observation> ready_;  ///< Matches this call, and has no graph that is free.
  std::shared_ptr<Watch> differing_;
  Variants stale_;
  Variants dropped_;
  size_t busy_pairs_ = 0;
  bool replayed_ = false;
};

}  // namespace cudagraph_ext::detail
