#include "copy.h"

#include "copy_launch.h"
#include "error.h"

namespace cudagraph_ext::detail {

void copy_now(cudaStream_t stream, std::span<const Copy> copies) {
  for (size_t i = 0; i * kManyCopies < copies.size(); ++i) {
    with_copy_launch<kManyCopies>(share_of(copies, i), nullptr, nullptr, [&](const auto& launch) {
      check(cudaLaunchKernel(launch.func, launch.gridDim, launch.blockDim, launch.kernelParams, 0,
                             stream),
            "copy a call's tensors");
    });
  }
}

}  // namespace cudagraph_ext::detail
