#pragma once

#include <optional>
#include <vector>

#include "../../trace/footprint.h"
#include "../outputs.h"

namespace cudagraph_ext::detail {

/// What a call expects of outside tensors' `.grad` and what it leaves there.
class Gradients {
 public:
  Gradients() = default;
  /// Notes each leaf's gradient before a capture, and holds it until `rewind`. If the call has
  /// `asked` for them, it matters which exist even where it only drops them.
  Gradients(const std::vector<WeakTensor>& leaves, Footprint& footprint, bool asked);

  /// At a call step of the capture: appends the gradients that the call has set so far to `given`.
  void note_call_step(Tensors& given);
  /// Says where those begin among the outputs.
  void move_call_steps(size_t first_output);
  /// After the capture: appends the gradients that the call set to `outputs`. Unless the call used
  /// or changed one, or `always`, it does not depend on them. To return one, or to have it among
  /// what call steps are `given`, is to use it.
  void settle(const Footprint& footprint, bool always, Tensors& outputs, at::TensorList given);
  /// Puts back the gradients from before the capture.
  void rewind();

  [[nodiscard]] bool hold() const;
  /// Before a launch: takes away the gradients that the call would drop unread. Those
  /// that are returned are slow to free, and may wait until the GPU is busy.
  [[nodiscard]] Tensors drop(const Outputs& outputs) const;
  /// After `drop`, if there is no launch after all.
  void undo_drop(const Outputs& outputs) const;
  void before_call_step(size_t step, at::TensorList outputs) const;
  /// What each leaf's gradient is now.
  [[nodiscard]] Tensors present() const;
  /// Whether the call changes any after this call step.
  [[nodiscard]] bool change_after(size_t step) const { return steps_before_change_ > step; }
  void after_launch(at::TensorList outputs) const;

 private:
  struct Slot {
    WeakTensor leaf;
    at::Tensor original;
    bool defined = false;
    std::optional<Placement> used;  ///< Where the graph reads or writes it.
    uint32_t version_bumps = 0;
    size_t hooks = 0;
    bool changed = false;
    std::optional<size_t> output;  ///< What it changes to, if not to None.
  };

  void note_changes();

  std::vector<Slot> slots_;
  bool asked_ = false;
  Tensors at_last_step_;  ///< During the capture.
  size_t steps_before_change_ = 0;
  /// For each call step, the leaves whose gradient has changed by then, and what it is.
  std::vector<std::vector<std::pair<WeakTensor, std::optional<size_t>>>> at_call_steps_;
};

}  // namespace cudagraph_ext::detail
