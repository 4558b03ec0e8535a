// Judges what a capture has recorded, and makes a graph of it.

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "../capture/disposal.h"
#include "../capture/fft_plans.h"
#include "../compat/dispatch_table.h"
#include "../driver/addresses.h"
#include "autograd/autograd_graph.h"
#include "recorder_state.h"

namespace cudagraph_ext::detail {
namespace {

constexpr std::chrono::milliseconds kAutogradsDelay(250);

/// Fusion takes other threads a while, so a graph first proves to be in use, and decides on its
/// overlap. One of many shapes must prove more.
int64_t launches_before_fusion(const LaunchPlan& plan) {
  return plan.is_hurried ? 0 : plan.overlap_later ? 64 : 16;
}

/// Whether a kernel outside any operator was given memory that no guard covers.
bool uses_unknown_memory(Tracer& tracer, bool only_if_seen_launched) {
  std::unordered_set<uintptr_t> asked;
  return std::ranges::any_of(tracer.trace().pointers, [&](const KernelPointer& it) {
    return (it.seen_launched || !only_if_seen_launched) && asked.insert(it.address).second &&
           tracer.allocations().find_latest(it.address).bytes() == 0 &&
           tracer.allocations().find_latest(it.address - 1).bytes() == 0 &&
           !tracer.footprint().covers(it.address) &&
           memory_type(pointer(it.address)) != cudaMemoryTypeUnregistered;
  });
}

/// Whether some node may write memory that the trace does not know it to.
bool is_opaque(const Recording& recording) {
  size_t understood = 0;
  for (const Instruction& record : recording.program.instructions) {
    if (record.understood) understood += record.node_count();
  }
  return understood != recording.nodes.size();
}

}  // namespace

std::optional<Reason> Recorder::inspect(const InputState& before) {
  if (auto reason = objection()) return reason;
  if (!state_holds()) return changed_state(*seen_.watch);
  const Outside outside = tracer().footprint().outside();
  Watch* storing = seen_.stores ? seen_.watch.get() : nullptr;
  if (auto reason = audit(call_, staged_, before, tracer().trace(), outside, storing))
    return reason;
  if (!outside.holds()) {
    return because("changes the storage or requires_grad of a tensor that it holds",
                   "Change it outside the call.");
  }
  if (tracer().trace().foreign && !trial_) {
    return because("runs an extension's code only when it is captured",
                   "Run the same code in every call.");
  }
  // The forward graph's guards cover what a backward pass uses.
  if (!backward_ && uses_unknown_memory(tracer(), true)) {
    return because("gives a kernel memory whose owner no guard can see",
                   "Keep that memory in a tensor of the model, or pass it as an argument.");
  }
  const uint64_t constants = tracer().trace().constants;
  if (constants != 0 && seen_.constants.value_or(constants) != constants) {
    return upload_reason(" that differs from call to call");
  }
  out_.pattern = pattern_of(tracer().trace());
  // Another thread may have assigned to the state meanwhile.
  strayed_ =
      (seen_.fingerprint && *seen_.fingerprint != tracer().trace().fingerprint) ||
      (call_.shares_state && !seen_.presumed && seen_.arguments_after != call_.arguments_after);
  once_ = monitor_->disturbed() || monitor_->found_new_code();
  return std::nullopt;
}

/// Makes up for the observation that the call has not had. Throws Refusal if the graph is not even
/// good for this call.
bool Recorder::is_as_presumed(at::TensorList result) {
  const Trace& trace = tracer().trace();
  if (auto reason = audit_result(result, trace)) throw Refusal{*std::move(reason)};
  const bool filled_cache = !monitor_->found_new_code() && !seen_.watch->is_current();
  if (filled_cache || needs_tape(result, trace) != seen_.needs_tape) throw Refusal{};
  if (std::ranges::count(settings_.patterns, out_.pattern) == 0 || Modes::current() != modes_ ||
      (settings_.is_segment && judge_size(tracer(), inputs_.bytes(), result))) {
    return false;
  }
  // A pair saves what was seen to be written, and no more.
  const auto is_saved = [&](const OutsideStorage& it) {
    return !it.written || std::ranges::count(seen_.written, it.data, &OutsideStorage::data) > 0;
  };
  return !seen_.needs_tape ||
         std::ranges::all_of(tracer().footprint().outside().storages, is_saved);
}

/// A tensor that the call has neither made nor found in its state is from another thread.
void Recorder::require_known(at::TensorList tensors, const Outputs& outputs) {
  const std::vector<at::Tensor> watched = seen_.watch->tensors();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto is_it = [&](const at::Tensor& it) { return it.is_same(tensors[i]); };
    if (outputs.is_kept(i) && tensors[i].defined() && std::ranges::none_of(watched, is_it)) {
      throw Refusal{because("stores or returns a tensor of unknown origin",
                            "Assign to the model's state only between calls.")};
    }
  }
}

/// Works out how to hand over the result, while the capture can still be left.
void Recorder::plan() {
  steps_->finish();
  Tensors tensors = call_.result_tensors(*seen_.watch);
  const size_t result_count = tensors.size();
  if (seen_.presumed && !is_as_presumed(tensors)) once_ = true;
  // New code may keep a tensor, and only those of a capture that is left can be moved out.
  if (seen_.presumed && monitor_->found_new_code() && !seen_.needs_tape && may_leave()) {
    throw Refusal{};
  }
  gradients_.settle(tracer().footprint(),
                    tracer().trace().ran_backward || seen_.watch->reads_gradients(), tensors,
                    steps_->given());
  const size_t first_given = tensors.size();
  std::vector<CapturedStep> steps = steps_->take_steps(tensors);
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || is_plain(*tensor.unsafeGetTensorImpl())) continue;
    throw Refusal{because("leaves a sparse gradient", "Use dense gradients (sparse=False).")};
  }
  // The next call's first stage would overwrite them before that call is known to drop them.
  const bool lends = settings_.lends && !once_ && !capture_->has_stops();
  const size_t first_lent = !lends ? tensors.size() : backward_ ? 0 : result_count;
  auto captured = std::make_shared<CapturedCall>(
      inputs_, Outputs(tensors, first_lent, staged_, inputs_, tracer(), backward_));
  if (call_.shares_state)
    require_known(at::TensorList(tensors).slice(0, result_count), captured->outputs);
  std::vector<size_t> differentiable;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (!tensor.defined() || !tensor.requires_grad() || captured->outputs.is_passed_through(i)) {
      continue;
    }
    const bool is_gradient = i >= result_count && i < first_given;
    if (!captured->outputs.is_new(i) || is_gradient || tensor.is_leaf()) {
      throw Refusal{because("returns a view of an input or a parameter that requires gradients",
                            "Take the view outside the call, or return a clone.")};
    }
    const bool spent = i >= first_given || leads_to(tensor, tracer().trace().spent_nodes);
    (spent ? captured->spent : differentiable).push_back(i);
  }
  if (!differentiable.empty()) {
    out_.tape.emplace(tensors, std::move(differentiable), staged_, tracer().footprint().outside(),
                      first_sequence_number_, tracer().trace().casts);
    if (monitor_->recomputes()) out_.tape->expect_users_code();
    out_.checkpoints = monitor_->checkpoints();
    if (!out_.checkpoints.reusable) {
      throw Refusal{because("has a checkpoint with a context_fn or with debug",
                            "Wrap the whole step, with its backward pass.")};
    }
  }
  captured->result_count = result_count;
  if (!steps.empty()) captured->watch = seen_.watch;
  captured->steps = std::move(steps);
  captured->rnn_dropout = tracer().trace().rnn_dropout;
  if (tracer().trace().fft_plans > 0) captured->fft_plan_losses = fft_plan_losses();
  for (const OperatorFacts* facts : tracer().trace().dispatched) {
    captured->kernels.add(kernel_entries({facts->name, facts->overload}));
  }
  captured->inner_toggles = tracer().trace().inner_toggles;
  out_.captured = std::move(captured);
}

CaptureOutcome Recorder::conclude() {
  CapturedCall& captured = *out_.captured;
  std::shared_ptr<Recording> recording;
  try {
    recording.reset(new Recording(capture_->finish()), [](const Recording* done) {
      dispose(done->pool, std::shared_ptr<const Recording>(done));
    });
  } catch (const CaptureError& error) {
    return repeat(uncapturable(error));
  }
  once_ |= seen_.presumed && is_opaque(*recording);
  captured.inputs.settle(staged_, tracer().footprint(), is_opaque(*recording));
  recording->program.results = captured.outputs.reads();
  recording->backward = backward_;
  // What such a callable keeps to itself could not be put back.
  if (monitor_->is_native() && uses_unknown_memory(tracer(), false)) trial_.reset();
  tracer().trace().casts.reset();
  if (out_.tape) out_.tape->cut(staged_);
  // A tape shows its own versions while it runs, so their difference says nothing.
  if (!backward_) captured.version_bumps = take_back_versions(recording->outside);
  captured.learn_writes(*recording);
  if (captured.entangled(call_.inputs)) {
    return repeat(because("is given a tensor that it also holds, and changes it in place",
                          "Pass a clone, or use the tensor through one name only."));
  }
  captured.shape = call_.take_result(*seen_.watch).shape;
  gradients_.rewind();
  staged_.clear();
  if (out_.tape) {
    out_.tape->forget_unsaved();
  } else if (leaks()) {
    settings_.pool->retire();
    once_ = true;
    leak_ = because("keeps a tensor that it made",
                    "Return the tensor, or copy it into one that exists before the call.");
  }
  out_.modules = std::move(tracer().trace().modules);
  out_.peak_bytes = tracer().allocations().peak_bytes();
  out_.births = std::move(tracer().trace().births);
  capture_.reset();

  plan_undo(captured, recording->outside);
  try {
    adopt(captured, std::move(recording));
  } catch (const std::invalid_argument&) {
    throw;
  } catch (const std::exception& error) {
    gradients_ = {};
    return repeat(uncapturable(error));
  }
  captured.gradients = std::exchange(gradients_, {});
  return hand_over(captured);
}

/// The observed call may have written memory that this one has not, and that no guard covers.
void Recorder::plan_undo(CapturedCall& captured, const Outside& outside) {
  std::erase_if(backups_, [&](const Copy& backup) {
    return std::ranges::none_of(outside.storages, [&](const OutsideStorage& guard) {
      return guard.written && guard.data == backup.from && guard.bytes == backup.value;
    });
  });
  captured.backups = std::move(backups_);
  if (out_.tape) captured.backup_storage = std::move(backup_storage_);  // Else it is scratch.
}

CaptureOutcome Recorder::hand_over(CapturedCall& captured) {
  const bool wants_replay = call_.toggles || call_.padded;
  out_.tried = trial_.has_value();
  if (trial_ && !trial_->passes(captured)) {
    const Reason reason = because(
        "gives another result as a graph, as it does if an extension launches a kernel on a "
        "stream of its own, or has a generator of its own",
        "Have the extension use torch's stream and generator, or call it outside the wrapper.");
    return wants_replay ? repeat(reason) : RanEagerly{reason};
  }
  if (trial_ && wants_replay) {
    trial_->undo();
    out_.tried = false;
  }
  call_.frontend.unlocked([&] { context_.rules->attach(captured.graph); });
  if (once_) return GoodOnce{std::move(out_), std::move(leak_)};
  captured.charge = context_.memory.add(settings_.module, captured.graph, captured.source->size(),
                                        settings_.pool);
  return Reusable{std::move(out_)};
}

bool Recorder::leaks() {
  Loan* loan = out_.captured->outputs.loan();
  const auto alive = [&] {
    return tracer().allocations().live_count() > backup_storage_.size() ||
           (loan != nullptr && !loan->is_over(settings_.pool->stream()));
  };
  if (alive()) call_.frontend.collect();
  // Autograd's thread holds a pass's results for a moment after it has woken the caller, and needs
  // the interpreter to let go of them.
  const auto deadline = std::chrono::steady_clock::now() + kAutogradsDelay;
  while (tracer().trace().ran_backward && alive() && std::chrono::steady_clock::now() < deadline) {
    call_.frontend.unlocked([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
  }
  return alive();
}

void Recorder::adopt(CapturedCall& captured, std::shared_ptr<const Recording> recording) {
  const c10::cuda::CUDAGuard device(settings_.pool->device());
  call_.frontend.unlocked(
      [&] { captured.source = std::make_shared<const CapturedGraph>(std::move(recording)); });
  captured.plan_steps();
  if (captured.launches > 1 && settings_.shares_pool) {
    throw CaptureError("it has work after a call step that the observed call had not");
  }
  Copies all;
  const auto placeholders = captured.outputs.allocate(all);
  LaunchPlan plan{.steps = {}};
  for (size_t step = 0; step < captured.launches; ++step) {
    Copies gather(call_.refills.begin(), call_.refills.end());
    Copies scatter;
    captured.add_transfers(step, call_.inputs, all, {}, gather, scatter);
    plan.steps.push_back({{gather.begin(), gather.end()}, {scatter.begin(), scatter.end()}});
  }
  std::ranges::transform(captured.backups, std::back_inserter(plan.undo), reversed);
  if (!captured.steps.empty()) context_.rules->note_fallback();
  const std::string name = context_.name +
                           (settings_.module.empty() ? "" : "." + settings_.module) +
                           (backward_ ? ".backward" : "");
  call_.frontend.unlocked([&] {
    if (!once_ && context_.options.optimize) {
      plan.is_hurried = is_overlap_scrambled();
      plan.overlap_later = settings_.overlap_later && !plan.is_hurried;
      if (context_.options.fuse) plan.fuse_after = launches_before_fusion(plan);
      if (!plan.overlap_later) plan.overlap = plan_overlap(*captured.source);
    }
    Registry::View view = context_.rules->make_graph(name, captured.source, std::move(plan));
    captured.launcher = std::move(view.launcher);
    captured.graph = std::move(view.graph);
  });
}

}  // namespace cudagraph_ext::detail
