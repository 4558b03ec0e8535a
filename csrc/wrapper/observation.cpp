#include "observation.h"

#include <ATen/cuda/tunable/Tunable.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "../graph/options.h"
#include "../policy/sizes.h"
#include "../trace/tracing.h"
#include "autograd/inner_results.h"
#include "extension_audit.h"
#include "inputs.h"
#include "modes.h"
#include "toggles/skipping.h"

namespace cudagraph_ext::detail {
namespace {

bool may_have_gradient(const at::Tensor& tensor) {
  return tensor.requires_grad() ? tensor.is_leaf() || tensor.retains_grad()
                                : tensor.unsafeGetTensorImpl()->grad().defined();
}

bool reuses_weights(const Observation& seen, const std::vector<Instruction>& instructions) {
  std::unordered_map<uintptr_t, int> uses;
  for (const WeakTensor& leaf : seen.leaves) uses[extent_of(*leaf._unsafe_get_target()).begin] = 0;
  for (const Instruction& record : instructions) {
    uintptr_t last = 0;
    for (const Access& access : record.accesses) {
      const auto weight = uses.find(access.begin);
      if (weight != uses.end() && std::exchange(last, access.begin) != access.begin &&
          ++weight->second > 1)
        return true;
    }
  }
  return false;
}

void learn_outside(Observation& seen, const Outside& outside, const Trace& trace) {
  for (const OutsideStorage& guard : outside.storages) {
    if (guard.written) seen.written.push_back(guard);
  }
  Tensors tensors;
  for (const OutsideTensor& guard : outside.tensors) {
    tensors.emplace_back(guard.tensor.lock());
    if (seen.foreign) seen.used.push_back(guard.tensor);
  }
  for (at::Tensor& tensor : seen.watch->tensors()) tensors.push_back(std::move(tensor));
  std::unordered_set<const c10::TensorImpl*> known;
  std::vector<WeakTensor> others;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !is_replayable(tensor) ||
        !known.insert(tensor.unsafeGetTensorImpl()).second) {
      continue;
    }
    (tensor.requires_grad() && tensor.is_leaf() ? seen.leaves : others)
        .emplace_back(tensor.getIntrusivePtr());
  }
  seen.reuses_weights = reuses_weights(seen, trace.instructions);
  // Any tensor may be given a gradient.
  if (seen.watch->reads_gradients()) std::ranges::move(others, std::back_inserter(seen.leaves));
}

bool holds_input(Watch& watch, at::TensorList inputs) {
  return std::ranges::any_of(watch.tensors(), [&](const at::Tensor& held) {
    return std::ranges::any_of(inputs, [&](const at::Tensor& it) { return it.is_same(held); });
  });
}

std::optional<Reason> audit_inputs(at::TensorList inputs, Watch& watch) {
  if (std::ranges::any_of(inputs, [](auto& t) { return !t.is_cuda(); })) {
    return because("is given a tensor that is not on a GPU",
                   "Move the tensor to the GPU before the call, or pass a Python number.");
  }
  if (watch.reads_gradients() && std::ranges::any_of(inputs, may_have_gradient)) {
    return because("may look at the .grad of an input",
                   "Reach parameters through a module or a closure, and not as arguments.");
  }
  return watch.objection_to_copies(inputs);
}

/// A model and its inputs may be on a GPU though every kernel is one that no operator launches.
std::optional<c10::DeviceIndex> device_of(Call& call, Tracer& tracer) {
  if (tracer.trace().device) return tracer.trace().device;
  if (tracer.allocations().total_count() == 0) return std::nullopt;
  const auto* input = std::ranges::find_if(call.inputs, [](auto& t) { return t.is_cuda(); });
  return input != call.inputs.end() ? input->get_device() : c10::cuda::current_device();
}

bool autotunes() {
  return at::globalContext().benchmarkCuDNN() ||
         at::cuda::tunable::getTuningContext()->IsTunableOpEnabled();
}

void learn_for_family(Observation& seen, Tracer& tracer, const EffectMonitor& monitor) {
  const Trace& trace = tracer.trace();
  seen.pattern = pattern_of(trace);
  seen.generalizes = !seen.foreign && !seen.recomputes && !trace.launched &&
                     !monitor.specializes() && trace.streams.empty() && !autotunes() &&
                     seen.steps.empty() && std::ranges::none_of(seen.reads, &Read::is_floating) &&
                     std::ranges::all_of(trace.instructions, &Instruction::understood);
  seen.held =
      std::make_shared<const Outside>(guard_all(seen.watch->tensors(), tracer.allocations()));
  seen.drew = trace.drew;
  seen.generators = trace.generators;
  seen.rounding = trace.rounding;
}

}  // namespace

bool may_use_gpu(const Call& call) {
  return call.inputs.empty() || std::ranges::any_of(call.inputs, &at::Tensor::is_cuda);
}

std::optional<c10::Stream> current_stream(const Call& call) {
  return may_use_gpu(call) && c10::cuda::CUDACachingAllocator::get()->initialized()
             ? std::optional(c10::cuda::getCurrentCUDAStream().unwrap())
             : std::nullopt;
}

Outside guard_all(at::TensorList tensors, const Allocations& allocations) {
  Footprint held(allocations);
  for (const at::Tensor& tensor : tensors) {
    if (is_plain(*tensor.unsafeGetTensorImpl())) held.use(tensor, false, nullptr);
  }
  return held.outside();
}

std::optional<Fallback> judge_size(Tracer& tracer, size_t input_bytes, at::TensorList result) {
  CallSize size{tracer.trace().launches, tracer.allocations().total_count(), input_bytes};
  for (const at::Tensor& tensor : result)
    size.copied_bytes += tensor.defined() ? tensor.storage().nbytes() : 0;
  const FallbackKind kind = weigh_segment(size);
  if (kind == FallbackKind::None) return std::nullopt;
  constexpr const char* kCopiesNote =
      "Pieces that would spend more on copying their inputs and results than they save run "
      "eagerly.";
  return Fallback{kind, {}, kind == FallbackKind::Eager ? kCopiesNote : "", {}};
}

Verdict observe(Call& call, ObservationSettings settings) {
  const std::shared_ptr<Watch> before = settings.watch ? settings.watch : call.watch();
  const InputState input_state(call.inputs);
  const Inputs inputs(call.inputs);
  const Modes modes = Modes::current();
  const auto stream = current_stream(call);
  const std::unique_ptr<EffectMonitor> monitor = call.make_monitor();
  std::optional<Tracing> tracing;
  try {
    tracing.emplace(monitor.get());
  } catch (const c10::Error&) {
    monitor->finish();
    run_eagerly(call);
    return Fallback{
        FallbackKind::Eager,
        because("cannot be traced under this CUDA allocator",
                "Use torch's native allocator: remove `backend` from PYTORCH_ALLOC_CONF."),
        {},
        {}};
  }
  Tracer& tracer = **tracing;
  for (const Extent extent : inputs.extents(call.inputs)) tracer.footprint().declare(extent);
  tracer.footprint().declare_inputs(call.inputs);
  monitor->on_objection = [&](Reason reason) { tracer.object(std::move(reason)); };
  if (!settings.backward) tracer.checks.emplace();
  StepObserver steps(call.user_call(), *before, tracer, *monitor);
  run_eagerly(call, monitor.get());
  monitor->finish();
  tracing->stop();

  const Trace& trace = tracer.trace();
  if (monitor->aside() != nullptr) return Fallback{FallbackKind::Eager, {}, monitor->aside(), {}};
  if (monitor->disturbed()) return Unsettled{};
  if (monitor->left_out_work()) return Unsettled{true};
  const auto device = device_of(call, tracer);
  if (!device) {
    return Fallback{settings.segment ? FallbackKind::TooSmall : FallbackKind::Eager,
                    {},
                    settings.segment ? "" : kNoGpuNote,
                    {}};
  }
  if (trace.several_devices && !current_options().enable_multi_device) {
    return Fallback{FallbackKind::Eager, several_devices_reason(), {}, {}};
  }
  const bool may_store = !settings.segment && !trace.foreign;
  if (may_store && settings.warm && !trace.objection && call.learn_stores(*before)) {
    return Unsettled{true};
  }
  const bool changed_extension = !trace.extension_log.settings_are_unchanged();
  const bool changed = changed_extension || before->check(call.user_call()) != Match::Holds;
  auto seen = std::make_shared<Observation>();
  seen->watch = monitor->found_new_code() ? call.watch() : before;
  if (seen->watch->warming_up()) return Unsettled{true};
  // A first call fills caches and loads libraries, as no later one does.
  if ((changed || trace.outside_call || (trace.objection && monitor->found_new_code())) &&
      !settings.warm) {
    return Unsettled{};
  }

  std::optional<Reason> reason = seen->watch->objection();
  if (!reason) reason = audit_inputs(call.inputs, *seen->watch);
  if (!reason) reason = trace.objection;
  // No watch would tell when this has ended.
  if (!reason && (reason = audit_extensions(call, *seen->watch, trace))) {
    return Fallback{FallbackKind::Segments, reason, {}, {}};
  }
  if (!reason && changed) reason = changed_state(*before);
  if (!reason && (Modes::current() != modes || current_stream(call) != stream)) {
    reason = because("leaves a mode, the current stream or one of torch's flags changed",
                     "Set it outside the call, or only for a `with` block.");
  }
  const Outside outside = tracer.footprint().outside();
  Watch* storing = may_store ? seen->watch.get() : nullptr;
  if (!reason) reason = audit(call, call.inputs, input_state, trace, outside, storing);
  seen->stores = call.has_stores && call.changed_arguments();
  seen->arguments_after = call.arguments_after;
  Tensors result;
  try {
    if (!reason) result = call.result_tensors(*seen->watch);
    seen->needs_tape = needs_tape(result, trace);
    if (!reason) seen->steps = steps.finish(outside, seen->needs_tape);
  } catch (const Refusal& refusal) {
    reason = refusal.reason;
  }
  if (!reason) reason = audit_result(result, trace);
  if (!reason && seen->stores && seen->needs_tape) {
    reason = because("changes its state or its arguments, and leaves a backward pass to its caller",
                     "Return the new values instead, or wrap the whole step.");
  }
  if (reason) {
    return Fallback{FallbackKind::Segments, reason, {}, changed ? nullptr : seen->watch};
  }
  if (settings.segment) {
    if (auto fallback = judge_size(tracer, inputs.bytes(), result)) return *fallback;
  }
  for (const at::Tensor& tensor : result) {
    if (tensor.defined()) tracer.allocations().forget(address(storage_data(tensor.storage())));
  }
  seen->leaves_alive = tracer.allocations().live_count() > 0;
  seen->fingerprint = trace.fingerprint;
  seen->constants = trace.constants;
  seen->reads = trace.reads;
  seen->undone = trace.undone;
  seen->device = *device;
  seen->bytes = tracer.allocations().peak_bytes() + inputs.bytes();
  seen->foreign = trace.foreign || monitor->is_native();
  seen->extensions = trace.extension_log.extensions;
  seen->holds_input = holds_input(*seen->watch, call.inputs);
  seen->recomputes = monitor->recomputes();
  seen->vetted = !monitor->found_new_code();
  seen->exclusive = trace.ran_backward || !trace.streams.empty();
  learn_outside(*seen, outside, trace);
  learn_for_family(*seen, tracer, *monitor);
  seen->generalizes &= !call.shares_state;
  if (seen->needs_tape) {
    // Whoever hooks such a result does so from the first call on, and is found out in time.
    on_inner_hook(result, [weak = std::weak_ptr(seen)] {
      if (const auto alive = weak.lock()) alive->tape_cause = kInnerHookCause;
    });
  }
  return seen;
}

std::shared_ptr<Observation> presume(const Observation& precedent, Call& call) {
  // Under a toggle no capture can be left, which is all that a surprise allows.
  if (call.toggles || audit_inputs(call.inputs, *precedent.watch) ||
      holds_input(*precedent.watch, call.inputs)) {
    return nullptr;
  }
  auto seen = std::make_shared<Observation>(static_cast<const Findings&>(precedent));
  seen->presumed = true;
  seen->fingerprint = seen->constants = std::nullopt;
  seen->holds_input = false;
  seen->reads.clear();
  seen->reuses_weights = true;  // A loop may run once for one size, and often for another.
  seen->lends = precedent.lends.load();
  return seen;
}

uint64_t pattern_of(const Trace& trace) {
  const uint64_t operators = std::reduce(trace.operators.begin(), trace.operators.end());
  return c10::get_hash(operators, trace.constants, trace.device.value_or(-1), trace.ran_backward,
                       trace.launched, trace.streams.size(), trace.generators.size());
}

}  // namespace cudagraph_ext::detail
