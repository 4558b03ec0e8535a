#pragma once

#include <torch/csrc/autograd/function.h>

#include <unordered_set>
#include <vector>

#include "../../compat/tensors.h"

// Walking, rewiring and running autograd's graph.

namespace cudagraph_ext::detail {

/// A node whose results are its gradients.
struct IdentityNode : torch::autograd::Node {
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    return std::move(gradients);
  }
};

/// Calls `visit` once for each node behind `roots`, and goes on behind it if that returns true.
template <class Visit>
void walk(const torch::autograd::edge_list& roots, Visit visit) {
  std::unordered_set<torch::autograd::Node*> seen;
  std::vector<torch::autograd::Node*> open;
  const auto reach = [&](const torch::autograd::edge_list& edges) {
    for (const torch::autograd::Edge& edge : edges) {
      if (edge.is_valid() && seen.insert(edge.function.get()).second) {
        open.push_back(edge.function.get());
      }
    }
  };
  reach(roots);
  while (!open.empty()) {
    torch::autograd::Node* node = open.back();
    open.pop_back();
    if (visit(*node)) reach(node->next_edges());
  }
}

/// Whether a backward pass from `tensor` would meet one of the `spent` nodes.
bool leads_to(const at::Tensor& tensor, const std::unordered_set<uint64_t>& spent);

void redirect(torch::autograd::Node& node, size_t edge, const torch::autograd::Edge& to);

/// Runs autograd from the `roots` that have a gradient to `ends`, and keeps the graph.
Tensors differentiate(const torch::autograd::edge_list& roots, at::TensorList gradients,
                      const torch::autograd::edge_list& ends, bool create_graph);

// The rest is for a node that is running, and concerns the backward pass that runs it.

/// Whether part of the gradient that goes along this edge has come by another way already.
bool has_partial_gradient(const torch::autograd::Edge& edge);

/// For each of the node's inputs, whether the pass has an edge to it or starts there.
std::vector<bool> reached_inputs(const torch::autograd::Node& node,
                                 const torch::autograd::variable_list& gradients);

/// Makes the pass go on as if the node had never had the `dead` edges, so that what only they lead
/// to does not run. It may give the node more edges, which take undefined gradients. The node has
/// its own again once the pass is over.
void prune_edges(torch::autograd::Node& node, const std::vector<bool>& dead);

}  // namespace cudagraph_ext::detail
