#pragma once

#include <algorithm>

#include "copy_kernel.h"

namespace cudagraph_ext::detail {

/// The copies that one of several launches makes.
inline std::span<const Copy> share_of(std::span<const Copy> copies, size_t node) {
  const auto rest = copies.subspan(node * kManyCopies);
  return rest.first(std::min<size_t>(rest.size(), kManyCopies));
}

/// Calls `apply` with the launch that makes `copies` and stamps `clock`.
template <uint32_t Capacity, class Apply>
void with_copy_launch(std::span<const Copy> copies, ClockState* clock, ClockReading* published,
                      Apply apply) {
  CopyParameters<Capacity> parameters{
      clock, published, static_cast<uint32_t>(copies.size()), {}, {}};
  uint32_t blocks = 0;
  for (size_t i = 0; i < copies.size(); ++i) {
    parameters.first_block[i] = blocks;
    parameters.copies[i] = copies[i];
    blocks +=
        copies[i].from == nullptr ? 1 : (copies[i].value + kCopyBlockBytes - 1) / kCopyBlockBytes;
  }
  void* arguments[] = {&parameters};
  cudaKernelNodeParams launch{};
  launch.func = const_cast<void*>(copy_kernel(Capacity));
  launch.gridDim = dim3(blocks + 1);
  launch.blockDim = dim3(kCopyThreads);
  launch.kernelParams = arguments;
  apply(launch);
}

}  // namespace cudagraph_ext::detail
