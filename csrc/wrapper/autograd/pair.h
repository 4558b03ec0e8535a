#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "../modes.h"
#include "../recorder.h"
#include "activations.h"
#include "checkpoints.h"
#include "lease.h"

namespace cudagraph_ext::detail {

/// What one forward call leaves for its backward pass, beside the pair's memory.
struct ForwardCall {
  Tensors inputs;
  std::vector<uint32_t> input_versions;
  Tape::Stamps stamps;
  std::vector<Position> positions;
  std::shared_ptr<const Toggles> toggles;
  uint64_t first_number = 0;  ///< Of the sequence numbers that it has taken.
  /// The caller's tensors whose copies the tape has saved. A change through `.data` moves no
  /// version on, and eager's backward pass would see it, so they are copied in again.
  struct Original {
    c10::Storage storage;
    const void* data;
    Copy copy;
  };
  std::vector<Original> originals;
};

/// A forward graph, its tape, and the backward graphs captured from that tape. Their pool holds
/// one call's activations, so a forward call takes its lease.
class Pair : public std::enable_shared_from_this<Pair> {
 public:
  /// `lease` has been taken.
  Pair(Recorded recorded, RecorderSettings settings, std::shared_ptr<Observation> seen,
       std::shared_ptr<WrapperContext> context, std::shared_ptr<Call> kept,
       std::shared_ptr<Lease> lease);
  ~Pair();
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;

  [[nodiscard]] bool try_take() { return lease_->try_take(); }
  void release() { lease_->release(); }
  /// Before another's capture in its pool: gives up the tape's blocks, and keeps their addresses.
  /// Returns false if it needs them for the capture of its backward pass.
  bool vacate();
  /// Whether it has vacated the pool before its first backward pass, which it now cannot capture.
  [[nodiscard]] bool outdated() const { return outdated_; }

  /// Replays the forward graph of a pair that was taken, and joins the results to autograd. Throws
  /// StillOnLoan if that might overwrite a gradient, or CheckFailed or PoolRetired, and is then
  /// free again.
  Tensors forward(Call& call);
  /// Throws if the caller waits for a gradient inside the tape, and keeps later calls eager.
  void refuse_inner_hooks(torch::autograd::Node& node);
  /// These two give one gradient for each of the tape's exits.
  Tensors backward(const ForwardCall& forward, at::TensorList gradients,
                   const Tape::Routes& routes);
  /// For `create_graph`. `roots` gets the nodes of the differentiable results, computed again.
  Tensors recompute(const ForwardCall& forward, at::TensorList gradients,
                    const std::vector<bool>& needed, torch::autograd::edge_list& roots);

  [[nodiscard]] Tape& tape() { return *tape_; }
  [[nodiscard]] bool lends() const { return settings_.lends; }
  /// As `Loan::lose_track`.
  void lose_track();

 private:
  class BackwardCall;
  struct Backward {
    Signature signature;
    std::shared_ptr<Watch> watch;  ///< Null if the pass runs none of the user's code.
    std::shared_ptr<CapturedCall> captured;
  };

  void keep_originals(ForwardCall& forward, at::TensorList outputs) const;
  bool replay_backward(BackwardCall& call);
  bool capture_backward(BackwardCall& call);
  void observe_backward(BackwardCall& call);
  void refuse_backward(BackwardCall& call, Reason reason);

  // Declared so that blocks are freed before the graphs that hold the pool.
  std::shared_ptr<CapturedCall> captured_;
  std::vector<Backward> backwards_;
  std::optional<Tape> tape_;
  Checkpoints checkpoints_;
  Births births_;
  Activations activations_;
  std::vector<size_t> saved_inputs_;
  std::vector<size_t> saved_outputs_;
  ModulesBySequence modules_;
  RecorderSettings settings_;
  std::shared_ptr<Observation> seen_;
  std::shared_ptr<WrapperContext> context_;
  std::shared_ptr<Call> kept_;
  Modes modes_ = Modes::current();
  std::shared_ptr<Observation> backward_seen_;  ///< Only of a tape that runs the user's code.
  int captures_ = 0;
  int observations_ = 0;
  std::shared_ptr<Lease> lease_;
  bool vacated_ = false;
  std::atomic<bool> outdated_ = false;
};

}  // namespace cudagraph_ext::detail
