#pragma once

#include <c10/cuda/CUDAStream.h>

#include "../trace/outside.h"

namespace cudagraph_ext::detail {

/// Moves the autograd nodes that accumulate these tensors' gradients to `stream`. Such a node
/// keeps the stream on which it was made for as long as any tape, or DistributedDataParallel,
/// holds it; and a captured backward pass cannot hand a gradient to a stream outside the capture.
/// With `from`, only the nodes that are on that stream move.
void move_leaves(const Outside& outside, c10::cuda::CUDAStream stream,
                 std::optional<c10::cuda::CUDAStream> from = std::nullopt);

}  // namespace cudagraph_ext::detail
