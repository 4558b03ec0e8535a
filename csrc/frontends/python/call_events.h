#pragma once

#include "held.h"

namespace cudagraph_ext::detail {

/// Whether `CallEvents` work. Before Python 3.12 only the profile hook tells of native calls, and
/// only of those of built-in functions.
constexpr bool kHasCallEvents = PY_VERSION_HEX >= 0x030C0000;

/// While one of these lives, every call that Python code makes, on any thread, is reported through
/// `sys.monitoring`. It needs the GIL.
class CallEvents {
 public:
  /// `first_argument` may be null. Returning false raises the error that has been set.
  using Before = bool (*)(PyObject* callable, PyObject* first_argument);
  /// Only for a callable that is not a Python function.
  using After = void (*)();

  /// The two are the same every time. Throws if other tools have taken all of Python's slots.
  CallEvents(Before before, After after);
  ~CallEvents();
  CallEvents(const CallEvents&) = delete;
  CallEvents& operator=(const CallEvents&) = delete;
};

}  // namespace cudagraph_ext::detail
