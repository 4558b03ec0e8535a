#pragma once

#include <ATen/cuda/CUDAGraph.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <shared_mutex>
#include <vector>

#include "../trace/tracer.h"
#include "rng_state.h"

namespace cudagraph_ext::detail {

/// Gives a capture generator states of its own. Each is lent to the real generator only while an
/// operator that may draw is recorded, and other threads' draws wait for that long; at all other
/// times they, and `get_rng_state`, see the real state.
class CaptureGenerators {
 public:
  CaptureGenerators(at::cuda::CUDAGraph& graph, c10::DeviceIndex device);
  ~CaptureGenerators();
  CaptureGenerators(const CaptureGenerators&) = delete;
  CaptureGenerators& operator=(const CaptureGenerators&) = delete;

  /// Runs `capture_begin`, which would otherwise claim the default generator's real state.
  void begin(c10::function_ref<void()> capture_begin);
  void before(const RunningOperator& op);
  void after(const RunningOperator& op);
  /// Gives back what is lent. The current stream must still be capturing.
  [[nodiscard]] RngStates finish();

 private:
  struct Slot {
    at::Generator own;
    RngState rng;
    std::optional<at::Generator> real_state;  ///< While `own` is lent.
    uint64_t offset_when_lent = 0;
    bool drew = false;
  };

  void lend(Slot& slot);
  void take_back(Slot& slot);
  void end_loan();

  std::vector<Slot> slots_;
  std::unique_lock<std::shared_mutex> gate_;
  const at::RecordFunction* borrower_ = nullptr;
  at::CallbackHandle other_threads_ = 0;
};

}  // namespace cudagraph_ext::detail
