#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "../../compat/extensions.h"
#include "../../trace/reason.h"
#include "held.h"

// What it means for a wrapper that Python calls native code. A replay makes no such call, so one is
// harmless only if it is on a list here, or if it launches work that the graph holds.

namespace cudagraph_ext::detail {

enum class NativeRole : uint8_t {
  Pure,       ///< It follows from its arguments, the modes and watched state, or is an operator.
  Plumbing,   ///< Harmless where a library calls it for its own ends, as with a lock.
  Torchs,     ///< Harmless only in the layers of torch that are built on it.
  Launches,   ///< On torch's current stream.
  Extension,  ///< Unknown, and in a library that can reach the GPU.
  Unknown,

  // These are looked at more closely.
  AsksIfCapturing,
  Identifies,
  TakesAddress,
  TakesStorage,
  GetsAttribute,
  SetsStream,
  RecordsEvent,
  AwaitsEvent,
  Reads,
  Warns,
  SavesSeed,

  // These have a reason of their own.
  Prints,
  UsesThreads,
  DrawsInPython,
  DrawsInNumpy,
  Seeds,
  Waits,
};

/// A callable that runs native code, with its wrappers taken off.
struct NativeCall {
  PyObject* callable = nullptr;
  PyObject* subject = nullptr;  ///< Its `self`, or else its first argument if that is known.
  const void* key = nullptr;    ///< The same for calls of the same code, while `callable` lives.

  /// Nothing if it runs Python code. This and the members call none.
  static std::optional<NativeCall> of(PyObject* callable, PyObject* first_argument);
  /// "time.monotonic", "collections.deque.append"
  [[nodiscard]] std::string name() const;
  [[nodiscard]] NativeRole role(std::string_view name) const;
  /// An address in the library that holds its code. Null for a class.
  [[nodiscard]] const void* code() const;
  /// That, with the closures of a function of pybind11's.
  [[nodiscard]] NativeFunction function() const;
};

/// The dotted name of a class's first native base; "builtins.object" for a plain Python class.
std::string native_class_name(PyTypeObject* type);

/// Why a replay could not stand in for a call of this role, which is not a harmless one.
Reason objection_to(NativeRole role, const std::string& name);

}  // namespace cudagraph_ext::detail
