#pragma once

#include <ATen/SequenceNumber.h>

#include "tracer.h"

namespace cudagraph_ext::detail {

/// An operator, or a step of a backward pass, from its start to its end.
struct Tracer::Context : at::ObserverContext {
  std::shared_ptr<Tracer> tracer;
  const OperatorFacts* facts = nullptr;  ///< Null for a step of a backward pass.
  Context* outermost = nullptr;
  Context* interrupted = nullptr;
  Context* parent = nullptr;  ///< Of an inner operator.
  Context* innermost = this;  ///< Of an outermost one: the operator that is running.
  BufferLog::Moment began;
  Instruction record;
  bool on_gpu = false;
  bool writes = false;
  bool foreign = false;  ///< It is an extension's, or has run one that is.
  bool autocasts = false;
  bool given_leaf_input = false;  ///< One whose cast autocast would keep.
  bool uploads_constant = false;
  bool reads = false;           ///< It moves data from the GPU to the CPU.
  bool may_have_range = false;  ///< That is one number, and the last of the trace's reads.
  int prefilling = 0;           ///< How many operators that prefill are open, at any depth.
  size_t functions_run = 0;     ///< The monitor's count at its start.
  at::Tensor subject;           ///< The first argument, where the end needs it.
  uint64_t sequence_number = at::sequence_number::peek();
  std::vector<WeakStorage> results;  ///< At any depth.

  /// This thread's outermost operator, and how many backward steps it is inside.
  static inline thread_local Context* open = nullptr;
  static inline thread_local int backward_depth = 0;
};

}  // namespace cudagraph_ext::detail
