#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "editor.h"
#include "graph.h"

namespace cudagraph_ext::detail {

/// What only a graph that is made by hand can do: be captured and replayed by its user.
class ManualCapture {
 public:
  ManualCapture(Editor& editor, const GraphOptions& options);
  ~ManualCapture();

  /// Throws CaptureError for a graph that comes from a wrapper.
  static ManualCapture& of(Graph& graph);

  /// `self` is kept alive until the capture ends, since only its thread can end it.
  void begin(std::shared_ptr<Graph> self, std::optional<c10::cuda::CUDAStream> stream,
             std::optional<CaptureMode> mode);
  void end(std::shared_ptr<StaticTensors> static_tensors);
  void abandon() noexcept;

  void replay();

  /// That of the latest capture, or else that of the options.
  [[nodiscard]] CaptureMode mode() const { return mode_; }
  [[nodiscard]] const std::optional<c10::MempoolId_t>& given_pool() const { return given_pool_; }

 private:
  struct Open;

  std::unique_ptr<Open> take_open();
  std::shared_ptr<Pool> pool_for_capture();

  Editor& editor_;
  Launcher& launcher_;
  const std::optional<c10::MempoolId_t> given_pool_;
  std::atomic<CaptureMode> mode_;
  std::mutex mutex_;
  std::unique_ptr<Open> open_;
};

}  // namespace cudagraph_ext::detail
