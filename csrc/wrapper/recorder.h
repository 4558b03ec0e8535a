#pragma once

#include <memory>
#include <optional>
#include <string>

#include <variant>

#include "../capture/capture.h"
#include "autograd/tape.h"
#include "captured_call.h"
#include "context.h"
#include "observation.h"
#include "steps/onlookers.h"

namespace cudagraph_ext::detail {

struct RecorderSettings {
  std::string module;  ///< The segment's.
  std::shared_ptr<Pool> pool;
  bool for_overlap = true;
  bool shares_pool = false;
  size_t spare_bytes = 0;          ///< As in `CaptureSettings`.
  bool overlap_later = false;      ///< As in `LaunchPlan`.
  std::vector<uint64_t> patterns;  ///< Those of the family, for a presumed observation.
  Onlookers* onlookers = nullptr;  ///< For a call with stores.
  bool is_segment = false;
  bool lends = false;  ///< Only in a pool that no other call uses.
  /// For a backward pass: the forward's stream, modules and activations.
  std::optional<c10::cuda::CUDAStream> stream;
  const ModulesBySequence* forward_modules = nullptr;
  const Births* forward_births = nullptr;
  std::function<void(uint64_t)> on_backward_node;
};

/// A call as a graph.
struct Recorded {
  std::shared_ptr<CapturedCall> captured;
  std::optional<Tape> tape;
  ModulesBySequence modules;
  Births births;
  SavedCheckpoints checkpoints;
  uint64_t pattern = 0;
  size_t peak_bytes = 0;
  bool ran_code = true;
  /// Whether the call holds its result, from a trial. If not, `captured` has yet to be run.
  bool tried = false;
};

// How a capture ends. A `reason` is why the next one would end no better.
struct Reusable {
  Recorded recorded;
};
struct GoodOnce {
  Recorded recorded;
  std::optional<Reason> reason;
};
/// There is no graph, and the call holds its result.
struct RanEagerly {
  std::optional<Reason> reason;
  bool on_other_path = false;  ///< The reason is only a read that was not as observed.
};
using CaptureOutcome = std::variant<Reusable, GoodOnce, RanEagerly>;

/// Captures a call that is expected to do what was `seen`. The user's code runs again for a trial,
/// and where the capture is thrown away. If it throws, its work so far has been done.
CaptureOutcome record(Call& call, const Observation& seen, WrapperContext& context,
                      CaptureTurn turn, RecorderSettings settings);

}  // namespace cudagraph_ext::detail
