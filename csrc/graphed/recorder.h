#pragma once

#include <memory>
#include <optional>
#include <string>

#include "../graph/capture.h"
#include "ledger.h"
#include "observation.h"
#include "program.h"
#include "tape.h"

namespace cudagraph_ext::detail {

struct RecorderSettings {
  std::string module;  ///< The segment's.
  std::shared_ptr<Pool> pool;
  bool for_overlap = true;
  /// For a backward pass: the forward's stream and modules.
  std::optional<c10::cuda::CUDAStream> stream;
  const ModulesBySequence* forward_modules = nullptr;
  std::function<void(uint64_t)> on_backward_node;
};

/// How a capture ended. With a program, the call has yet to be made by running it. Without one,
/// it has been made and holds its result.
struct Recorded {
  std::shared_ptr<Program> program;
  std::optional<Tape> tape;
  ModulesBySequence modules;
  /// The program is good for this call only, if there is a reason or `once` is set.
  std::optional<Reason> reason;
  bool once = false;
  bool ran_code = true;
  Births births = {};
};

/// Captures a call that is expected to do what was `seen`. The user's code runs once, unless CUDA
/// or torch objects to the capture itself. If it throws, its work so far has been launched.
Recorded record(Call& call, const Observation& seen, Ledger& ledger, CaptureTurn turn,
                RecorderSettings settings);

}  // namespace cudagraph_ext::detail
