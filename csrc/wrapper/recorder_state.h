#pragma once

#include "modes.h"
#include "recorder.h"
#include "trial.h"

namespace cudagraph_ext::detail {

/// One capture of a wrapped call. recorder.cpp runs the call, and ends the capture if that goes
/// wrong; recorder_graph.cpp makes the graph.
class Recorder {
 public:
  Recorder(Call& call, const Observation& seen, WrapperContext& context, RecorderSettings settings)
      : call_(call),
        seen_(seen),
        context_(context),
        settings_(std::move(settings)),
        backward_(settings_.forward_modules != nullptr),
        inputs_(call.inputs) {}

  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  CaptureOutcome run(CaptureTurn turn);

 private:
  Tracer& tracer() { return capture_->tracer(); }
  std::optional<Reason> objection() { return capture_ ? tracer().trace().objection : std::nullopt; }

  static Reason uncapturable(const std::exception& error);

  void begin(CaptureTurn turn);
  void hold_leaf_nodes();
  bool state_holds() { return seen_.watch->check(call_.user_call()) == Match::Holds; }
  bool may_leave();
  bool may_repeat();
  bool is_capture_fault(const std::exception& error);
  bool leave();
  void return_real_inputs();
  void discard();
  void end_unfinished();
  CaptureOutcome repeat(std::optional<Reason> reason);

  std::optional<Reason> inspect(const InputState& before);
  bool is_as_presumed(at::TensorList result);
  void require_known(at::TensorList tensors, const Outputs& outputs);
  void plan();
  void plan_undo(CapturedCall& captured, const Outside& outside);
  CaptureOutcome conclude();
  CaptureOutcome hand_over(CapturedCall& captured);
  bool leaks();
  void adopt(CapturedCall& captured, std::shared_ptr<const Recording> recording);

  Call& call_;
  const Observation& seen_;
  WrapperContext& context_;
  RecorderSettings settings_;
  bool backward_;
  Inputs inputs_;
  std::optional<Trial> trial_;
  torch::autograd::edge_list leaf_nodes_;
  std::unique_ptr<EffectMonitor> monitor_;
  std::optional<Capture> capture_;
  Gradients gradients_;
  std::optional<StepRecorder> steps_;
  Tensors staged_;
  std::vector<Copy> backups_;
  std::vector<c10::Storage> backup_storage_;
  std::optional<Modes> modes_;
  uint64_t first_sequence_number_ = 0;
  bool strayed_ = false;
  bool on_other_path_ = false;
  bool once_ = false;  ///< The graph is good for this call only.
  std::optional<Reason> leak_;
  Recorded out_;
};

}  // namespace cudagraph_ext::detail
