#pragma once

#include <optional>

#include "../trace/trace.h"
#include "call.h"

// An extension's launches may follow from state that no guard covers. These find the ways there.

namespace cudagraph_ext::detail {

/// Its variables and closures, as they are now.
std::optional<Reason> audit_extensions(const Extensions& extensions);

/// Also whether an observed call has changed those, what it has given it, and what else it has
/// looked at.
std::optional<Reason> audit_extensions(Call& call, Watch& watch, const Trace& trace);

}  // namespace cudagraph_ext::detail
