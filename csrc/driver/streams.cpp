#include "streams.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "../ir/printable.h"
#include "error.h"
#include "library.h"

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

EventHandle make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return EventHandle(event);
}

void wait_for(cudaStream_t waiter, cudaStream_t stream) {
  if (waiter == stream) return;
  const EventHandle event = make_event();
  check(cudaEventRecord(event.get(), stream), "order two streams");
  check(cudaStreamWaitEvent(waiter, event.get()), "order two streams");
}

cudaStreamCaptureStatus capture_status(cudaStream_t stream) noexcept {
  auto status = cudaStreamCaptureStatusNone;
  if (stream == nullptr) return status;  // The legacy stream cannot be captured.
  if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) cudaGetLastError();
  return status;
}

bool is_green(cudaStream_t stream) {
  static const DRIVER_FUNCTION(green_context_of, cuStreamGetGreenCtx, 12040);
  CUgreenCtx context = nullptr;
  return green_context_of(stream, &context) == CUDA_SUCCESS && context != nullptr;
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

bool blames_capture(std::string_view error) {
  const std::string line = first_line(error);
  return std::ranges::any_of(
      std::array{"stream is capturing", "graph capture", "stream capture", "capture mode",
                 "previous error during capture", "uncaptured work", "the capturing graph"},
      [&](const char* phrase) { return line.find(phrase) != std::string::npos; });
}

void drop_capture(cudaStream_t stream) noexcept {
  cudaGraph_t graph = nullptr;
  if (is_capturing(stream) && cudaStreamEndCapture(stream, &graph) == cudaSuccess) {
    cudaGraphDestroy(graph);
  }
  cudaGetLastError();
}

}  // namespace cudagraph_ext::detail
