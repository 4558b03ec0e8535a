#pragma once

#include <torch/csrc/autograd/function.h>

#include <functional>
#include <unordered_set>
#include <vector>

#include "../trace/torch_compat.h"
#include "tensors.h"

namespace cudagraph_ext::detail {

/// Gives each stand-in the autograd history of its real input, through a node that passes
/// gradients on. If the capture is given up, gradients flow as if the real inputs had been used.
void connect(at::TensorList staged, at::TensorList real);

/// Whether a backward pass from `tensor` would meet one of the `spent` nodes.
bool leads_to(const at::Tensor& tensor, const std::unordered_set<uint64_t>& spent);

/// Results of a replay hang side by side on one node. If one of them went into another, a hook on
/// it would miss the gradient that comes that way.
constexpr const char* kInnerHookCause =
    "returns a tensor that went into another result, and its gradient is hooked or retained";

/// Calls `notify` if a backward pass finds a hook on such a result of an eager call.
void on_inner_hook(at::TensorList results, const std::function<void()>& notify);

/// The autograd graph of a captured forward call, cut loose from all that is outside it. Running
/// it fires no hook of a parameter or an input, and keeps its saved tensors.
class Tape {
 public:
  /// Where a gradient leaves the tape. An input has one exit for each use, in the order in which
  /// autograd would reach them, so that they are summed with its other gradients as in eager.
  struct Exit {
    std::optional<size_t> input;
    std::optional<WeakTensor> leaf;
    torch::autograd::Edge sink;
  };

  /// Follows the `differentiable` ones of `outputs` back to the stand-ins and the outside leaves.
  /// Throws Refusal if they lead anywhere else. Nothing changes until `cut`.
  Tape(at::TensorList outputs, std::vector<size_t> differentiable, at::TensorList staged,
       const Outside& outside, uint64_t first_sequence_number);
  void cut(at::TensorList staged);
  /// Once the call's own references to them are gone: forgets the inputs and outputs that no node
  /// has saved, which the caller is free to change.
  void forget_unsaved();

  /// The versions, at one forward call, of the tensors that the tape may have saved.
  using Stamps = std::vector<std::pair<c10::VariableVersion, uint32_t>>;
  [[nodiscard]] Stamps stamp(at::TensorList inputs, at::TensorList outputs) const;
  [[nodiscard]] static bool unchanged(const Stamps& stamps);

  /// Returns a gradient for each exit, undefined where it is not `needed` or there is none.
  /// `gradients` has one for each differentiable output, and some may be undefined. If a saved
  /// tensor has changed since its stamp, autograd raises its usual error.
  [[nodiscard]] Tensors run(at::TensorList gradients, const std::vector<bool>& needed,
                            const Stamps& stamps) const;

  [[nodiscard]] const std::vector<size_t>& differentiable() const { return differentiable_; }
  /// Whether all its nodes are torch's own and have no hooks, so that it reads only what they
  /// saved.
  [[nodiscard]] bool is_plain() const { return plain_; }
  /// The places, among the differentiable outputs, of those that went into another.
  [[nodiscard]] const std::vector<size_t>& inner_outputs() const { return inner_outputs_; }
  [[nodiscard]] const std::vector<Exit>& exits() const { return exits_; }

 private:
  struct Crossing {
    torch::autograd::Node* from;
    size_t edge;
    size_t exit;
  };

  /// A version counter of the capture, and whose counter stands for it in a later call.
  struct Saved {
    enum class Source : uint8_t { Outside, Written, Input, Output };

    c10::VariableVersion counter;
    uint32_t version;
    Source source;
    size_t index;
  };

  void note_saved(const c10::TensorImpl& tensor, Saved::Source source, size_t index);

  std::vector<size_t> differentiable_;
  torch::autograd::edge_list roots_;
  bool plain_ = true;
  std::vector<size_t> inner_outputs_;
  std::vector<Exit> exits_;
  std::vector<Crossing> crossings_;
  std::vector<Saved> saved_;
};

/// Runs autograd from the `roots` that have a gradient to `ends`, and keeps the graph.
Tensors differentiate(const torch::autograd::edge_list& roots, at::TensorList gradients,
                      const torch::autograd::edge_list& ends, bool create_graph);

}  // namespace cudagraph_ext::detail
