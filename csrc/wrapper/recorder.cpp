#include "recorder.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "../graph/options.h"
#include "../ir/printable.h"
#include "cache/evacuation.h"
#include "extension_audit.h"
#include "recorder_state.h"
#include "toggles/skipping.h"

namespace cudagraph_ext::detail {
namespace {

void copy_all(const Copies& copies) {
  if (copies.empty()) return;
  copy_now(c10::cuda::getCurrentCUDAStream(), {copies.data(), copies.size()});
}

}  // namespace

Reason Recorder::uncapturable(const std::exception& error) {
  return because("does something that CUDA cannot capture (" + first_line(error.what()) + ")",
                 "Keep that step outside the wrapped call.");
}

Recorder::~Recorder() { end_unfinished(); }

CaptureOutcome Recorder::run(CaptureTurn turn) {
  try {
    begin(std::move(turn));
  } catch (const std::exception& error) {
    return repeat(uncapturable(error));
  }
  const InputState before(staged_);
  try {
    call_.run_with(staged_);
    monitor_->finish();
  } catch (const std::exception& error) {
    monitor_->finish();
    on_other_path_ = tracer().met_other_value();
    if (!is_capture_fault(error) && leave()) throw;
    if (!call_.frontend.is_interrupt(error)) {
      return repeat(objection().value_or(uncapturable(error)));
    }
    discard();
    throw;
  }
  out_.ran_code = monitor_->ran_code();
  on_other_path_ = tracer().met_other_value();
  try {
    if (auto reason = inspect(before)) throw Refusal{*std::move(reason)};
    // It may have told the stand-ins from the real inputs. Nothing that is watched has changed,
    // so a second run goes unnoticed.
    if (strayed_) return repeat(std::nullopt);
    plan();
  } catch (const Refusal& refusal) {
    // A result that comes from the stand-ins is not quite the caller's, so it is made again
    // where nobody can tell.
    if (may_repeat() || !leave()) return repeat(refusal.reason);
    if (c10::GradMode::is_enabled()) settings_.pool->keep_stream();
    if (!backward_) return_real_inputs();
    return RanEagerly{refusal.reason, on_other_path_};
  }
  return conclude();
}

void Recorder::begin(CaptureTurn turn) {
  const std::vector<at::Tensor> watched =
      backward_ ? std::vector<at::Tensor>() : seen_.watch->tensors();
  if (seen_.foreign) trial_.emplace(call_, seen_, backward_ ? *settings_.forward_births : Births());
  if (seen_.needs_tape) hold_leaf_nodes();
  monitor_ = call_.make_monitor();
  CaptureSettings settings;
  settings.pool = settings_.pool;
  settings.mode = CaptureMode::RELAXED;
  settings.stream = settings_.stream;
  settings.stream_priority = current_options().default_stream_priority;
  settings.for_overlap = settings_.for_overlap;
  settings.spare_bytes = settings_.spare_bytes;
  // The default, those that the family has used, and one more, by which a surprise is noticed.
  if (seen_.presumed || settings_.on_backward_node)
    settings.generators = seen_.generators.size() + 2;
  settings.before_launch = [this] {
    Copies copies;
    std::ranges::copy(call_.refills, std::back_inserter(copies));
    inputs_.gather(call_.inputs, copies);
    copy_all(copies);
  };
  settings.backups = &backups_;
  settings.may_leave = [this] { return may_leave(); };
  settings.casts = seen_.needs_tape && casts_outlive_call() ? CastMode::Private
                   : seen_.reuses_weights                   ? CastMode::Emptied
                                                            : CastMode::Uncached;
  settings.scratch = trial_ ? &trial_->scratch : nullptr;
  settings.reaches_leaves = !backward_;
  call_.frontend.unlocked([&] { capture_.emplace(std::move(turn), settings, monitor_.get()); });
  monitor_->on_objection = [this](Reason reason) { tracer().object(std::move(reason)); };
  if (settings_.onlookers != nullptr) settings_.onlookers->hold_back(tracer().share());
  tracer().on_backward_node = settings_.on_backward_node;
  if (backward_) tracer().trace().modules = *settings_.forward_modules;
  for (const at::Tensor& tensor : watched) {
    if (is_plain(*tensor.unsafeGetTensorImpl())) tracer().footprint().use(tensor, false, nullptr);
  }
  gradients_ = Gradients(seen_.leaves, tracer().footprint(), seen_.watch->asks_for_gradients());
  steps_.emplace(call_, seen_.steps, *seen_.watch, *capture_, *monitor_, gradients_);
  const std::vector<OutsideStorage>& saved = seen_.needs_tape ? seen_.written : seen_.undone;
  if (!backward_) tracer().checks = {seen_.presumed ? nullptr : &seen_.reads, &saved};
  for (const OutsideStorage& guard : saved) {
    if (guard.storage.expired()) continue;
    const c10::Storage& backup = backup_storage_.emplace_back(allocate_storage(guard.bytes));
    backups_.push_back(
        {storage_data(*guard.storage._unsafe_get_target()), backup.mutable_data(), guard.bytes});
  }
  staged_ = inputs_.stage(call_.inputs, tracer().footprint());
  Births& births = tracer().trace().births;
  for (const at::Tensor& it : staged_) births.emplace_back(0, it.storage().getWeakStorageImpl());
  for (const c10::Storage& it : backup_storage_) births.emplace_back(0, it.getWeakStorageImpl());
  if (seen_.presumed) modes_ = Modes::current();
  first_sequence_number_ = at::sequence_number::peek();
  connect(staged_, call_.inputs);
}

/// A node that is made during the capture has the capture's stream, also for the other threads
/// that use the same leaf meanwhile.
void Recorder::hold_leaf_nodes() {
  for (const WeakTensor& weak : seen_.leaves) {
    const at::Tensor leaf(weak.lock());
    if (leaf.defined()) leaf_nodes_.push_back(torch::autograd::impl::gradient_edge(leaf));
  }
  for (const at::Tensor& input : call_.inputs) {
    leaf_nodes_.push_back(torch::autograd::impl::gradient_edge(input));
  }
}

/// Whether what was recorded so far is sure to be the start of the eager call.
bool Recorder::may_leave() {
  return !call_.toggles && !call_.padded && !seen_.cannot_be_left() && !monitor_->recomputes() &&
         !(steps_ && steps_->has_left_out_any());
}

/// Whether a second run of the finished call would go unnoticed. An extension's kernel may have
/// missed the capture, which is worse than that new code may have side effects.
bool Recorder::may_repeat() {
  const bool vetted =
      seen_.vetted && (!seen_.presumed || !monitor_->found_new_code() || tracer().trace().foreign);
  return vetted && !backward_ && !objection() && !capture_->left() &&
         (seen_.stores || !call_.changed_arguments()) && state_holds();
}

/// Whether the eager call would not have raised this. Memory that torch has cached is of no use
/// to a capture, so running out may be one, but is worth a second run only if none is noticed.
bool Recorder::is_capture_fault(const std::exception& error) {
  if (capture_->left()) return false;
  const bool out_of_memory = first_line(error.what()).find("out of memory") != std::string::npos;
  return blames_capture(error.what()) || (out_of_memory && state_holds());
}

/// Launches what was recorded, for this call alone, and hands changed inputs back.
bool Recorder::leave() {
  if (may_leave()) call_.frontend.unlocked([&] { capture_->leave(); });
  if (!capture_->left()) return false;
  inputs_.settle(staged_, tracer().footprint(), true);
  Copies copies;
  inputs_.scatter(call_.inputs, copies);
  copy_all(copies);
  inputs_.bump_versions(call_.inputs);
  inputs_.join(staged_, call_.inputs);
  call_.put_back_arguments();
  return true;
}

/// A call that returns an input has returned its stand-in, which is another object.
void Recorder::return_real_inputs() {
  const auto real_of = [&](const at::Tensor& tensor) {
    const auto* at = std::ranges::find_if(staged_, [&](auto& it) { return it.is_same(tensor); });
    return at == staged_.end() ? tensor : call_.inputs[at - staged_.begin()];
  };
  const auto is_real = [&](const at::Tensor& tensor) { return real_of(tensor).is_same(tensor); };
  try {
    if (std::ranges::all_of(call_.result_tensors(*seen_.watch), is_real)) return;
  } catch (const Refusal&) {
    return;  // Such a result cannot be rebuilt. A stand-in in it shares the input's memory.
  }
  Result result = call_.take_result(*seen_.watch);
  std::ranges::transform(result.tensors, result.tensors.begin(), real_of);
  call_.set_result(*result.shape, result.tensors);
}

/// Nothing that was recorded has run. Leaves all as it was before the call.
void Recorder::discard() {
  if (monitor_) monitor_->finish();
  staged_.clear();
  steps_.reset();
  backup_storage_.clear();
  out_ = {};
  gradients_.rewind();
  if (capture_ && !backward_) take_back_versions(tracer().footprint().outside());
  end_unfinished();
  if (trial_) trial_->undo();
  trial_.reset();
}

/// Ends a capture that gives no graph. The tensors that the call still holds lie where the pool's
/// other graphs have their scratch memory, so either the tensors or those graphs must go.
void Recorder::end_unfinished() {
  if (!capture_) return;
  const bool left = capture_->left();
  const std::shared_ptr<Tracer> tracer = capture_->tracer().share();
  std::vector<uintptr_t> blocks = capture_->left_blocks();
  capture_.reset();
  if (!left) blocks = tracer->allocations().live();
  // Nothing reads a stand-in's own block any more.
  std::erase_if(blocks, [&](uintptr_t block) {
    return tracer->allocations().find(block).bytes() == 0 ||
           std::ranges::any_of(inputs_.spans(), [&](const Inputs::Span& span) {
             return span.address - block < kAlignment;
           });
  });
  Pool& pool = *settings_.pool;
  // A tape's nodes would run on the stream on which the other pairs capture their backward passes.
  const bool movable = settings_.shares_pool && !backward_ && !(left && seen_.needs_tape) &&
                       !tracer->trace().foreign && !monitor_->exposed_memory();
  const bool cleared =
      movable ? evacuate(pool, blocks, tracer->trace().births) : blocks.empty() && !left;
  cleared ? pool.resume() : pool.retire();
}

CaptureOutcome Recorder::repeat(std::optional<Reason> reason) {
  discard();
  run_eagerly(call_.padded ? call_.user_call() : call_);
  return RanEagerly{std::move(reason), on_other_path_};
}

CaptureOutcome record(Call& call, const Observation& seen, WrapperContext& context,
                      CaptureTurn turn, RecorderSettings settings) {
  // A variable may have come to point to the heap since the call was observed.
  if (auto reason = audit_extensions(seen.extensions)) {
    std::optional(std::move(turn)).reset();
    run_eagerly(call.padded ? call.user_call() : call);
    return RanEagerly{std::move(reason)};
  }
  const SkippingPause pause(call.inputs);
  return Recorder(call, seen, context, std::move(settings)).run(std::move(turn));
}

}  // namespace cudagraph_ext::detail
