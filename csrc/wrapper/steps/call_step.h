#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../../trace/tracer.h"
#include "../call.h"
#include "../modes.h"

namespace cudagraph_ext::detail {

/// A function that a replay calls for real, as an observed call has shown it.
struct CallStep {
  std::shared_ptr<const ResultShape> function;  ///< With its arguments.
  std::shared_ptr<const ResultShape> result;
  std::vector<std::pair<Placement, bool>> returned;  ///< With whether each is an inference tensor.
  bool grad_mode = false;
  std::string module;
  std::string region;

  /// Whether a result has the structure and the layouts of the observed one.
  [[nodiscard]] bool is_like_result(const Result& other) const;
};

/// What a capture of a call leaves out, and so must know of beforehand.
struct Steps {
  std::vector<CallStep> calls;
  size_t passed_reads = 0;  ///< Those that go straight into the result or a call step.
  bool resumes = false;     ///< There is work for a graph after a call step.

  [[nodiscard]] bool empty() const { return calls.empty() && passed_reads == 0; }
};

Reason step_reason(const std::string& cause);

/// Runs a call's steps while it is observed, and objects to those that a replay could not repeat.
class StepObserver {
 public:
  /// Make it once the trace has begun. `watch` held when the call began.
  StepObserver(Call& call, Watch& watch, Tracer& tracer, EffectMonitor& monitor);

  /// Once the call has returned. Throws Refusal.
  [[nodiscard]] Steps finish(const Outside& outside, bool needs_tape);

 private:
  void on_call_step(Invocation& invocation);
  void observe(Invocation& invocation, bool& has_run);
  void require_state_of_start();

  Call& call_;
  Watch& watch_;
  Tracer& tracer_;
  EffectMonitor& monitor_;
  const Modes modes_ = Modes::current();
  const bool grad_mode_;
  const std::optional<c10::Stream> stream_;
  Steps steps_;
  size_t launches_at_first_ = 0;
  std::vector<WeakStorage> returned_;
};

}  // namespace cudagraph_ext::detail
