#include "recorder.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "../capture/disposal.h"
#include "../capture/fft_plans.h"
#include "../graph/options.h"
#include "skipping.h"
#include "trial.h"

namespace cudagraph_ext::detail {
namespace {

/// An error's own words, without the stack that may follow them.
std::string first_line(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find('\n')));
}

Reason uncapturable(const std::string& detail) {
  return because("does something that CUDA cannot capture (" + detail + ")",
                 "Keep that step outside the wrapped call.");
}

void copy_all(const Copies& copies) {
  if (copies.empty()) return;
  copy_now(c10::cuda::getCurrentCUDAStream(), {copies.data(), copies.size()});
}

class Recorder {
 public:
  Recorder(Call& call, const Observation& seen, WrapperContext& context, RecorderSettings settings)
      : call_(call),
        seen_(seen),
        context_(context),
        settings_(std::move(settings)),
        backward_(settings_.forward_modules != nullptr),
        inputs_(call.inputs) {}

  CaptureOutcome run(CaptureTurn turn) {
    try {
      begin(std::move(turn));
    } catch (const std::exception& error) {
      return repeat(uncapturable(first_line(error)));
    }
    const InputState before(staged_);
    try {
      call_.run_with(staged_);
      monitor_->finish();
    } catch (const std::exception& error) {
      monitor_->finish();
      if (!is_capture_fault(error) && leave()) throw;
      if (!call_.frontend.is_interrupt(error)) {
        return repeat(objection().value_or(uncapturable(first_line(error))));
      }
      discard();
      throw;
    }
    out_.ran_code = monitor_->ran_code();
    try {
      if (auto reason = inspect(before)) throw Refusal{*std::move(reason)};
      // It may have told the stand-ins from the real inputs. Nothing that is watched has changed,
      // so a second run goes unnoticed.
      if (strayed_) return repeat(std::nullopt);
      plan();
    } catch (const Refusal& refusal) {
      // A result that comes from the stand-ins is not quite the caller's, so it is made again
      // where nobody can tell.
      const bool unnoticed = !backward_ && !objection() && !capture_->left() &&
                             !call_.changed_arguments() &&
                             seen_.watch->check(call_.user_call()) == Match::Holds && seen_.vetted;
      if (unnoticed || !leave()) return repeat(refusal.reason);
      if (c10::GradMode::is_enabled()) settings_.pool->keep_stream();
      return RanEagerly{refusal.reason};
    }
    return conclude();
  }

 private:
  Tracer& tracer() { return capture_->tracer(); }
  std::optional<Reason> objection() { return capture_ ? tracer().trace().objection : std::nullopt; }

  void begin(CaptureTurn turn) {
    const std::vector<at::Tensor> watched =
        backward_ ? std::vector<at::Tensor>() : seen_.watch->tensors();
    if (seen_.foreign)
      trial_.emplace(call_, seen_, backward_ ? *settings_.forward_births : Births());
    if (seen_.needs_tape) hold_leaf_nodes();
    monitor_ = call_.make_monitor();
    CaptureSettings settings;
    settings.pool = settings_.pool;
    settings.mode = CaptureMode::RELAXED;
    settings.stream = settings_.stream;
    settings.stream_priority = current_options().default_stream_priority;
    settings.for_overlap = settings_.for_overlap;
    settings.before_launch = [this] {
      Copies copies;
      std::ranges::copy(call_.refills, std::back_inserter(copies));
      inputs_.gather(call_.inputs, copies);
      copy_all(copies);
    };
    settings.may_leave = [this] { return may_leave(); };
    settings.casts = seen_.needs_tape && casts_outlive_call() ? CastMode::Private
                     : seen_.reuses_weights                   ? CastMode::Emptied
                                                              : CastMode::Uncached;
    settings.scratch = trial_ ? &trial_->scratch : nullptr;
    settings.reaches_leaves = !backward_;
    call_.frontend.unlocked([&] { capture_.emplace(std::move(turn), settings, monitor_.get()); });
    monitor_->on_objection = [this](Reason reason) { tracer().object(std::move(reason)); };
    tracer().on_backward_node = settings_.on_backward_node;
    if (backward_) tracer().trace().modules = *settings_.forward_modules;
    for (const at::Tensor& tensor : watched) {
      if (is_plain(*tensor.unsafeGetTensorImpl())) tracer().footprint().use(tensor, false, nullptr);
    }
    gradients_ = Gradients(seen_.leaves, tracer().footprint());
    for (const OutsideStorage& guard : seen_.written) {
      if (!seen_.needs_tape || guard.storage.expired()) continue;
      const c10::Storage& backup = backup_storage_.emplace_back(allocate_storage(guard.bytes));
      backups_.push_back(
          {storage_data(*guard.storage._unsafe_get_target()), backup.mutable_data(), guard.bytes});
    }
    staged_ = inputs_.stage(call_.inputs, tracer().footprint());
    first_sequence_number_ = at::sequence_number::peek();
    connect(staged_, call_.inputs);
  }

  /// A node that is made during the capture has the capture's stream, also for the other threads
  /// that use the same leaf meanwhile.
  void hold_leaf_nodes() {
    for (const WeakTensor& weak : seen_.leaves) {
      const at::Tensor leaf(weak.lock());
      if (leaf.defined()) leaf_nodes_.push_back(torch::autograd::impl::gradient_edge(leaf));
    }
    for (const at::Tensor& input : call_.inputs) {
      leaf_nodes_.push_back(torch::autograd::impl::gradient_edge(input));
    }
  }

  /// Whether what was recorded so far is sure to be the start of the eager call.
  bool may_leave() {
    return !seen_.cannot_be_left() && !monitor_->asked_if_capturing() && !call_.toggles;
  }

  /// Whether the eager call would not have raised this. Memory that torch has cached is of no use
  /// to a capture, so running out may be one, but is worth a second run only if none is noticed.
  bool is_capture_fault(const std::exception& error) {
    if (capture_->left()) return false;
    const bool out_of_memory = first_line(error).find("out of memory") != std::string::npos;
    return blames_capture(error.what()) ||
           (out_of_memory && seen_.watch->check(call_.user_call()) == Match::Holds);
  }

  /// Launches what was recorded, for this call alone, and hands changed inputs back.
  bool leave() {
    if (may_leave()) call_.frontend.unlocked([&] { capture_->leave(); });
    if (!capture_->left()) return false;
    inputs_.settle(staged_, tracer().footprint(), true);
    Copies copies;
    inputs_.scatter(call_.inputs, copies);
    copy_all(copies);
    inputs_.bump_versions(call_.inputs);
    inputs_.join(staged_, call_.inputs);
    return true;
  }

  /// Nothing that was recorded has run. Leaves all as it was before the call.
  void discard() {
    if (monitor_) monitor_->finish();
    staged_.clear();
    backup_storage_.clear();
    out_ = {};
    gradients_.rewind();
    if (capture_) {
      if (!backward_) take_back_versions(tracer().footprint().outside());
      if (tracer().allocations().live_count() > 0) settings_.pool->retire();
    }
    capture_.reset();
    if (trial_) trial_->undo();
    trial_.reset();
  }

  CaptureOutcome repeat(std::optional<Reason> reason) {
    discard();
    run_eagerly(call_);
    return RanEagerly{std::move(reason)};
  }

  std::optional<Reason> inspect(const InputState& before) {
    if (auto reason = objection()) return reason;
    if (seen_.watch->check(call_.user_call()) != Match::Holds) return changed_state(*seen_.watch);
    if (auto reason = audit(call_, staged_, before, tracer())) return reason;
    if (!tracer().footprint().outside().holds()) {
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
    const bool same = !seen_.fingerprint || *seen_.fingerprint == tracer().trace().fingerprint;
    if (!same && seen_.asked_if_capturing) {
      context_.diagnostics.note(
          "The call asks whether it is being captured and then takes another path. "
          "Replays give that path's results.");
    }
    strayed_ = !same && !seen_.asked_if_capturing;
    once_ = monitor_->disturbed() || (!seen_.asked_if_capturing && monitor_->found_new_code());
    return std::nullopt;
  }

  /// Works out how to hand over the result, while the capture can still be left.
  void plan() {
    Tensors tensors = call_.result_tensors(*seen_.watch);
    const size_t result_count = tensors.size();
    gradients_.settle(tracer().footprint(),
                      tracer().trace().ran_backward || seen_.watch->reads_gradients(), tensors);
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || is_plain(*tensor.unsafeGetTensorImpl())) continue;
      throw Refusal{because("leaves a sparse gradient", "Use dense gradients (sparse=False).")};
    }
    const bool lends = settings_.lends && !once_;
    const size_t first_lent = !lends ? tensors.size() : backward_ ? 0 : result_count;
    auto captured = std::make_shared<CapturedCall>(
        inputs_, Outputs(tensors, first_lent, staged_, inputs_, tracer(), backward_));
    std::vector<size_t> differentiable;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      if (!tensor.defined() || !tensor.requires_grad() || captured->outputs.is_passed_through(i)) {
        continue;
      }
      if (!captured->outputs.is_new(i) || i >= result_count || tensor.is_leaf()) {
        throw Refusal{because("returns a view of an input or a parameter that requires gradients",
                              "Take the view outside the call, or return a clone.")};
      }
      (leads_to(tensor, tracer().trace().spent_nodes) ? captured->spent : differentiable)
          .push_back(i);
    }
    if (!differentiable.empty()) {
      out_.tape.emplace(tensors, std::move(differentiable), staged_, tracer().footprint().outside(),
                        first_sequence_number_, tracer().trace().casts);
    }
    captured->result_count = result_count;
    captured->rnn_dropout = tracer().trace().rnn_dropout;
    if (tracer().trace().fft_plans > 0) captured->fft_plan_losses = fft_plan_losses();
    captured->inner_toggles = tracer().trace().inner_toggles;
    out_.captured = std::move(captured);
  }

  CaptureOutcome conclude() {
    CapturedCall& captured = *out_.captured;
    std::shared_ptr<Recording> recording;
    try {
      recording.reset(new Recording(capture_->finish()), [](const Recording* done) {
        dispose(done->pool, std::shared_ptr<const Recording>(done));
      });
    } catch (const CaptureError& error) {
      return repeat(uncapturable(first_line(error)));
    }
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
    out_.births = std::move(tracer().trace().births);
    capture_.reset();

    captured.backups = std::move(backups_);
    captured.backup_storage = std::move(backup_storage_);
    try {
      adopt(captured, std::move(recording));
    } catch (const std::invalid_argument&) {
      throw;
    } catch (const std::exception& error) {
      gradients_ = {};
      return repeat(uncapturable(first_line(error)));
    }
    captured.gradients = std::exchange(gradients_, {});
    return hand_over(captured);
  }

  CaptureOutcome hand_over(CapturedCall& captured) {
    out_.tried = trial_.has_value();
    if (trial_ && !trial_->passes(captured)) {
      const Reason reason = because(
          "gives another result as a graph, as it does if an extension launches a kernel on a "
          "stream of its own",
          "Have the extension launch on torch's current stream, or call it outside the wrapper.");
      return call_.toggles ? repeat(reason) : RanEagerly{reason};
    }
    if (trial_ && call_.toggles) {
      trial_->undo();
      out_.tried = false;
    }
    call_.frontend.unlocked([&] { context_.rules->attach(captured.graph); });
    if (once_) return GoodOnce{std::move(out_), std::move(leak_)};
    context_.memory.add(settings_.module, captured.graph, settings_.pool);
    return Reusable{std::move(out_)};
  }

  bool leaks() {
    Loan* loan = out_.captured->outputs.loan();
    const auto alive = [&] {
      return tracer().allocations().live_count() > backup_storage_.size() ||
             (loan != nullptr && !loan->is_over(settings_.pool->stream()));
    };
    if (alive()) call_.frontend.collect();
    return alive();
  }

  void adopt(CapturedCall& captured, std::shared_ptr<const Recording> recording) {
    const c10::cuda::CUDAGuard device(settings_.pool->device());
    Copies gather(captured.backups.begin(), captured.backups.end());
    gather.append(call_.refills.begin(), call_.refills.end());
    Copies scatter;
    captured.inputs.gather(call_.inputs, gather);
    captured.inputs.scatter(call_.inputs, scatter);
    const auto placeholders = captured.outputs.allocate(scatter);
    const std::string name = context_.name +
                             (settings_.module.empty() ? "" : "." + settings_.module) +
                             (backward_ ? ".backward" : "");
    call_.frontend.unlocked([&] {
      captured.source = std::make_shared<const CapturedGraph>(std::move(recording));
      LaunchPlan plan{{gather.begin(), gather.end()}, {scatter.begin(), scatter.end()}};
      if (!once_ && context_.options.optimize) plan.overlap = plan_overlap(*captured.source);
      Registry::View view = context_.rules->make_graph(name, captured.source, std::move(plan));
      captured.launcher = std::move(view.launcher);
      captured.graph = std::move(view.graph);
    });
  }

  Call& call_;
  const Observation& seen_;
  WrapperContext& context_;
  RecorderSettings settings_;
  bool backward_;
  Inputs inputs_;
  std::optional<Trial> trial_;
  torch::autograd::edge_list leaf_nodes_;
  std::unique_ptr<EffectMonitor> monitor_;
  std::optional<Capture> capture_;
  Gradients gradients_;
  Tensors staged_;
  std::vector<Copy> backups_;
  std::vector<c10::Storage> backup_storage_;
  uint64_t first_sequence_number_ = 0;
  bool strayed_ = false;
  bool once_ = false;  ///< The graph is good for this call only.
  std::optional<Reason> leak_;
  Recorded out_;
};

}  // namespace

CaptureOutcome record(Call& call, const Observation& seen, WrapperContext& context,
                      CaptureTurn turn, RecorderSettings settings) {
  const SkippingPause pause(call.inputs);
  return Recorder(call, seen, context, std::move(settings)).run(std::move(turn));
}

}  // namespace cudagraph_ext::detail
