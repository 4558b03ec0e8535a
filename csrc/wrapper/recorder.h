#pragma once

#include <memory>
#include <optional>
#include <string>

#include "../capture/capture.h"
#include "autograd/tape.h"
#include "captured_call.h"
#include "context.h"
#include "observation.h"

namespace cudagraph_ext::detail {

struct RecorderSettings {
  std::string module;  ///< The segment's.
  std::shared_ptr<Pool> pool;
  bool for_overlap = true;
  bool lends = false;  ///< Only in a pool that no other call uses.
  /// For a backward pass: the forward's stream, modules and activations.
  std::optional<c10::cuda::CUDAStream> stream;
  const ModulesBySequence* forward_modules = nullptr;
  const Births* forward_births = nullptr;
  std::function<void(uint64_t)> on_backward_node;
};

/// How a capture ended. Unless the call has been `made` and holds its result, that has yet to be
/// done by running the captured call.
struct Recorded {
  std::shared_ptr<CapturedCall> captured;
  std::optional<Tape> tape;
  ModulesBySequence modules;
  /// The captured call is good for this call only, if there is a reason or `once` is set.
  std::optional<Reason> reason;
  bool once = false;
  bool ran_code = true;
  Births births = {};
  bool made = true;
};

/// Captures a call that is expected to do what was `seen`. The user's code runs again for a trial,
/// and where the capture is thrown away. If it throws, its work so far has been done.
Recorded record(Call& call, const Observation& seen, WrapperContext& context, CaptureTurn turn,
                RecorderSettings settings);

}  // namespace cudagraph_ext::detail
