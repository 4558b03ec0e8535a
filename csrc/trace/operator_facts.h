#pragma once

#include <ATen/core/Generator.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "../ir/operand.h"

namespace c10 {
class OperatorHandle;
}

namespace cudagraph_ext::detail {

/// What an operator's schema and name say about it.
struct OperatorFacts {
  std::string name;
  std::string overload;
  uint64_t hash = 0;
  std::vector<Effect> effects;  ///< One for each argument.
  /// The arguments that it updates only in training, though the schema calls them inputs.
  std::vector<size_t> running_statistics;
  size_t results = 0;
  int training_argument = -1;
  int generator_argument = -1;
  bool ignored = false;     ///< Ours or the profiler's: not part of any call.
  bool mutates = false;     ///< Its results are arguments that it wrote.
  bool understood = false;  ///< It touches only its arguments and what it allocates.
  bool foreign = false;     ///< An extension's: it may launch anything, on any stream.
  bool collective = false;
  bool only_allocates = false;
  bool delegates = false;  ///< It allocates or views, and launches only through other operators.
  bool prefills = false;   ///< With deterministic algorithms it calls `fill_` on its new result.
  bool draws = false;
  bool multiplies = false;  ///< It may use the cuBLAS workspace.
  bool reads_to_host = false;
  bool copies = false;
  bool cudnn = false;
  bool cudnn_rnn = false;
  bool transforms = false;  ///< It runs cuFFT's plans.

  [[nodiscard]] bool views() const { return delegates && !only_allocates; }
};

/// Any thread may ask.
const OperatorFacts& facts_of(const c10::OperatorHandle& handle);
/// Null for an event that is not an operator, or is an ignored one.
const OperatorFacts* facts_of(const at::RecordFunction& event);

/// What an operator does to one of these `arguments`.
Effect effect_on(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments,
                 size_t index);

/// TorchScript's interpreter reports its whole stack, with the operator's values on top.
inline c10::ArrayRef<const c10::IValue> arguments_of(const OperatorFacts& facts,
                                                     const at::RecordFunction& event) {
  const auto stack = event.inputs();
  return stack.slice(stack.size() - std::min(stack.size(), facts.effects.size()));
}

inline c10::ArrayRef<c10::IValue> results_of(const OperatorFacts& facts,
                                             const at::RecordFunction& event) {
  const c10::ArrayRef<c10::IValue> stack = event.outputs();
  return stack.slice(stack.size() - std::min(stack.size(), facts.results));
}

/// The CUDA generator that an operator is given, or an undefined one.
at::Generator generator_of(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments);

/// The relative rounding of the arithmetic that gave `result`, or zero if a float's or finer.
double rounding_of(const OperatorFacts& facts, const at::Tensor& result);

/// A rough count for products, convolutions and attention, and zero for all else.
double estimate_flops(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments);

}  // namespace cudagraph_ext::detail
