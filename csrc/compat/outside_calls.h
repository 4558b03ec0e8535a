#pragma once

#include <atomic>

#include "loaded_library.h"

namespace cudagraph_ext::detail {

/// Told the name of an intercepted function, on the thread that is about to call it.
inline std::atomic<void (*)(const char*)> on_outside_call = nullptr;

/// From now on, the calls of this pinned library that ask the world beyond its variables, such as a
/// file or the clock, go through `on_outside_call`. That changes some of its variables, once.
void intercept_outside_calls(const LoadedLibrary& library);

}  // namespace cudagraph_ext::detail
