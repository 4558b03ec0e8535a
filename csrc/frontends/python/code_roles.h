#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "../../trace/reason.h"
#include "held.h"

namespace cudagraph_ext::detail {

/// What it means for a wrapper that a piece of Python code runs.
enum class Role : uint8_t {
  None,
  ModuleCall,
  OptimizerStep,
  Checkpoint,
  BuildsInCheckpoint,  ///< A constructor, which may be that of a checkpoint's frame.
  SavesRngState,
  CompiledCall,
  Compiler,
  Machinery,  ///< An import, or Dynamo looking at a frame: nothing below it is the model's.
  ReduceOverhead,
  Fsdp,
  TorchGraph,
  Logs,
  Queues,
  IndexesTokens,  ///< A tokenizer's output is indexed, for one of its tensors or of its encodings.
  ComputesNames,  ///< It may read attributes by names that are not in its text.
};

Role role_of(PyCodeObject* code);

/// Why a replay could not stand in for code of this role, if it could not.
std::optional<Reason> objection_to(Role role);

/// Whose code it is.
enum class Author : uint8_t {
  User,       ///< Or any library but these.
  Python,     ///< Its standard library.
  Torch,      ///< A part that offers torch's native state to users, as `torch.cuda` does.
  TorchCore,  ///< A part that uses native functions only to run operators.
  Compiler,   ///< Dynamo, Inductor, Triton, or this package.
};

Author author_of(PyCodeObject* code);
Author author_of_file(std::string_view file);
inline bool is_library(PyCodeObject* code) { return author_of(code) != Author::User; }

/// Both borrowed: the frame holds them.
PyCodeObject* code_of(PyFrameObject* frame);
PyFrameObject* caller_of(PyFrameObject* frame);
/// Null if the frame has no such variable.
py::object local_of(PyFrameObject* frame, const char* name);

std::string_view utf8(PyObject* text);

}  // namespace cudagraph_ext::detail
