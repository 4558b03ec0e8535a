#pragma once

#include <span>

#include "../../capture/pool.h"
#include "../../trace/trace.h"

namespace cudagraph_ext::detail {

/// Moves the tensors that a call has left in a pool to ordinary memory, so that the pool's other
/// graphs can go on. `blocks` are where they begin. Returns false if one is not among `births`, or
/// if there is no memory.
bool evacuate(Pool& pool, std::span<const uintptr_t> blocks, const Births& births);

}  // namespace cudagraph_ext::detail
