#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>

#include "pair.h"

namespace cudagraph_ext::detail {

/// The one node that a wrapped call leaves in the caller's autograd graph. It has an edge for each
/// exit of its pair's tape, and keeps the pair busy.
class GraphedBackward : public torch::autograd::Node {
 public:
  explicit GraphedBackward(std::shared_ptr<Pair> pair) : pair_(std::move(pair)) {}
  ~GraphedBackward() override { GraphedBackward::release_variables(); }
  GraphedBackward(const GraphedBackward&) = delete;
  GraphedBackward& operator=(const GraphedBackward&) = delete;

  [[nodiscard]] std::string name() const override { return "GraphedBackward"; }
  void release_variables() override;

  /// Joins it to the call's inputs, the leaves and the `outputs` of the forward graph.
  void connect(Call& call, at::TensorList outputs);

  ForwardCall forward;

 protected:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override;

 private:
  [[nodiscard]] Tape::Routes routes(const std::vector<bool>& unreached);
  Tensors recompute(at::TensorList gradients, const std::vector<bool>& unreached,
                    torch::autograd::edge_list& roots);
  void replace_after_pass(torch::autograd::edge_list roots);
  void prune(const torch::autograd::variable_list& gradients);

  std::shared_ptr<Pair> pair_;
  std::shared_ptr<SharedCasts> casts_;
  /// It only leads on to the nodes of the same call, made eagerly.
  bool replaced_ = false;
};

}  // namespace cudagraph_ext::detail
