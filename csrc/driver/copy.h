#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace cudagraph_ext::detail {

/// The extents of a copy that pads or trims a contiguous tensor, as planes of rows of bytes.
struct Box {
  uint32_t from_row = 0;
  uint32_t to_row = 0;  ///< Zero in a plain copy.
  uint32_t from_rows = 0;
  uint32_t to_rows = 0;
  uint64_t from_planes = 0;
  uint64_t fill = 0;  ///< Repeated wherever the source has nothing.

  bool operator==(const Box&) const = default;
};

/// A copy between device addresses. With a null `from`, the 8 bytes of `value` are stored instead.
struct Copy {
  const void* from = nullptr;
  void* to = nullptr;
  uint64_t value = 0;  ///< The size in bytes, or the word to store.
  /// If set, only the bytes of `from` that differ from those here are written.
  const void* original = nullptr;
  Box box{};  ///< With one, `value` is the size of the destination, and is under 4 GiB.

  bool operator==(const Copy&) const = default;
};

/// The plain copy that leads back.
inline Copy reversed(const Copy& copy) {
  return {copy.to, const_cast<void*>(copy.from), copy.value};
}

/// The box for a copy between two contiguous tensors, if three levels can describe it.
std::optional<Box> box_between(std::span<const int64_t> from, std::span<const int64_t> to,
                               size_t item_bytes);

/// Makes a plain copy, with a `from` and no `original` or `box`, as ordinary work on `stream`.
inline cudaError_t copy_on(cudaStream_t stream, const Copy& copy) {
  return cudaMemcpyAsync(copy.to, copy.from, copy.value, cudaMemcpyDeviceToDevice, stream);
}

/// Makes copies of any kind, none of which reads what another writes, as a kernel on `stream`.
void copy_now(cudaStream_t stream, std::span<const Copy> copies);

/// Copies to the host, and waits for `stream`. `purpose` is as for `check`.
void read_now(cudaStream_t stream, const Copy& copy, const char* purpose);

}  // namespace cudagraph_ext::detail
