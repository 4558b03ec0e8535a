#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <optional>

#include "../call.h"

// A wrapper's toggles, for the calls that have no graph.

namespace cudagraph_ext::detail {

/// Does `work`, which makes the call eagerly, and passes over the operators that the call's toggles
/// disable. Throws GraphError where that cannot be done, and then puts back the tensors that the
/// call has changed. `monitor` names the modules; without one, the call is asked for its own.
void run_eagerly(Call& call, c10::function_ref<void()> work, EffectMonitor* monitor = nullptr);

inline void run_eagerly(Call& call, EffectMonitor* monitor = nullptr) {
  run_eagerly(
      call, [&] { call.run(); }, monitor);
}

/// As `Call::run_segments`.
inline bool run_in_segments(Call& call, bool list_anew) {
  bool worthwhile = false;
  run_eagerly(call, [&] { worthwhile = call.run_segments(list_anew); });
  return worthwhile;
}

/// Does `work`, a replay's call step in this module and region, and passes over the operators that
/// are disabled by name.
void run_call_step(Call& call, const std::string& module, const std::string& region,
                   c10::function_ref<void()> work);

/// For a backward pass that is about to run eagerly, which cannot pass over anything.
void require_no_backward_toggle(const WrapperRules& rules);

/// The rules under which this thread is in such a call, or null.
const WrapperRules* skipping_rules();

/// Whether that call would pass over any operator at this point.
bool skips_everything();

/// Throws GraphError if that call may not launch a kernel outside any operator at this point.
void require_enabled_launch();

/// While it lives, no operator is passed over, since a graph has toggles of its own.
class SkippingPause {
 public:
  /// Throws GraphError if `inputs` come from an operator that was passed over.
  explicit SkippingPause(at::TensorList inputs);

 private:
  std::optional<c10::DebugInfoGuard> hidden_;
  std::optional<c10::impl::ForceDispatchKeyGuard> keys_;
};

}  // namespace cudagraph_ext::detail
