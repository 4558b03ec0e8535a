#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace cudagraph_ext::detail {

/// A copy between device addresses. With a null `from`, the 8 bytes of `value` are stored instead.
struct Copy {
  const void* from = nullptr;
  void* to = nullptr;
  uint64_t value = 0;  ///< The size in bytes, or the word to store.
  /// If set, only the bytes of `from` that differ from those here are written.
  const void* original = nullptr;

  bool operator==(const Copy&) const = default;
};

/// Makes a plain copy, with a `from` and no `original`, as ordinary work on `stream`.
inline cudaError_t copy_on(cudaStream_t stream, const Copy& copy) {
  return cudaMemcpyAsync(copy.to, copy.from, copy.value, cudaMemcpyDeviceToDevice, stream);
}

/// Makes copies of any kind, none of which reads what another writes, as a kernel on `stream`.
void copy_now(cudaStream_t stream, std::span<const Copy> copies);

}  // namespace cudagraph_ext::detail
