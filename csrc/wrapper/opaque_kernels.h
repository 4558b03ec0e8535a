#pragma once

#include "../capture/recording.h"
#include "../trace/tracer.h"

namespace cudagraph_ext::detail {

/// Whether a kernel outside any operator was given memory that no guard covers.
bool uses_unknown_memory(Tracer& tracer, bool only_if_seen_launched);

/// Whether some node may write memory that the trace does not know it to.
bool is_opaque(const Recording& recording);

}  // namespace cudagraph_ext::detail
