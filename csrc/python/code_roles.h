#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "../trace/reason.h"
#include "held.h"

namespace cudagraph_ext::detail {

/// What it means for a wrapper that a piece of Python code runs.
enum class Role : uint8_t {
  None,
  ModuleCall,
  AsksIfCapturing,
  Checkpoint,
  CompiledCall,
  Compiler,
  Machinery,  ///< An import, or Dynamo looking at a frame: nothing below it is the model's.
  ReduceOverhead,
  Fsdp,
  TorchGraph,
  Logs,
  Queues,
  ComputesNames,  ///< It may read attributes by names that are not in its text.
};

Role role_of(PyCodeObject* code);

/// Why a replay could not stand in for code of this role, if it could not.
std::optional<Reason> objection_to(Role role);

/// Why a replay could not stand in for a call of this built-in function, if it could not.
/// Checkpointing saves and restores generators in a way that a graph repeats.
std::optional<Reason> objection_to(PyObject* builtin, bool checkpointing);

/// Whether this built-in function is torch's, or one of Python's that knows nothing of the world
/// outside the process, such as the clock or a file.
bool is_self_contained_call(PyObject* builtin);

/// Whether the code is in torch, in this package or in Python's own library.
bool is_library(PyCodeObject* code);

std::string_view utf8(PyObject* text);

}  // namespace cudagraph_ext::detail
