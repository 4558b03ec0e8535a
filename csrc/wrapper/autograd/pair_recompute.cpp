// A gradient that is itself differentiated needs a tape that leads to the caller's tensors, so
// that one forward call is made again, eagerly, from the state in which it was first made.

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <map>

#include "../toggles/skipping.h"
#include "autograd_graph.h"
#include "pair.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;

/// While it lives, the buffers and generators that a forward call advanced are as they were before.
class Rewind {
 public:
  Rewind(const CapturedCall& captured, const ForwardCall& forward) : captured_(captured) {
    for (const Copy& backup : captured.backups) {
      const c10::Storage& present = present_.emplace_back(allocate_storage(backup.value));
      check(copy(present.mutable_data(), backup.from, backup.value), "save a buffer");
      check(copy(backup.from, backup.to, backup.value), "rewind a buffer");
    }
    const RngStates& rng_states = captured.recording().rng_states;
    for (size_t i = 0; i < rng_states.size(); ++i) {
      positions_.push_back(Position::of(rng_states[i].generator));
      forward.positions[i].restore(rng_states[i].generator);
    }
  }

  ~Rewind() {
    for (size_t i = 0; i < present_.size(); ++i) {
      copy(captured_.backups[i].from, present_[i].data(), present_[i].nbytes());
    }
    for (size_t i = 0; i < positions_.size(); ++i) {
      positions_[i].restore(captured_.recording().rng_states[i].generator);
    }
  }

  Rewind(const Rewind&) = delete;
  Rewind& operator=(const Rewind&) = delete;

 private:
  static cudaError_t copy(const void* to, const void* from, size_t bytes) {
    return copy_on(c10::cuda::getCurrentCUDAStream(), {from, const_cast<void*>(to), bytes});
  }

  const CapturedCall& captured_;
  std::vector<c10::Storage> present_;
  std::vector<Position> positions_;
};

}  // namespace

Tensors Pair::recompute(const ForwardCall& forward, at::TensorList gradients,
                        const std::vector<bool>& needed, autograd::edge_list& roots) {
  seen_->tape_cause = "is differentiated twice (create_graph=True)";
  bool unchanged = seen_->watch->check(*kept_) == Match::Holds &&
                   captured_->recording().outside.holds() && tape_->unchanged(forward.stamps) &&
                   std::ranges::none_of(captured_->inputs.spans(), &Inputs::Span::written);
  for (size_t i = 0; i < forward.inputs.size(); ++i) {
    unchanged &= forward.input_versions[i] == version_of(*forward.inputs[i].unsafeGetTensorImpl());
  }
  if (!unchanged) {
    throw GraphError(context_->diagnostics.subject() +
                     ": cannot differentiate with create_graph=True, because an input, a weight or "
                     "the module's state has changed since the forward call. Later calls of this "
                     "kind run eagerly; call cg.unwrap(wrapper) for them from the start.");
  }

  const c10::cuda::CUDAGuard device(settings_.pool->device());
  // Each input gets a view, at which the pass stops: what lies behind it is the caller's to run.
  Tensors inputs = forward.inputs;
  std::map<c10::TensorImpl*, at::Tensor> views;
  for (at::Tensor& input : inputs) {
    if (!input.requires_grad()) continue;
    input = views.try_emplace(input.unsafeGetTensorImpl(), input.view_as(input)).first->second;
  }
  const Rewind rewind(*captured_, forward);
  const uint64_t first_number = at::sequence_number::peek();
  Tensors outputs;
  {
    const auto restore =
        c10::make_scope_exit([outer = Modes::current(), in_block = casts_outlive_call()] {
          outer.apply();
          if (!in_block) at::autocast::clear_cache();
        });
    modes_.apply();
    kept_->rules = context_->rules.get();
    kept_->toggles = forward.toggles;
    run_eagerly(*kept_, [&] { kept_->run_with(inputs); });
    outputs = kept_->take_result(*seen_->watch).tensors;
  }

  for (const size_t index : tape_->differentiable()) {
    roots.push_back(autograd::impl::gradient_edge(outputs[index]));
  }
  // The new nodes take the place, in autograd's order, that those of an eager call would have had.
  std::unordered_set<const autograd::Node*> starts;
  for (const auto& [_, view] : views) {
    view.grad_fn()->set_sequence_nr(forward.first_number);
    starts.insert(view.grad_fn().get());
  }
  const uint64_t count = at::sequence_number::peek() - first_number;
  walk(roots, [&](autograd::Node& node) {
    const uint64_t place = node.sequence_nr() - first_number;
    if (starts.contains(&node) || place >= count) return false;
    node.set_sequence_nr(forward.first_number + place);
    return true;
  });
  autograd::edge_list ends;
  std::vector<size_t> exit_of_end;
  for (size_t i = 0; i < needed.size(); ++i) {
    const Tape::Exit& exit = tape_->exits()[i];
    const autograd::Edge end = autograd::impl::gradient_edge(
        exit.input ? inputs[*exit.input] : at::Tensor(exit.leaf->lock()));
    if (!needed[i] || std::ranges::find(ends, end) != ends.end()) continue;
    ends.push_back(end);
    exit_of_end.push_back(i);
  }
  std::vector<autograd::Edge> behind;
  for (const auto& [_, view] : views)
    behind.push_back(std::exchange(view.grad_fn()->next_edges()[0], {}));
  const auto rejoin = c10::make_scope_exit([&] {
    auto edge = behind.begin();
    for (const auto& [_, view] : views) view.grad_fn()->next_edges()[0] = *edge++;
  });
  Tensors found = differentiate(roots, gradients, ends, true);
  Tensors all(needed.size());
  for (size_t i = 0; i < found.size(); ++i) all[exit_of_end[i]] = std::move(found[i]);
  return all;
}

}  // namespace cudagraph_ext::detail
