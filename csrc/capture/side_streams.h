#pragma once

#include <c10/cuda/CUDAStream.h>

#include <vector>

namespace cudagraph_ext::detail {

/// The streams that a call uses beside its caller's. A graph runs on the caller's alone, so each of
/// these is put in order with the whole launch: the work that it had, and the work that it gets.
class SideStreams {
 public:
  void add(c10::cuda::CUDAStream stream);
  [[nodiscard]] const std::vector<c10::cuda::CUDAStream>& all() const { return streams_; }

  /// Before a launch: `stream` waits for them.
  void join(cudaStream_t stream) const;
  /// At the end of a capture on `stream`: it waits for those that are in the capture.
  void join_captured(cudaStream_t stream) const;
  /// After a launch: they wait for `stream`.
  void fork(cudaStream_t stream) const;

 private:
  std::vector<c10::cuda::CUDAStream> streams_;
};

}  // namespace cudagraph_ext::detail
