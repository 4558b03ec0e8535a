#include "audit.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "../capture/fft_plans.h"
#include "autograd/autograd_graph.h"
#include "inputs.h"

namespace cudagraph_ext::detail {
namespace {

InputState::History history_of(const at::Tensor& tensor) {
  if (!tensor.requires_grad()) return {};
  if (tensor.is_leaf()) {
    return {tensor.unsafeGetTensorImpl(), torch::autograd::impl::hooks(tensor).size()};
  }
  const auto& node = tensor.grad_fn();
  return {node.get(), node->tensor_pre_hooks().size() + node->retains_grad_hooks().size()};
}

/// The results of a replay hang side by side on one node, so a change in place to one of them would
/// not count in the gradient of the other.
bool overlap_under_autograd(at::TensorList result) {
  Tensors differentiable;
  for (const at::Tensor& tensor : result) {
    if (tensor.defined() && tensor.grad_fn()) differentiable.push_back(tensor);
  }
  const auto aliases = find_aliases(differentiable);
  return std::ranges::any_of(aliases, [&](const Alias& alias) {
    return alias.extent.bytes() > 0 && alias.twin != aliases[alias.leader].twin;
  });
}

std::optional<Reason> audit_outside(const Outside& outside) {
  for (const OutsideStorage& guard : outside.storages) {
    if (guard.on_gpu) continue;
    if (guard.written) {
      return because("writes a tensor on the CPU (" + guard.user + ")",
                     "Keep that tensor on the GPU; for an optimizer, use cg.capturable.");
    }
    if (!guard.contents) {
      return because("reads a large tensor on the CPU (" + guard.user + ")",
                     "Keep that tensor on the GPU.");
    }
  }
  return std::nullopt;
}

}  // namespace

InputState::InputState(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    states_.emplace_back(Placement::of(*tensor.unsafeGetTensorImpl()), history_of(tensor));
  }
}

bool InputState::holds(at::TensorList tensors) const {
  return std::ranges::equal(states_, tensors, [](const auto& state, const at::Tensor& tensor) {
    return state.first.matches(*tensor.unsafeGetTensorImpl()) && state.second == history_of(tensor);
  });
}

Reason changed_state(Watch& watch) {
  Reason reason = watch.difference();
  reason.cause = "changes " + reason.cause;
  reason.remedy =
      "Return the value instead, keep it in a tensor that is changed in place, or "
      "change it outside the call.";
  return reason;
}

std::optional<Reason> audit(Call& call, at::TensorList tensors, const InputState& before,
                            const Trace& trace, const Outside& outside, Watch* storing) {
  if (call.changed_arguments() && (storing == nullptr || !call.can_store(*storing))) {
    return because(
        "changes a list, dict or dataclass among its arguments, or a tensor's attributes",
        "Return the new values instead.");
  }
  if (!before.holds(tensors)) {
    return because("changes the shape, storage, autograd history or hooks of an input in place",
                   "Use the out-of-place operator, or change the input before the call.");
  }
  if (trace.ran_backward && std::ranges::any_of(tensors, &at::Tensor::requires_grad)) {
    return because("runs a backward pass that may reach an input",
                   "Pass the input detached, and make a copy inside the call that requires grad.");
  }
  if (trace.fft_plans > 0 && trace.device && !fft_cache_holds(*trace.device, trace.fft_plans)) {
    return because("may need more FFT plans than torch keeps",
                   "Raise torch.backends.cuda.cufft_plan_cache.max_size.");
  }
  return audit_outside(outside);
}

bool needs_tape(at::TensorList result, const Trace& trace) {
  return std::ranges::any_of(result, [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.requires_grad() && !tensor.is_leaf() &&
           !leads_to(tensor, trace.spent_nodes);
  });
}

std::optional<Reason> audit_result(at::TensorList result, const Trace& trace) {
  if (std::ranges::any_of(result, [](auto& it) { return it.defined() && !is_replayable(it); })) {
    return because("returns a sparse, nested, conjugated or subclassed tensor",
                   "Return a dense tensor, and convert it outside the call.");
  }
  if (trace.ran_backward && needs_tape(result, trace)) {
    return because("runs a backward pass, and leaves more of one to its caller",
                   "Wrap the whole step, with its last backward pass.");
  }
  if (overlap_under_autograd(result) && needs_tape(result, trace)) {
    return because("returns a tensor that needs gradients, and also a view of it",
                   "Take the view outside the call, or return a clone.");
  }
  return std::nullopt;
}

}  // namespace cudagraph_ext::detail
