#include "manual_capture.h"

#include <thread>

#include "../capture/capture.h"
#include "../driver/streams.h"
#include "../exec/self_check.h"
#include "options.h"

namespace cudagraph_ext::detail {
namespace {

void require_capture_allowed() {
  const BackendOptions& options = current_options();
  if (!options.enable_cuda_graphs || !options.enable_stream_capture) {
    throw CaptureError(
        std::string("cannot capture while the option ") +
        (options.enable_cuda_graphs ? "enable_stream_capture" : "enable_cuda_graphs") +
        " is off. Turn it on with configure().");
  }
  require_gpu("a capture");
}

void require_capturable(c10::cuda::CUDAStream stream, c10::DeviceIndex device) {
  if (stream.device_index() != device) {
    throw std::invalid_argument("the stream is on " + stream.device().str() +
                                ", and the graph on cuda:" + std::to_string(device));
  }
  if (stream.stream() == nullptr || stream.stream() == cudaStreamLegacy) {
    throw std::invalid_argument(
        "CUDA cannot capture on the default stream. Pass another stream, or none.");
  }
}

}  // namespace

/// A capture between its begin and its end.
struct ManualCapture::Open {
  std::shared_ptr<Graph> graph;
  CaptureMode mode = CaptureMode::THREAD_LOCAL;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<Monitor> monitor;
  std::optional<Capture> capture;
};

ManualCapture::ManualCapture(Editor& editor, const GraphOptions& options)
    : editor_(editor),
      launcher_(editor.launcher()),
      given_pool_(options.pool),
      mode_(options.capture_mode) {}

ManualCapture::~ManualCapture() = default;

ManualCapture& ManualCapture::of(Graph& graph) {
  if (graph.manual_) return *graph.manual_;
  try {
    throw CaptureError("it comes from a wrapper, which captures it by itself");
  } catch (...) {
    graph.launcher_->rethrow(Launcher::Errors::Counted);
  }
}

// A clone of the old capture would write over what a new one in its pool leaves alive.
std::shared_ptr<Pool> ManualCapture::pool_for_capture() {
  const bool managed = current_options().enable_unified_memory;
  std::shared_ptr<Pool> pool = editor_.unshared_pool();
  return pool && pool->managed() == managed ? pool
                                            : Pool::make(launcher_.device(), managed, given_pool_);
}

void ManualCapture::begin(std::shared_ptr<Graph> self, std::optional<c10::cuda::CUDAStream> stream,
                          std::optional<CaptureMode> mode) {
  try {
    require_capture_allowed();
    if (stream) require_capturable(*stream, launcher_.device());
    if (const auto failure = failed_self_check(launcher_.device())) {
      throw CaptureError("cannot capture, because " + *failure + ". " + kSelfCheckRemedy);
    }
    CaptureTurn turn = CaptureTurn::take();

    auto open = std::make_unique<Open>();
    open->graph = std::move(self);
    open->mode = mode.value_or(mode_);
    CaptureSettings settings;
    settings.pool = pool_for_capture();
    settings.mode = open->mode;
    settings.stream = stream;
    settings.stream_priority = current_options().default_stream_priority;
    if (monitor_factory()) open->monitor = monitor_factory()();
    open->capture.emplace(std::move(turn), std::move(settings), open->monitor.get());

    const std::lock_guard lock(mutex_);
    open_ = std::move(open);
  } catch (...) {
    launcher_.rethrow(Launcher::Errors::Counted);
  }
}

std::unique_ptr<ManualCapture::Open> ManualCapture::take_open() {
  const std::lock_guard lock(mutex_);
  return open_ && open_->thread == std::this_thread::get_id() ? std::move(open_) : nullptr;
}

void ManualCapture::abandon() noexcept {
  if (const std::unique_ptr<Open> open = take_open()) launcher_.count_error();
}

void ManualCapture::end(std::shared_ptr<StaticTensors> static_tensors) {
  try {
    std::unique_ptr<Open> open = take_open();
    if (!open) throw CaptureError("cannot end a capture that this thread has not begun");
    const CaptureMode mode = open->mode;
    auto recording = std::make_shared<const Recording>(open->capture->finish());
    open.reset();
    editor_.load(std::make_shared<const Catalog>(
        std::make_shared<const CapturedGraph>(std::move(recording)), std::move(static_tensors)));
    mode_ = mode;
  } catch (...) {
    launcher_.rethrow(Launcher::Errors::Counted);
  }
}

void ManualCapture::replay() {
  const c10::DeviceIndex device = launcher_.device();
  c10::cuda::OptionalCUDAGuard guard;
  try {
    launcher_.require_loaded();
    guard.set_index(device);
    if (current_options().enable_error_checking) {
      check(cudaGetLastError(), "replay while an earlier CUDA error is pending");
      const auto captured = launcher_.captured();
      if (const auto missing = captured ? captured->recording().outside.missing() : std::nullopt) {
        throw GraphError("cannot replay, because " + *missing +
                         " has been freed or moved. Keep it alive and change it in place, or "
                         "capture again.");
      }
    }
    if (is_capturing(c10::cuda::getCurrentCUDAStream(device))) {
      throw CaptureError(
          "cannot replay inside a capture. Run the code that it recorded there instead.");
    }
  } catch (...) {
    launcher_.rethrow(Launcher::Errors::Counted);
  }
  c10::SmallVector<Copy, 8> stores;
  launcher_.launch(stores, {}, c10::cuda::getCurrentCUDAStream(device), launch_options());
}

}  // namespace cudagraph_ext::detail
