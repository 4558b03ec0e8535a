#pragma once

#include <cstdint>
#include <vector>

#include "held.h"

namespace cudagraph_ext::detail {

/// What holds a piece of Python state. The numbers are those of `_places.py`.
enum class GuardKind : uint8_t {
  Dict,
  Sequence,
  Cell,
  ContextVar,
  Slot,
  Attributes,  ///< An object's dict, which is looked up anew each time.
  Object,
  Buffer,
  Cache,  ///< Of `functools`.
};

/// Appends what the guard holds now, with keys and values in turn where it has keys. It runs no
/// Python code.
void read_guarded(GuardKind kind, PyObject* object, PyObject* detail,
                  std::vector<py::object>& values);

}  // namespace cudagraph_ext::detail
