#pragma once

#include <vector>

#include "../capture/scratch.h"
#include "captured_call.h"
#include "rollback.h"

namespace cudagraph_ext::detail {

/// Tries a graph that holds an extension's work against the eager call, before any result of it is
/// used. A kernel on another stream misses the capture, and nothing else would show that.
class Trial {
 public:
  /// Before the capture, in which a stray kernel runs for real. `more` is other memory at stake.
  Trial(Call& call, const Observation& seen, const Births& more);

  /// Puts back all that the call can have changed.
  void undo();
  /// Replays the captured call, and then makes the call eagerly. It is left with eager's result.
  /// The graph gets a guard on the extensions' settings as they were before its capture.
  [[nodiscard]] bool passes(CapturedCall& captured);

  Scratch scratch;

 private:
  [[nodiscard]] Tensors outcome(Tensors results) const;
  [[nodiscard]] Tensors eager_outcome();
  /// Empty if the graph refuses to run. No other outcome agrees with that.
  [[nodiscard]] Tensors replayed_outcome(CapturedCall& captured);
  [[nodiscard]] bool varies(CapturedCall& captured, const Tensors& replayed);
  [[nodiscard]] bool agree(const Tensors& one, const Tensors& other,
                           const Tensors* eager_again = nullptr) const;

  Call& call_;
  const Observation& seen_;
  Rollback rollback_;
  ExtensionSettings settings_;
};

}  // namespace cudagraph_ext::detail
