#pragma once

#include <span>

#include "../ir/instruction.h"
#include "dag.h"

namespace cudagraph_ext::detail {

/// Makes each operator wait for the earlier ones that wrote what it touches or read what it
/// writes, directly or through others. To allocate is to write, as all these operators have nodes.
Dag memory_dependencies(std::span<const Instruction* const> operators);

}  // namespace cudagraph_ext::detail
