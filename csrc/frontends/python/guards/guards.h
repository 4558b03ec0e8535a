#pragma once

#include <cstdint>
#include <vector>

#include "../held.h"

namespace cudagraph_ext::detail {

/// What a guard watches. Python hands over one list of (kind, object, detail, whether the object is
/// reached in more than one way), with those that a `Snapshot` holds first.
enum class GuardKind : uint8_t {
  Dict,
  Sequence,
  Cell,
  ContextVar,
  Slot,
  Attributes,  ///< An object's dict, which is looked up anew each time.
  Object,
  Buffer,
  Cache,  ///< Of `functools`. It is the last kind that a snapshot holds.
  Tensor,
  ScriptModule,
  // These have no object, and say what the code may find out beyond the signature.
  InputIdentity,
  InputVersion,
  InputBase,
  Gradients,
  GradientPresence,
};

inline bool is_in_snapshot(GuardKind kind) { return kind <= GuardKind::Cache; }

void bind_guard_kinds(py::module_& module);

/// Appends what the guard holds now, with keys and values in turn where it has keys. It runs no
/// Python code.
void read_guarded(GuardKind kind, PyObject* object, PyObject* detail,
                  std::vector<py::object>& values);

}  // namespace cudagraph_ext::detail
