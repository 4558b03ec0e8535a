#pragma once

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "../capture/recording.h"
#include "../compat/extension_settings.h"
#include "../compat/watched_memory.h"
#include "../exec/launcher.h"
#include "../graph/graph.h"
#include "autograd/gradients.h"
#include "call.h"
#include "inputs.h"
#include "outputs.h"
#include "steps/step_recorder.h"

namespace cudagraph_ext::detail {

class Padding;

/// How far a call moves the versions of outside tensors on, with one tensor for each counter.
using VersionBumps = std::vector<std::pair<WeakTensor, uint32_t>>;

/// Undoes what a capture has done to those versions, as it has changed no tensor.
VersionBumps take_back_versions(const Outside& outside);

/// One captured call: a graph, and all that makes launching it the same as making the call.
struct CapturedCall {
  CapturedCall(const Inputs& inputs, Outputs outputs)
      : inputs(inputs), outputs(std::move(outputs)) {}
  ~CapturedCall();
  CapturedCall(const CapturedCall&) = delete;
  CapturedCall& operator=(const CapturedCall&) = delete;

  void learn_writes(const Recording& recording);
  /// Whether an input shares memory with an outside tensor, and one of them is written. The graph
  /// works on a copy of the input, so neither would see the other change.
  [[nodiscard]] bool entangled(at::TensorList tensors) const;
  /// Whether the graph is still good for anything.
  [[nodiscard]] bool alive() const;
  /// Whether it is good for a call of its signature with these tensors.
  [[nodiscard]] Match check(at::TensorList tensors) const;
  /// Replays it on the current stream, and returns the tensors of the result. `positions` gets
  /// where each generator stood. With `padding`, the launch pads the tensors and trims the result.
  /// Throws StillOnLoan, PoolRetired or CheckFailed, and leaves no trace, if it must not.
  Tensors run(Call& call, at::TensorList tensors, std::vector<Position>* positions = nullptr,
              Padding* padding = nullptr);

  // These, and the private members for steps, are in steps/replay_steps.cpp.
  /// Once it has its source and its steps: finds what each launch must copy.
  void plan_steps();
  /// `all` are the copies of its outputs, and `returned` is from the function before that launch.
  void add_transfers(size_t step, at::TensorList tensors, const Copies& all,
                     at::TensorList returned, Copies& gather, Copies& scatter) const;

  [[nodiscard]] const Recording& recording() const { return source->recording(); }

  std::shared_ptr<const CapturedGraph> source;
  std::shared_ptr<Launcher> launcher;
  std::shared_ptr<Graph> graph;  ///< The user's view of `launcher`, which may reset it.
  std::shared_ptr<void> charge;  ///< Its share of the wrapper's memory.
  std::shared_ptr<const ResultShape> shape;
  Inputs inputs;
  Outputs outputs;
  Gradients gradients;
  VersionBumps version_bumps;
  size_t result_count = 0;
  /// Results whose tape the call's own backward pass has used up.
  std::vector<size_t> spent;
  /// Made before the first node: what the call is about to overwrite, for a recomputation or in
  /// case a check fails.
  std::vector<Copy> backups;
  std::vector<c10::Storage> backup_storage;
  bool rnn_dropout = false;
  std::optional<uint64_t> fft_plan_losses;  ///< As of its capture, if it uses any plan.
  WatchedMemory kernels;                    ///< Those that are registered for its operators.
  ExtensionSettings extension_settings;
  /// For each wrapper inside it, whether that has disabled nodes, which this graph would run.
  std::vector<std::shared_ptr<const std::atomic<bool>>> inner_toggles;
  std::atomic<int> failures = 0;  ///< Launches in a row that have failed a check.
  std::vector<CapturedStep> steps;
  size_t launches = 1;           ///< Launch steps, but for those at the end with nothing to do.
  std::shared_ptr<Watch> watch;  ///< Must still hold after each call step.

 private:
  /// Whether it can be launched, and eager would launch the same.
  [[nodiscard]] bool has_its_kernels() const;
  /// Moves versions on, and builds the outputs.
  Tensors publish(const Outputs::Storages& storages, at::TensorList tensors);
  void mark_spent(at::TensorList built) const;
  Tensors run_steps(Call& call, at::TensorList tensors);
  Tensors call_function(Call& call, const CapturedStep& step, at::TensorList built);

  std::atomic<bool> busy_ = false;
  /// Whoever holds a gradient before the first launch took it from the capture, and awaits it.
  bool launched_ = false;
  std::vector<std::pair<const void*, bool>>
      outside_written_;  ///< Sorted; empty if none can matter.
};

}  // namespace cudagraph_ext::detail
