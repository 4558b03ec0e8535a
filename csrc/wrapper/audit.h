#pragma once

#include <optional>
#include <vector>

#include "../trace/tracer.h"
#include "call.h"

// What is asked of a call that has just run, be it observed or captured.

namespace cudagraph_ext::detail {

/// The layouts and flags of a call's inputs, which a graph cannot change for its caller.
class InputState {
 public:
  /// A tensor's place in autograd, and the number of hooks there.
  using History = std::pair<const void*, size_t>;

  explicit InputState(at::TensorList tensors);
  [[nodiscard]] bool holds(at::TensorList tensors) const;

 private:
  std::vector<std::pair<Placement, History>> states_;
};

/// What stands against capturing a call that has just run on `tensors`, beside the trace's own
/// objection. Both an observation and a capture must pass this. With `storing`, the watch of a call
/// that may have stores, it may have changed its arguments.
std::optional<Reason> audit(Call& call, at::TensorList tensors, const InputState& before,
                            const Trace& trace, const Outside& outside, Watch* storing);

/// Whether a result leaves a backward pass to the caller.
bool needs_tape(at::TensorList result, const Trace& trace);
std::optional<Reason> audit_result(at::TensorList result, const Trace& trace);

/// Why a call that changed what `watch` watches cannot be captured.
Reason changed_state(Watch& watch);

}  // namespace cudagraph_ext::detail
