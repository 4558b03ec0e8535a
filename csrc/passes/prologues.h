#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "../ir/instruction.h"

namespace cudagraph_ext::detail {

/// Many operators begin with nodes that do not need their main input: they clear a buffer, or work
/// on the weights alone. Split off as an operator of its own, such a prologue can run early.
///
/// `leading` has, for each of the operator's first nodes, every address that it may use. The
/// prologue takes those that use none in the operator's largest read, and only the accesses that
/// they hit. It writes memory that the rest also lists, so the two stay in order.
std::optional<Instruction> find_prologue(const Instruction& op,
                                         std::span<const std::vector<uintptr_t>> leading);

}  // namespace cudagraph_ext::detail
