#pragma once

#include <c10/cuda/CUDAStream.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "../trace/monitor.h"
#include "../trace/weight_casts.h"
#include "capture_mode.h"
#include "capture_turn.h"
#include "recording.h"

namespace cudagraph_ext::detail {

class Scratch;
class Tracer;

struct CaptureSettings {
  std::shared_ptr<Pool> pool;
  CaptureMode mode = CaptureMode::THREAD_LOCAL;
  std::optional<c10::cuda::CUDAStream> stream;  ///< The pool's own if not given.
  int stream_priority = 0;                      ///< Of the pool's stream.
  /// Spend some memory so that independent operators do not share any.
  bool for_overlap = true;
  /// The bytes that may go into spare segments, for a pool that many shapes share.
  size_t spare_bytes = 0;
  /// Set for a wrapper's capture, which may be left: this is called on the capture stream, the
  /// part recorded is launched, and the rest runs eagerly.
  std::function<void()> before_launch;
  /// For a read: where outside memory is saved before the graph so far is run.
  const std::vector<Copy>* backups = nullptr;
  /// Whether it is left at an objection. If not, it goes on, and nothing of the call runs.
  std::function<bool()> may_leave;
  /// How many generators may draw in it, if that is known. Each costs time to prepare.
  std::optional<size_t> generators;
  CastMode casts = CastMode::Emptied;
  Scratch* scratch = nullptr;  ///< Filled if it is given.
  /// Whether a backward pass in it may reach the leaves' own autograd nodes.
  bool reaches_leaves = true;
};

/// A stream capture in progress, under a trace. The capture stream is current until it is
/// destroyed. Leaving scope without `finish` abandons it and restores the stream, the allocator
/// and the generators.
class Capture {
 public:
  /// `monitor` may be null, and must outlive this.
  Capture(CaptureTurn turn, CaptureSettings settings, Monitor* monitor);
  ~Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  /// Ends the capture and the trace. Throws CaptureError, naming the operator at fault where it is
  /// known, if CUDA has invalidated the capture.
  [[nodiscard]] Recording finish();

  /// Ends the capture and launches it, as if the call had run eagerly so far; the trace goes on.
  /// The pool is then suspended. Returns false if CUDA has invalidated it, and then nothing has
  /// run.
  bool leave() noexcept;
  [[nodiscard]] bool left() const;
  /// Marks this place as one where replays call a function.
  void add_call();
  [[nodiscard]] bool has_stops() const;
  [[nodiscard]] Tracer& tracer();
  /// Where the blocks begin that the call held in the pool when the capture was left.
  [[nodiscard]] const std::vector<uintptr_t>& left_blocks() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace cudagraph_ext::detail
