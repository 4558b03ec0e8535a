#include "graphed_backward.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

#include "autograd_graph.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;
using Route = Tape::Route;

/// For the node, a shared cast, and what must come after that.
constexpr uint64_t kFewestNumbers = 3;

bool any(const std::vector<bool>& flags) { return std::ranges::count(flags, true) > 0; }

}  // namespace

void GraphedBackward::release_variables() {
  const std::lock_guard lock(mutex_);
  if (casts_) casts_->close();
  forward = {};
  if (const auto pair = std::exchange(pair_, nullptr)) pair->release();
}

void GraphedBackward::connect(Call& call, at::TensorList outputs) {
  const Tape& tape = pair_->tape();
  // Autograd orders nodes by these numbers, so the call takes as many as in eager.
  forward.first_number = at::sequence_number::peek();
  for (uint64_t i = std::max(tape.length(), kFewestNumbers); i > 0; --i) {
    set_sequence_nr(at::sequence_number::get_and_increment());
  }
  next_edges().reserve(tape.exits().size());
  for (const Tape::Exit& exit : tape.exits()) {
    add_next_edge(exit.cast
                      ? autograd::Edge()
                      : autograd::impl::gradient_edge(exit.input ? call.inputs[*exit.input]
                                                                 : at::Tensor(exit.leaf->lock())));
  }
  for (const size_t index : tape.differentiable()) autograd::set_history(outputs[index], getptr());
  if (tape.casts()->empty()) return;
  call.frontend.unlocked(
      [&] { casts_ = SharedCasts::watch(*this, forward.first_number, tape.casts()); });
}

// The graph may add up the uses of a tensor only if they are the first terms of its sum.
Tape::Routes GraphedBackward::routes(const std::vector<bool>& unreached) {
  const std::vector<Tape::Exit>& exits = pair_->tape().exits();
  const std::vector<bool> shared = casts_ ? casts_->close() : std::vector<bool>();
  Tape::Routes routes(exits.size());
  for (size_t i = 0; i < exits.size(); ++i) {
    routes[i] = exits[i].cast && !shared[*exits[i].cast]         ? Route::Inside
                : !unreached[i] && task_should_compute_output(i) ? Route::Own
                                                                 : Route::None;
  }
  for (size_t i = 0; i < shared.size(); ++i) {
    if (shared[i]) routes[(*pair_->tape().casts())[i].exit] = Route::None;
  }
  for (size_t i = 0; i < exits.size(); ++i) {
    const size_t first = exits[i].first;
    if (first != i && routes[i] == Route::Own && routes[first] == Route::Own &&
        next_edge(i) == next_edge(first) && !has_partial_gradient(next_edge(i))) {
      routes[i] = Route::First;
    }
  }
  return routes;
}

Tensors GraphedBackward::recompute(at::TensorList gradients, const std::vector<bool>& unreached,
                                   autograd::edge_list& roots) {
  if (casts_) casts_->close();
  std::vector<bool> needed(num_outputs());
  for (size_t i = 0; i < needed.size(); ++i) {
    needed[i] = !pair_->tape().exits()[i].cast && !unreached[i] && task_should_compute_output(i);
  }
  return pair_->recompute(forward, gradients, needed, roots);
}

/// The gradients depend on the new nodes. A later pass must add up what comes from them and from
/// the results at those nodes, as in eager. This pass has counted the old edges.
void GraphedBackward::replace_after_pass(autograd::edge_list roots) {
  autograd::Engine::get_default_engine().queue_callback(
      [this, self = getptr(), roots = std::move(roots)] {
        if (!pair_) return;
        release_variables();
        next_edges() = roots;
        replaced_ = true;
      });
}

/// In eager, what only an unused result depends on is no part of the pass, and its hooks stay
/// quiet.
void GraphedBackward::prune(const autograd::variable_list& gradients) {
  const std::vector<bool>& dead = pair_->tape().unreached(reached_inputs(*this, gradients));
  if (any(dead)) prune_edges(*this, dead);
}

autograd::variable_list GraphedBackward::apply(autograd::variable_list&& gradients) {
  const std::lock_guard lock(mutex_);
  if (replaced_) return std::move(gradients);
  TORCH_CHECK(pair_, autograd::ERR_BACKWARD_TWICE);
  pair_->refuse_inner_hooks(*this);
  std::vector<bool> defined(gradients.size());
  for (size_t i = 0; i < defined.size(); ++i) defined[i] = gradients[i].defined();
  const std::vector<bool>& unreached = pair_->tape().unreached(defined);
  Tensors found;
  autograd::edge_list roots;
  if (c10::GradMode::is_enabled()) {
    found = recompute(gradients, unreached, roots);
  } else {
    found = pair_->backward(forward, gradients, routes(unreached));
    const auto elsewhere = [own = stream()](const autograd::Edge& edge) {
      return edge.is_valid() && edge.function->stream() != own;
    };
    if (pair_->lends() && std::ranges::any_of(next_edges(), elsewhere)) pair_->lose_track();
  }
  if (any(unreached)) prune(gradients);
  if (!roots.empty()) replace_after_pass(std::move(roots));
  found.resize(num_outputs());
  return {std::make_move_iterator(found.begin()), std::make_move_iterator(found.end())};
}

}  // namespace cudagraph_ext::detail
