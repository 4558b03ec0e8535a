#include "inner_results.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "autograd_graph.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;

class Finder : public autograd::FunctionPreHook {
 public:
  using Look = std::function<void(const autograd::variable_list&)>;

  explicit Finder(Look look) : look_(std::move(look)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    look_(gradients);
    return gradients;
  }

 private:
  Look look_;
};

/// The node's inputs whose gradients the running pass is to return, as `autograd.grad` does.
std::vector<size_t> requested_inputs(autograd::Node& node) {
  std::vector<size_t> inputs;
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  if (wanted == nullptr || !wanted->contains(&node) || !wanted->at(&node).captures_) return inputs;
  for (const auto& capture : *wanted->at(&node).captures_) inputs.push_back(capture.input_idx_);
  return inputs;
}

}  // namespace

autograd::edge_list inner_roots(const autograd::edge_list& roots) {
  autograd::edge_list inner;
  if (roots.size() < 2) return inner;
  walk(roots, [&](const autograd::Node& node) {
    for (const autograd::Edge& edge : node.next_edges()) {
      if (std::ranges::count(roots, edge) > 0 && std::ranges::count(inner, edge) == 0)
        inner.push_back(edge);
    }
    return true;
  });
  return inner;
}

void on_inner_hook(at::TensorList results, const std::function<void()>& notify) {
  autograd::edge_list roots;
  for (const at::Tensor& result : results) {
    if (result.grad_fn()) roots.push_back(autograd::impl::gradient_edge(result));
  }
  for (const autograd::Edge& edge : inner_roots(roots)) {
    autograd::Node& node = *edge.function;  // It owns the hook.
    node.add_tensor_pre_hook(std::make_unique<Finder>([&node, notify](const auto&) {
      if (!requested_inputs(node).empty() || !node.retains_grad_hooks().empty() ||
          !std::ranges::all_of(node.tensor_pre_hooks(), [](auto& it) { return is_finder(*it); })) {
        notify();
      }
    }));
  }
}

void on_inner_request(autograd::Node& node, std::vector<size_t> inner,
                      std::function<void()> notify) {
  node.add_tensor_pre_hook(std::make_unique<Finder>(
      [&node, inner = std::move(inner), notify = std::move(notify)](const auto& gradients) {
        const auto arrived = std::ranges::count_if(gradients, &at::Tensor::defined);
        for (const size_t input : requested_inputs(node)) {
          const bool has_others = arrived > (gradients[input].defined() ? 1 : 0);
          if (has_others && std::ranges::count(inner, input) > 0) return notify();
        }
      }));
}

bool is_finder(const autograd::FunctionPreHook& hook) {
  return dynamic_cast<const Finder*>(&hook) != nullptr;
}

}  // namespace cudagraph_ext::detail
