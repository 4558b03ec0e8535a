#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "clock.h"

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

/// The hidden kernel nodes at one end of a graph. They make a list of copies, which can be pointed
/// elsewhere for each launch, and stamp a clock.
class Transfer {
 public:
  enum class End : uint8_t { Head, Tail };

  /// Adds a chain of nodes to `graph`; the caller joins `first()` and `last()` to the rest.
  Transfer(cudaGraph_t graph, End end, std::span<const Copy> copies, const Clock& clock);

  [[nodiscard]] cudaGraphNode_t first() const { return nodes_.front(); }
  [[nodiscard]] cudaGraphNode_t last() const { return nodes_.back(); }
  [[nodiscard]] const std::vector<cudaGraphNode_t>& nodes() const { return nodes_; }

  /// Sets the copies of the next launches of `exec`, which was instantiated from this graph. Their
  /// number and sizes are those given at first. Does nothing for copies that did not change.
  void point(cudaGraphExec_t exec, std::span<const Copy> copies);

  /// Makes the next `point` set every node, as it must after a new instantiation or an update.
  void forget() { current_ = false; }

 private:
  template <class Apply>
  void with_parameters(size_t node, Apply apply) const;

  End end_;
  ClockState* state_;
  ClockReading* published_;
  std::vector<Copy> copies_;
  std::vector<cudaGraphNode_t> nodes_;
  bool current_ = true;
};

}  // namespace cudagraph_ext::detail
