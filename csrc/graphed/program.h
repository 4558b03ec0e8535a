#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "../graph/graph.h"
#include "../graph/recording.h"
#include "call.h"
#include "gradients.h"
#include "inputs.h"
#include "outputs.h"

namespace cudagraph_ext::detail {

/// One captured call: a graph, and all that makes launching it the same as making the call.
struct Program {
  Program(const Inputs& inputs, Outputs outputs) : inputs(inputs), outputs(std::move(outputs)) {}
  ~Program();
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  /// Notes how the call moves outside tensors' versions on, and undoes that for the capture.
  void learn_versions(const Recording& recording);
  void learn_writes(const Recording& recording);
  /// Whether an input shares memory with an outside tensor, and one of them is written. The graph
  /// works on a copy of the input, so neither would see the other change.
  [[nodiscard]] bool entangled(at::TensorList tensors) const;
  /// Whether the graph is still good for anything.
  [[nodiscard]] bool alive() const;
  /// Whether it is good for a call of its signature with these tensors.
  [[nodiscard]] Match check(at::TensorList tensors) const;
  /// Replays it on the current stream, and returns the tensors of the result. `positions` gets
  /// where each generator stood.
  Tensors run(Call& call, at::TensorList tensors, std::vector<Position>* positions = nullptr);

  [[nodiscard]] const Recording& recording() const { return Engine::recording(*graph); }

  std::shared_ptr<Graph> graph;
  std::shared_ptr<const ResultShape> shape;
  Inputs inputs;
  Outputs outputs;
  Gradients gradients;
  size_t result_count = 0;
  /// Results whose tape the call's own backward pass has used up.
  std::vector<size_t> spent;
  /// Made before the first node: what the call is about to overwrite, for a recomputation.
  std::vector<Copy> backups;
  std::vector<c10::Storage> backup_storage;
  bool rnn_dropout = false;

 private:
  bool launched_ = false;
  std::vector<std::pair<WeakTensor, uint32_t>> version_bumps_;
  std::vector<std::pair<const void*, bool>>
      outside_written_;  ///< Sorted; empty if none can matter.
};

}  // namespace cudagraph_ext::detail
