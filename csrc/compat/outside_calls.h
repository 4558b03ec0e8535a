#pragma once

#include <vector>

#include "loaded_library.h"

namespace cudagraph_ext::detail {

/// Leads a pinned library's calls through stubs (`call_stubs.h`), but for those of functions that
/// are listed as repeatable, are torch's or NVIDIA's, or lie in `guarded`. That changes some of its
/// variables. So does the loader when it binds an import lazily, and only then is that one found.
/// Returns the name of a function that could not be intercepted, or null.
const char* intercept_outside_calls(const LoadedLibrary& library,
                                    const std::vector<const LoadedLibrary*>& guarded,
                                    const std::vector<LoadedLibrary>& loaded);

/// This code of a library's may call anything, as may a CUDA runtime that is linked into one.
void exempt_calls(const LoadedLibrary& library, const std::vector<Extent>& code);
bool is_exempt(uintptr_t caller);

}  // namespace cudagraph_ext::detail
