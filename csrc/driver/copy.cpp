#include "copy.h"

#include <array>
#include <limits>

#include "copy_launch.h"
#include "error.h"

namespace cudagraph_ext::detail {

// A level ends with each dimension that differs, as the elements beyond it are no longer adjacent.
std::optional<Box> box_between(std::span<const int64_t> from, std::span<const int64_t> to,
                               size_t item_bytes) {
  std::array<uint64_t, 3> source{item_bytes, 1, 1};
  std::array<uint64_t, 3> target = source;
  size_t level = 0;
  for (size_t dim = from.size(); dim-- > 0;) {
    if (from[dim] == 1 && to[dim] == 1) continue;
    if (level == source.size()) return std::nullopt;
    source[level] *= from[dim];
    target[level] *= to[dim];
    level += from[dim] != to[dim] ? 1 : 0;
  }
  const auto fits = [](const std::array<uint64_t, 3>& extents) {
    return extents[0] * extents[1] * extents[2] - 1 < std::numeric_limits<uint32_t>::max();
  };
  if (!fits(source) || !fits(target)) return std::nullopt;
  const auto narrow = [](uint64_t extent) { return static_cast<uint32_t>(extent); };
  return Box{narrow(source[0]), narrow(target[0]), narrow(source[1]), narrow(target[1]), source[2]};
}

void copy_now(cudaStream_t stream, std::span<const Copy> copies) {
  for (size_t i = 0; i * kManyCopies < copies.size(); ++i) {
    with_copy_launch<kManyCopies>(share_of(copies, i), nullptr, nullptr, [&](const auto& launch) {
      check(cudaLaunchKernel(launch.func, launch.gridDim, launch.blockDim, launch.kernelParams, 0,
                             stream),
            "copy a call's tensors");
    });
  }
}

void read_now(cudaStream_t stream, const Copy& copy, const char* purpose) {
  check(cudaMemcpyAsync(copy.to, copy.from, copy.value, cudaMemcpyDefault, stream), purpose);
  check(cudaStreamSynchronize(stream), purpose);
}

}  // namespace cudagraph_ext::detail
