#include "streams.h"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "error.h"
#include "handle.h"

namespace cudagraph_ext::detail {
namespace {

struct IdleStreams {
  std::mutex mutex;
  std::map<std::pair<int, int>, std::vector<cudaStream_t>> by_device_and_priority;
};

IdleStreams& idle() {
  static auto* instance = new IdleStreams;
  return *instance;
}

}  // namespace

void wait_for(cudaStream_t waiter, cudaStream_t stream) {
  if (waiter == stream) return;
  cudaEvent_t raw = nullptr;
  check(cudaEventCreateWithFlags(&raw, cudaEventDisableTiming), "create an event");
  const EventHandle event(raw);
  check(cudaEventRecord(raw, stream), "order two streams");
  check(cudaStreamWaitEvent(waiter, raw), "order two streams");
}

cudaStreamCaptureStatus capture_status(cudaStream_t stream) noexcept {
  auto status = cudaStreamCaptureStatusNone;
  if (stream == nullptr) return status;  // The legacy stream cannot be captured.
  if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) cudaGetLastError();
  return status;
}

BorrowedStream::BorrowedStream(int device, int priority) : device_(device), priority_(priority) {
  const std::lock_guard lock(idle().mutex);
  auto& streams = idle().by_device_and_priority[{device, priority}];
  if (streams.empty()) {
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, priority),
          "create a stream");
  } else {
    stream_ = streams.back();
    streams.pop_back();
  }
}

BorrowedStream::~BorrowedStream() {
  if (kept_) return;
  const std::lock_guard lock(idle().mutex);
  idle().by_device_and_priority[{device_, priority_}].push_back(stream_);
}

}  // namespace cudagraph_ext::detail
