#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "handle.h"

namespace cudagraph_ext::detail {

/// On the current device, and with no timing.
EventHandle make_event();

/// Makes `waiter` wait for the work that is now in `stream`. Both are on the current device.
void wait_for(cudaStream_t waiter, cudaStream_t stream);

cudaStreamCaptureStatus capture_status(cudaStream_t stream) noexcept;

/// Whether `stream` is in a capture, valid or not.
inline bool is_capturing(cudaStream_t stream) noexcept {
  return capture_status(stream) != cudaStreamCaptureStatusNone;
}

/// Ends a stream's capture, if it is in one, and throws the graph away.
void drop_capture(cudaStream_t stream) noexcept;

/// Whether an error's text is torch or CUDA objecting to a capture, as it would not in eager.
bool blames_capture(std::string_view error);

/// Whether work on `stream` is confined to a part of the GPU, as a green context's is.
bool is_green(cudaStream_t stream);

/// While it lives, this thread's CUDA calls cannot spoil another thread's capture.
class RelaxedThread {
 public:
  RelaxedThread() noexcept { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedThread() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedThread(const RelaxedThread&) = delete;
  RelaxedThread& operator=(const RelaxedThread&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// A non-blocking stream that nobody else has. Torch deals its own out in a circle, so a capture
/// on one of those could take in another thread's work. Streams are reused and never destroyed,
/// since the allocator and autograd remember them. `device` must be the current one.
class BorrowedStream {
 public:
  BorrowedStream(int device, int priority);
  ~BorrowedStream();
  BorrowedStream(const BorrowedStream&) = delete;
  BorrowedStream& operator=(const BorrowedStream&) = delete;

  [[nodiscard]] cudaStream_t get() const { return stream_; }
  [[nodiscard]] int priority() const { return priority_; }
  [[nodiscard]] bool kept() const { return kept_; }
  /// Never lends it again.
  void keep() { kept_ = true; }

 private:
  int device_;
  int priority_;
  cudaStream_t stream_ = nullptr;
  bool kept_ = false;
};

}  // namespace cudagraph_ext::detail
