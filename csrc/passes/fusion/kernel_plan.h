#pragma once

#include <optional>
#include <span>

#include "../tuning.h"
#include "primitive.h"

namespace cudagraph_ext::detail {

/// One kernel that leaves in `needed` what the primitives leave there, run in their order. Nothing
/// if it could not, or would be slower than they are.
std::optional<FusedKernel> plan_kernel(std::span<const Primitive* const> group,
                                       std::span<const View> needed,
                                       std::span<const Buffer> buffers, const Tuning& tuning);

}  // namespace cudagraph_ext::detail
