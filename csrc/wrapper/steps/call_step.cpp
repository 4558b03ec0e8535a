#include "call_step.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "../../trace/regions.h"
#include "../observation.h"

namespace cudagraph_ext::detail {
namespace {

Tensors gradients_of_all(const std::vector<at::Tensor>& tensors) {
  Tensors gradients;
  for (const at::Tensor& tensor : tensors)
    gradients.push_back(tensor.unsafeGetTensorImpl()->grad());
  return gradients;
}

/// A graph gets a copy of it, in a block of its own.
bool can_be_returned(const at::Tensor& tensor, Tracer& tracer) {
  if (!is_replayable(tensor) || !tensor.is_cuda() || tensor.requires_grad()) return false;
  const uintptr_t begin = extent_of(*tensor.unsafeGetTensorImpl()).begin;
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         tensor.numel() > 0 && !tracer.footprint().is_input(tensor) &&
         tracer.allocations().find(begin).bytes() == 0;
}

}  // namespace

Reason step_reason(const std::string& cause) {
  return because(cause,
                 "Call that function outside the wrapped call; for an optimizer, "
                 "cg.capturable needs no call step.");
}

bool CallStep::is_like_result(const Result& other) const {
  const auto same = [](const auto& seen, const at::Tensor& tensor) {
    const Placement& placement = seen.first;
    return is_replayable(tensor) && tensor.is_cuda() && !tensor.requires_grad() &&
           tensor.dtype() == placement.dtype && tensor.sizes().equals(placement.sizes) &&
           tensor.strides().equals(placement.strides);
  };
  return result->equals(*other.shape) && std::ranges::equal(returned, other.tensors, same);
}

StepObserver::StepObserver(Call& call, Watch& watch, Tracer& tracer, EffectMonitor& monitor)
    : call_(call),
      watch_(watch),
      tracer_(tracer),
      monitor_(monitor),
      grad_mode_(c10::GradMode::is_enabled()),
      stream_(current_stream(call)) {
  monitor.on_call_step = [this](Invocation& invocation) { on_call_step(invocation); };
  monitor.on_passed_read = [this](const at::Tensor&, const std::optional<ResultPlace>&) {
    ++steps_.passed_reads;
    tracer_.checks.reset();
    tracer_.pass_over_read();
    return true;
  };
}

void StepObserver::on_call_step(Invocation& invocation) {
  tracer_.checks.reset();
  bool has_run = false;
  try {
    if (!tracer_.trace().objection) observe(invocation, has_run);
  } catch (const Refusal& refusal) {
    tracer_.object(refusal.reason);
  }
  if (has_run) return;
  const Tracer::Pause pause(tracer_);
  invocation.run();
}

/// A replay calls the function in the state in which it was called itself, but for the grad mode.
void StepObserver::require_state_of_start() {
  if (watch_.check(call_) != Match::Holds) throw Refusal{changed_state(watch_)};
  if (call_.changed_arguments()) {
    throw Refusal{because("changes its state or its arguments before a call step has returned",
                          "Make that change after the last call step.")};
  }
  const c10::AutoGradMode grad_mode(grad_mode_);
  if (Modes::current() != modes_ || current_stream(call_) != stream_ ||
      !tracer_.trace().streams.empty()) {
    throw Refusal{step_reason("has a call step under autocast, other flags or another stream")};
  }
}

void StepObserver::observe(Invocation& invocation, bool& has_run) {
  require_state_of_start();
  const Result before = invocation.take_apart(watch_);
  const std::vector<at::Tensor> watched = watch_.tensors();
  const Outside held = guard_all(watched, tracer_.allocations());
  const Tensors gradients = gradients_of_all(watched);
  Tensors given = before.tensors;
  std::ranges::copy_if(gradients, std::back_inserter(given), &at::Tensor::defined);
  const auto is_in_reach = [&](const at::Tensor& it) {
    return is_replayable(it) && (it.is_cuda() || !tracer_.footprint().is_made(it));
  };
  if (!std::ranges::all_of(given, is_in_reach)) {
    throw Refusal{step_reason("gives a call step a sparse tensor, or a new one on the CPU")};
  }
  const InputState layouts(given);
  bool ran_backward = false;
  {
    const Tracer::Pause pause(tracer_);
    has_run = true;
    invocation.run();
    ran_backward = pause.met_backward();
  }
  if (std::ranges::any_of(before.tensors, [&](const at::Tensor& it) {
        return it.requires_grad() && !it.is_leaf() && (ran_backward || it.retains_grad());
      })) {
    throw Refusal{step_reason("has a call step that may use an argument's autograd history")};
  }
  require_state_of_start();
  const Result after = invocation.take_apart(watch_);
  if (!before.shape->equals(*after.shape) || !held.holds() || !layouts.holds(given) ||
      !std::ranges::equal(before.tensors, after.tensors, &at::Tensor::is_same) ||
      !std::ranges::equal(gradients, gradients_of_all(watched), &at::Tensor::is_same)) {
    throw Refusal{
        step_reason("has a call step that changes a container, a layout, a CPU tensor or a .grad "
                    "of the call's")};
  }
  const Result result = invocation.result();
  CallStep step{before.shape,      result.shape,    {}, c10::GradMode::is_enabled(),
                monitor_.module(), current_region()};
  for (const at::Tensor& tensor : result.tensors) {
    if (!can_be_returned(tensor, tracer_)) {
      throw Refusal{
          step_reason("has a call step that returns other than a new, dense GPU tensor "
                      "with no gradient")};
    }
    step.returned.emplace_back(Placement::of(*tensor.unsafeGetTensorImpl()), tensor.is_inference());
    returned_.push_back(tensor.storage().getWeakStorageImpl());
  }
  if (steps_.calls.empty()) launches_at_first_ = tracer_.trace().launches;
  steps_.calls.push_back(std::move(step));
}

Steps StepObserver::finish(const Outside& outside, bool needs_tape) {
  if (steps_.empty()) return {};
  // A trial and a second derivative run the call again.
  if (needs_tape || tracer_.trace().foreign) {
    throw Refusal{step_reason(
        "has a call step or returns a read, and also needs gradients or runs an extension")};
  }
  for (const OutsideStorage& guard : outside.storages) {
    if (guard.written && std::ranges::count(returned_, guard.storage._unsafe_get_target(),
                                            &WeakStorage::_unsafe_get_target) > 0) {
      throw Refusal{
          because("changes the result of a call step in place", "Use the out-of-place operator.")};
    }
  }
  steps_.resumes = !steps_.calls.empty() && (tracer_.trace().launches > launches_at_first_ ||
                                             tracer_.trace().launched || !returned_.empty());
  // It sets generators back, to a place that a call step may have moved.
  if (steps_.resumes && monitor_.recomputes() && tracer_.trace().drew) {
    throw Refusal{step_reason("has a call step in the middle, beside a checkpoint with dropout")};
  }
  return std::move(steps_);
}

}  // namespace cudagraph_ext::detail
