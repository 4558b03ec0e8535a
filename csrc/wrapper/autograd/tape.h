#pragma once

#include <torch/csrc/autograd/function.h>

#include <map>
#include <vector>

#include "../../compat/tensors.h"
#include "../../compat/versions.h"
#include "../../trace/weight_casts.h"
#include "shared_casts.h"

namespace cudagraph_ext::detail {

/// Whether a node runs none of the user's code, and reads only what it has saved.
bool is_torchs_own(torch::autograd::Node& node);

/// Gives each stand-in the autograd history of its real input, through a node that passes
/// gradients on. If the capture is given up, gradients flow as if the real inputs had been used.
void connect(at::TensorList staged, at::TensorList real);

/// The autograd graph of a captured forward call, cut loose from all that is outside it. Running
/// it fires no hook of a parameter or an input, and keeps its saved tensors.
class Tape {
 public:
  /// Where a gradient leaves the tape. Sums depend on their order, so there is an exit for each use
  /// of an input or a leaf, in the order in which autograd would reach them.
  struct Exit {
    std::optional<size_t> input;
    std::optional<WeakTensor> leaf;
    std::optional<size_t> cast;  ///< Set for a use of the leaf's cast, which is in `casts()`.
    size_t first = 0;            ///< The first exit for the same tensor.
    torch::autograd::Node* from = nullptr;
    size_t edge = 0;
    torch::autograd::Edge sink;
  };

  /// What becomes of the gradient at an exit, in one backward pass.
  enum class Route : uint8_t {
    None,
    Own,
    First,   ///< It is added up with the others at the first exit.
    Inside,  ///< It goes on to the tape's own cast.
  };
  using Routes = std::vector<Route>;

  /// Follows the `differentiable` ones of `outputs` back to the stand-ins and the outside leaves.
  /// Throws Refusal if they lead anywhere else. Nothing changes until `cut`.
  Tape(at::TensorList outputs, std::vector<size_t> differentiable, at::TensorList staged,
       const Outside& outside, uint64_t first_sequence_number,
       const std::optional<WeightCasts>& casts);
  void cut(at::TensorList staged);
  /// Once the call's own references to them are gone: forgets the inputs and outputs that no node
  /// has saved, which the caller is free to change.
  void forget_unsaved();

  /// The versions, at one forward call, of the tensors that the tape may have saved.
  struct Stamp {
    c10::VariableVersion counter;
    uint32_t version = 0;
  };
  using Stamps = std::vector<Stamp>;
  [[nodiscard]] Stamps stamp(at::TensorList inputs, at::TensorList outputs) const;
  /// This leaves out what the call itself writes, as batch norm does its count. Each forward call
  /// changes that, and few nodes save it.
  [[nodiscard]] bool unchanged(const Stamps& stamps) const;
  /// Whether one of those has changed since, and is among what a backward pass has `used`.
  [[nodiscard]] bool uses_rewritten(const Stamps& stamps, const Outside& used) const;

  /// The inputs and outputs that a node has saved.
  [[nodiscard]] std::vector<size_t> saved_inputs() const { return saved(Saved::Source::Input); }
  [[nodiscard]] std::vector<size_t> saved_outputs() const { return saved(Saved::Source::Output); }

  /// Returns a gradient for each exit, undefined where its route is not `Own` or there is none.
  /// `gradients` has one for each differentiable output, and some may be undefined. If a saved
  /// tensor has changed since its stamp, autograd raises its usual error.
  [[nodiscard]] Tensors run(at::TensorList gradients, const Routes& routes, const Stamps& stamps);
  /// For each exit, whether none of these differentiable outputs leads to it.
  [[nodiscard]] const std::vector<bool>& unreached(const std::vector<bool>& outputs);

  [[nodiscard]] const std::vector<size_t>& differentiable() const { return differentiable_; }
  /// Whether all its nodes are torch's own and have no hooks, so that it reads only what they
  /// saved.
  [[nodiscard]] bool is_plain() const { return plain_; }
  /// Says that its nodes get what they have saved by running the user's code.
  void expect_users_code() { plain_ = false; }
  /// The places, among the differentiable outputs, of those that went into another.
  [[nodiscard]] const std::vector<size_t>& inner_outputs() const { return inner_outputs_; }
  [[nodiscard]] const std::vector<Exit>& exits() const { return exits_; }
  [[nodiscard]] const std::shared_ptr<std::vector<CastExits>>& casts() const { return casts_; }
  /// How many of autograd's sequence numbers the eager call takes.
  [[nodiscard]] uint64_t length() const { return length_; }

 private:
  /// A version counter of the capture, and whose counter stands for it in a later call.
  struct Saved {
    enum class Source : uint8_t { Outside, Written, Input, Output };

    c10::VariableVersion counter;
    uint32_t version;
    Source source;
    size_t index;
    WeakStorage storage;
  };

  [[nodiscard]] std::vector<size_t> saved(Saved::Source source) const;
  void find_exits(at::TensorList staged, const Outside& outside, uint64_t first_sequence_number,
                  const std::optional<WeightCasts>& casts);
  void note_saved(const c10::TensorImpl& tensor, Saved::Source source, size_t index);

  std::vector<size_t> differentiable_;
  torch::autograd::edge_list roots_;
  bool plain_ = true;
  std::vector<size_t> inner_outputs_;
  std::vector<Exit> exits_;
  std::shared_ptr<std::vector<CastExits>> casts_ = std::make_shared<std::vector<CastExits>>();
  torch::autograd::edge_list cast_nodes_;
  uint64_t length_ = 0;
  std::map<std::vector<bool>, std::vector<bool>> unreached_;
  std::vector<Saved> saved_;
};

}  // namespace cudagraph_ext::detail
