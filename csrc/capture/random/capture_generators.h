#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>

#include "../../compat/torch_graph.h"
#include "../../trace/tracer.h"
#include "rng_state.h"

namespace cudagraph_ext::detail {

/// Finds the generators that a capture draws from, each with a state that is the graph's own.
class CaptureGenerators {
 public:
  /// The kind that this torch needs. Call it on the caller's stream.
  static std::unique_ptr<CaptureGenerators> make(compat::TorchGraph& graph, c10::DeviceIndex device,
                                                 std::optional<size_t> most);
  virtual ~CaptureGenerators() = default;

  /// Runs `capture_begin`.
  virtual void begin(c10::function_ref<void()> capture_begin) = 0;
  virtual void before(const RunningOperator& op) = 0;
  virtual void after(const RunningOperator& op) = 0;
  /// Those so far. The current stream must be capturing, outside any operator that draws. `opaque`
  /// says that there may be kernels which no known operator launched. Throws CaptureError if the
  /// graph could repeat its random numbers.
  [[nodiscard]] virtual RngStates states(bool opaque) = 0;

 protected:
  /// The CUDA generator that an operator is given, or an undefined one.
  static at::Generator generator_of(const RunningOperator& op);
  static bool capturing();
};

}  // namespace cudagraph_ext::detail
