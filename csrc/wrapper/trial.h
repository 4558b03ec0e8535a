#pragma once

#include <vector>

#include "../capture/scratch.h"
#include "../compat/saved_tensors.h"
#include "captured_call.h"
#include "observation.h"

namespace cudagraph_ext::detail {

/// Tries a graph that holds an extension's work against the eager call, before any result of it is
/// used. A kernel on another stream misses the capture, and nothing else would show that. Such a
/// call has no side effects in Python, so only its tensors and generators are put back between
/// runs.
class Trial {
 public:
  /// Before the capture, in which a stray kernel runs for real. `more` is other memory at stake.
  Trial(Call& call, const Observation& seen, const Births& more);

  /// Puts back all that the call can have changed.
  void undo();
  /// Replays the captured call, and then makes the call eagerly. It is left with eager's result.
  [[nodiscard]] bool passes(CapturedCall& captured);

  Scratch scratch;

 private:
  void save(const at::Tensor& tensor);
  [[nodiscard]] Tensors outcome(Tensors results) const;
  [[nodiscard]] Tensors eager_outcome();
  [[nodiscard]] bool agree(const Tensors& one, const Tensors& other,
                           const Tensors* eager_again = nullptr) const;

  Call& call_;
  const Observation& seen_;
  SavedTensors values_;
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
  std::vector<std::pair<at::Tensor, at::Tensor>> gradients_;  ///< A leaf, and its `.grad`.
  std::vector<std::pair<at::Generator, Position>> positions_;
};

/// Whether a kernel outside any operator was given memory that no guard covers.
bool uses_unknown_memory(Tracer& tracer, bool only_if_seen_launched);

/// Whether some node may write memory that the trace does not know it to.
bool is_opaque(const Recording& recording);

}  // namespace cudagraph_ext::detail
