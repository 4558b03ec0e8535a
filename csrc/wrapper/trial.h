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
  [[nodiscard]] bool passes(CapturedCall& captured);

  Scratch scratch;

 private:
  [[nodiscard]] Tensors outcome(Tensors results) const;
  [[nodiscard]] Tensors eager_outcome();
  [[nodiscard]] bool agree(const Tensors& one, const Tensors& other,
                           const Tensors* eager_again = nullptr) const;

  Call& call_;
  const Observation& seen_;
  Rollback rollback_;
};

/// The Euclidean norm of a tensor of any dtype, and that of the difference of two. Only finite
/// values count.
double norm_of(const at::Tensor& tensor);
double distance(const at::Tensor& one, const at::Tensor& other);

/// Whether a kernel outside any operator was given memory that no guard covers.
bool uses_unknown_memory(Tracer& tracer, bool only_if_seen_launched);

/// Whether some node may write memory that the trace does not know it to.
bool is_opaque(const Recording& recording);

}  // namespace cudagraph_ext::detail
