#pragma once

#include <span>

#include "../ir/instruction.h"
#include "../ir/node_facts.h"
#include "tuning.h"

namespace cudagraph_ext::detail {

/// The microseconds that an operator would take alone. `nodes` are its own.
double estimate_cost(const Instruction& op, std::span<const NodeFacts> nodes, const Tuning& tuning);

}  // namespace cudagraph_ext::detail
