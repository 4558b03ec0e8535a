#pragma once

#include <span>

#include "../ir/program.h"

namespace cudagraph_ext::detail {

/// Whether every replay finds the same values in this memory after these instructions, none of
/// which draws random numbers. Such values need no check.
bool is_constant(std::span<const Instruction> instructions, const Access& range);

/// Drops the stop of each check that can wait for the next one's, as the work between them cannot
/// fail whatever it is given.
Program share_waits(Program program);

}  // namespace cudagraph_ext::detail
