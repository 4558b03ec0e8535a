#pragma once

#include "../../capture/capture.h"
#include "../autograd/gradients.h"
#include "call_step.h"

namespace cudagraph_ext::detail {

/// A call step with its place in a graph.
struct CapturedStep {
  CallStep seen;
  size_t first_argument = 0;  ///< Among the graph's outputs.
  size_t arguments = 0;
  /// Which of the copies of those outputs are of memory that this or an earlier function has seen.
  std::vector<size_t> shown{};
  std::vector<void*> returned{};  ///< Where the graph expects its result.
};

/// Stands in for a call's steps while it is captured. No function runs and no passed value is
/// read, so from the first of them on the capture cannot be left.
class StepRecorder {
 public:
  StepRecorder(Call& call, const Steps& seen, Watch& watch, Capture& capture,
               EffectMonitor& monitor, Gradients& gradients);

  [[nodiscard]] bool has_left_out_any() const { return !steps_.empty() || passed_reads_ > 0; }
  /// Once the call has returned: puts the returned reads into its result. Throws Refusal.
  void finish();
  [[nodiscard]] const Tensors& given() const { return given_; }
  /// Appends what the functions are given to the graph's `outputs`, and lets go of that.
  [[nodiscard]] std::vector<CapturedStep> take_steps(Tensors& outputs);

 private:
  struct ReturnedRead {
    at::Tensor tensor;
    ResultPlace place;
    size_t instructions;  ///< Those before it, and the call steps.
    size_t calls;
  };

  void on_call_step(Invocation& invocation);
  void leave_out(Invocation& invocation);
  bool on_passed_read(const at::Tensor& tensor, std::optional<ResultPlace> place);

  Call& call_;
  const Steps& seen_;
  Watch& watch_;
  Capture& capture_;
  Gradients& gradients_;
  std::vector<CapturedStep> steps_;
  Tensors given_;
  size_t passed_reads_ = 0;
  std::vector<ReturnedRead> reads_;
};

}  // namespace cudagraph_ext::detail
