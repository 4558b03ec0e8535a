#pragma once

#include <memory>

#include "cache/call_cache.h"
#include "context.h"

namespace cudagraph_ext::detail {

/// Replays one call, whose signature is complete, or else does with it what the policy
/// says. The user's code and the frontend's never run under the cache's lock.
class Dispatch {
 public:
  /// With `padding`, the signature is the padded one. Only graphs see the padded inputs.
  Dispatch(const std::shared_ptr<WrapperContext>& context, CallCache& cache, Call& call,
           Padding* padding = nullptr)
      : context_(context),
        cache_(cache),
        call_(call),
        padding_(padding),
        limits_(context->limits(cache.segment)) {}

  void run();
  /// For a call that has no signature, too.
  void run_segments();
  /// Whether it launched a graph of this cache's.
  [[nodiscard]] bool replayed() const { return replayed_; }
  /// Set if it was a replay and nothing else: the GPU's nanoseconds for one, or zero.
  [[nodiscard]] std::optional<int64_t> gpu_time() const { return gpu_time_; }
  /// Why it ran eagerly, if that was a fallback.
  [[nodiscard]] std::shared_ptr<const Reason> cause() const {
    return {cause_, cause_ && cause_->reason ? &*cause_->reason : nullptr};
  }

 private:
  [[nodiscard]] ShapeGroup* shape_group() const { return (entry_ ? entry_->group : group_).get(); }
  bool replay(const Variants& variants);
  Gate::Inside enter_gate();
  void run_call(EffectMonitor* monitor = nullptr);
  void launch(const Variant& variant);
  void note_failure(const Variant& variant, const CheckFailed& failure);
  /// Hold the cache's lock for the first three of these.
  [[nodiscard]] bool presumes(const Observation& precedent) const;
  Action advance(const Event& event);
  void visit_family(Family& family);
  Action decide(const Event& event);
  void act(Action action);
  void meet_uncached();
  void admit();
  void find_family();
  void miss(std::optional<bool> guards_changed = std::nullopt);
  void fall_back(const Fallback& fallback);
  void give_up();
  void refuse(Fallback fallback);

  // In dispatch_capture.cpp.
  void observe_call(bool warm);
  Verdict judge_floats(const std::shared_ptr<Observation>& seen);
  void join_family(const std::shared_ptr<Observation>& seen);
  void drop_dead_variants();
  void capture_member();
  void capture(const std::shared_ptr<Observation>& seen);
  struct Memory;
  std::optional<Memory> find_memory(const Observation& seen);
  std::shared_ptr<Lease> take_shared_lease(c10::DeviceIndex device);
  void note_divergence(const std::shared_ptr<Observation>& seen, bool warns_family);
  void forget(const std::shared_ptr<Observation>& seen, const std::optional<Reason>& reason,
              bool warns_family);
  void keep(const Variant& variant, const Memory& memory, uint64_t pattern, size_t peak_bytes);

  // In padding/dispatch_padding.cpp.
  PaddedCall& padded_call();
  bool on_the_side(const Observation& seen, c10::function_ref<void()> work);
  bool trusts_padding(Family& family, const Observation& seen);
  bool prepare_padded(const Observation& seen);
  std::shared_ptr<Observation> observe_padded(const Observation& precedent);
  bool can_trim(const CapturedCall& captured);
  void share_trims(Family& family, Trims trims);
  void stop_padding(const std::string& cause);
  void launch_padded(const Variant& variant);

  const std::shared_ptr<WrapperContext>& context_;
  CallCache& cache_;
  Call& call_;
  Padding* padding_;
  const Limits limits_;
  std::unique_ptr<PaddedCall> padded_call_;
  std::shared_ptr<Entry> entry_;
  std::shared_ptr<ShapeGroup> group_;         ///< Set only if the call began without an entry.
  std::shared_ptr<const Fallback> fallback_;  ///< The entry's, as of the last decision.
  uint32_t uses_ = 0;
  std::shared_ptr<Observation> ready_;      ///< Matches this call, and has no graph that is free.
  std::shared_ptr<Family> family_;          ///< Its watch holds for this call.
  std::shared_ptr<Observation> precedent_;  ///< The family's, if its watch is current too.
  bool may_presume_ = false;
  std::shared_ptr<Watch> differing_;
  bool other_states_ = false;
  Variants stale_;
  Dropped dropped_;
  size_t busy_pairs_ = 0;
  std::vector<const Observation*> failed_paths_;
  event::Took::Work work_ = event::Took::Work::Eager;
  bool replayed_ = false;
  std::optional<int64_t> gpu_time_;
  std::shared_ptr<const Fallback> cause_;
};

}  // namespace cudagraph_ext::detail
