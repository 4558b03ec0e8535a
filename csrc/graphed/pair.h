#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "activations.h"
#include "recorder.h"

namespace cudagraph_ext::detail {

/// What one forward call leaves for its backward pass, beside the pair's memory.
struct ForwardCall {
  Tensors inputs;
  std::vector<uint32_t> input_versions;
  Tape::Stamps stamps;
  std::vector<Position> positions;
};

/// A forward graph, its tape, and the backward graphs captured from that tape. They own a pool
/// that holds one call's activations, so the pair is busy from a forward call until autograd
/// lets go of its node.
class Pair : public std::enable_shared_from_this<Pair> {
 public:
  /// The pair starts out busy.
  Pair(Recorded recorded, RecorderSettings settings, std::shared_ptr<Observation> seen,
       std::shared_ptr<Ledger> ledger, std::shared_ptr<Call> kept);
  ~Pair();
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;

  [[nodiscard]] bool try_take() { return !busy_.exchange(true); }
  void release() { busy_ = false; }

  /// Replays the forward graph of a pair that was taken, and joins the results to autograd.
  Tensors forward(Call& call);
  /// Throws if the caller waits for a gradient inside the tape, and keeps later calls eager.
  void refuse_inner_hooks(torch::autograd::Node& node);
  /// One gradient for each of the tape's exits.
  Tensors backward(const ForwardCall& forward, at::TensorList gradients,
                   const std::vector<bool>& needed);

  [[nodiscard]] const std::shared_ptr<Program>& program() const { return program_; }

 private:
  class BackwardCall;
  struct Backward {
    Signature signature;
    std::shared_ptr<Watch> watch;  ///< Null if the pass runs none of the user's code.
    std::shared_ptr<Program> program;
  };

  void reclaim();

  bool replay_backward(BackwardCall& call);
  bool capture_backward(BackwardCall& call);
  Tensors recompute(const ForwardCall& forward, at::TensorList gradients,
                    const std::vector<bool>& needed);

  // Declared so that blocks are freed before the graphs that hold the pool.
  std::shared_ptr<Program> program_;
  std::vector<Backward> backwards_;
  std::optional<Tape> tape_;
  Activations activations_;
  ModulesBySequence modules_;
  RecorderSettings settings_;
  std::shared_ptr<Observation> seen_;
  std::shared_ptr<Ledger> ledger_;
  std::shared_ptr<Call> kept_;
  std::optional<at::ScalarType> autocast_;
  int captures_ = 0;
  std::atomic<bool> busy_ = true;
};

}  // namespace cudagraph_ext::detail
