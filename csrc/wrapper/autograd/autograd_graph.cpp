#include "autograd_graph.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "../../compat/versions.h"

namespace cudagraph_ext::detail {

namespace autograd = torch::autograd;
using autograd::Node;

bool leads_to(const at::Tensor& tensor, const std::unordered_set<uint64_t>& spent) {
  bool found = false;
  walk({autograd::impl::gradient_edge(tensor)}, [&](const Node& node) {
    found |= spent.contains(node.sequence_nr());
    return !found;
  });
  return found;
}

// The node of a change to a view holds the operator's own, which must keep the same edges.
void redirect(Node& node, size_t edge, const autograd::Edge& to) {
  node.next_edges()[edge] = to;
  auto* slices = dynamic_cast<autograd::CopySlices*>(&node);
  if (slices != nullptr && edge > 0) slices->fn->next_edges()[edge] = to;
}

Tensors differentiate(const autograd::edge_list& roots, at::TensorList gradients,
                      const autograd::edge_list& ends, bool create_graph) {
  autograd::edge_list given_roots;
  autograd::variable_list given;
  for (size_t i = 0; i < roots.size(); ++i) {
    if (!gradients[i].defined()) continue;
    given_roots.push_back(roots[i]);
    given.push_back(gradients[i]);
  }
  if (given.empty() || ends.empty()) return Tensors(ends.size());
  auto found = autograd::Engine::get_default_engine().execute(given_roots, given, true,
                                                              create_graph, false, ends);
  return {std::make_move_iterator(found.begin()), std::make_move_iterator(found.end())};
}

bool has_partial_gradient(const autograd::Edge& edge) {
  autograd::GraphTask& task = compat::current_graph_task();
  const std::lock_guard lock(task.mutex_);
  const auto waiting = task.not_ready_.find(edge.function.get());
  return waiting != task.not_ready_.end() && waiting->second.buffer[edge.input_nr].defined();
}

std::vector<bool> reached_inputs(const Node& node, const autograd::variable_list& gradients) {
  std::vector<bool> reached(gradients.size());
  for (size_t i = 0; i < reached.size(); ++i) reached[i] = gradients[i].defined();
  const auto note = [&](const Node* earlier) {
    for (const autograd::Edge& edge : earlier->next_edges()) {
      if (edge.function.get() == &node) reached[edge.input_nr] = true;
    }
  };
  const autograd::GraphTask& task = compat::current_graph_task();
  std::ranges::for_each(task.nodes_in_graph_, note);
  std::ranges::for_each(task.graph_roots_, note);
  return reached;
}

// The engine runs a node once as many edges have delivered to it as it counted at the start.
void prune_edges(Node& node, const std::vector<bool>& dead) {
  autograd::GraphTask& task = compat::current_graph_task();
  // The pass may end in an error, and then drops its callbacks without calling them.
  std::shared_ptr<void> restore(nullptr, [self = node.getptr(), edges = node.next_edges()](void*) {
    self->next_edges() = edges;
  });
  autograd::Engine::get_default_engine().queue_callback(
      [restore = std::make_shared<decltype(restore)>(std::move(restore))] { restore->reset(); });

  autograd::edge_list open;
  for (size_t i = 0; i < dead.size(); ++i) {
    if (dead[i]) open.push_back(std::exchange(node.next_edges()[i], {}));
  }
  const std::lock_guard lock(task.mutex_);
  while (!open.empty()) {
    const autograd::Edge edge = std::move(open.back());
    open.pop_back();
    Node* next = edge.function.get();
    const auto count = task.dependencies_.find(next);
    if (count == task.dependencies_.end()) continue;
    const auto wanted = task.exec_info_.find(next);
    const bool runs =
        task.exec_info_.empty() || (wanted != task.exec_info_.end() && wanted->second.needed_);
    if (count->second > 1) {
      --count->second;
    } else if (!runs || task.not_ready_.contains(next)) {
      node.next_edges().push_back(edge);
    } else {
      task.dependencies_.erase(count);
      open.insert(open.end(), next->next_edges().begin(), next->next_edges().end());
    }
  }
}

}  // namespace cudagraph_ext::detail
