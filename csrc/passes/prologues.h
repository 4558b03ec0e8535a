#pragma once

#include "../ir/program.h"

namespace cudagraph_ext::detail {

/// Many operators begin with nodes that do not need their main input: they clear a buffer, or work
/// on the weights alone. Split off as an instruction of its own, such a prologue can run early.
///
/// It takes the first nodes whose addresses are known and miss the largest read, and only the
/// accesses that they hit. It writes memory that the rest also lists, so the two stay in order.
Program split_prologues(Program program);

}  // namespace cudagraph_ext::detail
