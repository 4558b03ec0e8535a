#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

#include "../../wrapper/call.h"

namespace cudagraph_ext::detail {

/// Deeper values are not taken apart, which also ends the walk of one that contains itself.
inline constexpr int kScriptDepthLimit = 64;

/// What is left of some IValues beside their structure, plain values and tensors.
struct Remainder {
  /// Instances of TorchScript classes, modules included. They are described by identity.
  c10::SmallVector<c10::ivalue::Object*, 2> objects;
  /// Describes a value that has no place in a signature, as in "a value of type Future".
  std::string unsupported;
};

/// Adds `value`'s structure and plain values to `signature`, and its tensors to `tensors`.
void flatten(const c10::IValue& value, Signature& signature, Tensors& tensors, Remainder& remainder,
             int depth = 0);

/// A copy of a value that `flatten` supports, with `next()` in the place of each of its tensors.
c10::IValue with_tensors(const c10::IValue& value, c10::function_ref<at::Tensor()> next);

}  // namespace cudagraph_ext::detail
