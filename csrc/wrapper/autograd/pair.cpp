#include "pair.h"

#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "../../graph/options.h"
#include "../toggles/skipping.h"
#include "graphed_backward.h"
#include "inner_results.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;
using Pass = Checkpoints::Scope::Pass;

/// Backward passes of other kinds, or under changed state, beyond this many run from the tape.
constexpr int kMaxBackwardCaptures = 8;
constexpr size_t kRoutesPerWord = 31;

bool has_gradient(const WeakTensor& leaf) {
  return !leaf.expired() && leaf._unsafe_get_target()->requires_grad() &&
         leaf._unsafe_get_target()->grad().defined();
}

[[noreturn]] void refuse_inner_gradient(Observation* seen, const std::string& subject) {
  if (seen != nullptr) seen->tape_cause = kInnerHookCause;
  throw GraphError(subject + ": the call " + kInnerHookCause +
                   ", which a replay cannot serve. Later calls run eagerly; repeat this one.");
}

}  // namespace

/// A pass over the tape as a call, so that it is captured like any other.
class Pair::BackwardCall : public Call {
 public:
  BackwardCall(Pair& pair, const ForwardCall& forward, at::TensorList gradients,
               const Tape::Routes& routes)
      : Call(pair.kept_->frontend),
        pair_(pair),
        forward_(forward),
        gradients_(gradients),
        routes_(routes) {
    for (const at::Tensor& gradient : gradients) {
      signature.add(gradient.defined() ? 1 : 0);
      if (gradient.defined()) inputs.push_back(gradient);
    }
    int64_t bits = 0;
    for (size_t i = 1; i <= routes.size(); ++i) {
      bits = bits << 2 | static_cast<int64_t>(routes[i - 1]);
      if (i % kRoutesPerWord == 0 || i == routes.size()) signature.add(std::exchange(bits, 0));
    }
    for (const auto& [storage, data, copy] : forward.originals) {
      // With its storage given up or moved, the tape's copy is all that there is.
      const bool there = storage_data(storage) == data;
      refills.push_back(there ? copy : Copy{copy.to, copy.to, copy.value});
    }
  }

  /// The tape's nodes run on the stream on which they were made.
  void run() override {
    const c10::cuda::CUDAStream own = *pair_.settings_.stream;
    const c10::cuda::CUDAStream caller = c10::cuda::getCurrentCUDAStream(own.device_index());
    {
      const c10::cuda::CUDAStreamGuard guard(own);
      wait_for(own, caller);
      copy_now(own, refills);
      const auto scope = checkpoints(Pass::Eager);
      run_with(inputs);
    }
    wait_for(caller, own);
    for (const at::Tensor& gradient : result) {
      if (!gradient.defined() || !gradient.is_cuda() || !gradient.has_storage()) continue;
      c10::cuda::CUDACachingAllocator::recordStream(gradient.storage().data_ptr(), caller);
    }
    if (!pair_.settings_.pool->retired()) pair_.settings_.pool->take_turn(caller);
  }

  void run_with(at::TensorList tensors) override {
    Tensors all(gradients_.size());
    for (size_t i = 0, next = 0; i < all.size(); ++i) {
      if (gradients_[i].defined()) all[i] = tensors[next++];
    }
    result = pair_.tape_->run(all, routes_, forward_.stamps);
    pair_.checkpoints_.forget_pass();
  }

  [[nodiscard]] Checkpoints::Scope checkpoints(Pass pass) const {
    return {pair_.checkpoints_, forward_.positions, pass};
  }

  bool changed_arguments() override { return false; }
  Result take_result(Watch&) override { return {nullptr, std::exchange(result, {})}; }
  void set_result(const ResultShape&, at::TensorList) override {}
  Tensors result_tensors(Watch&) override { return result; }
  Tensors peek_result() override { return result; }
  std::shared_ptr<Watch> watch() override { return pair_.kept_->watch(); }
  std::unique_ptr<EffectMonitor> make_monitor() override { return pair_.kept_->make_monitor(); }
  Call& user_call() override { return *pair_.kept_; }

  Tensors result;

 private:
  Pair& pair_;
  const ForwardCall& forward_;
  at::TensorList gradients_;
  const Tape::Routes& routes_;
};

Pair::Pair(Recorded recorded, RecorderSettings settings, std::shared_ptr<Observation> seen,
           std::shared_ptr<WrapperContext> context, std::shared_ptr<Call> kept,
           std::shared_ptr<Lease> lease)
    : captured_(std::move(recorded.captured)),
      tape_(std::move(recorded.tape)),
      checkpoints_(std::move(recorded.checkpoints), captured_->recording().rng_states,
                   settings.pool->device()),
      births_(std::move(recorded.births)),
      activations_(births_),
      saved_inputs_(tape_->saved_inputs()),
      saved_outputs_(tape_->saved_outputs()),
      modules_(std::move(recorded.modules)),
      settings_(std::move(settings)),
      seen_(std::move(seen)),
      context_(std::move(context)),
      kept_(std::move(kept)),
      lease_(std::move(lease)) {
  if (tape_->is_plain()) births_ = {};
  settings_.stream = settings_.pool->stream();
  settings_.forward_modules = &modules_;
  settings_.forward_births = &births_;
  // A loop that has gradients during one forward call will have them during the next.
  settings_.lends &= std::ranges::none_of(seen_->leaves, has_gradient);
}

// The graphs hold the pool too, and give it back once that is safe.
Pair::~Pair() { settings_.pool.reset(); }

// Any other tape must be observed before its backward pass is captured, which takes several calls.
bool Pair::vacate() {
  vacated_ = tape_->is_plain() || !backwards_.empty() || seen_->backward_refused;
  if (vacated_) activations_.release_all();
  return vacated_;
}

void Pair::lose_track() {
  for (const Backward& backward : backwards_) {
    if (Loan* loan = backward.captured->outputs.loan()) loan->lose_track();
  }
}

void Pair::keep_originals(ForwardCall& forward, at::TensorList outputs) const {
  const auto keep = [&](const at::Tensor& tensor, const std::optional<Copy>& copy) {
    const auto same = [&](const ForwardCall::Original& it) { return it.copy == copy; };
    if (!copy || copy->value == 0 || std::ranges::any_of(forward.originals, same)) return;
    forward.originals.push_back({tensor.storage(), storage_data(tensor.storage()), *copy});
  };
  for (const size_t i : saved_inputs_) {
    keep(forward.inputs[i], captured_->inputs.gather_one(forward.inputs, i));
  }
  for (const size_t i : saved_outputs_) keep(outputs[i], captured_->outputs.refill(i, outputs[i]));
}

Tensors Pair::forward(Call& call) {
  const auto node = compat::make_node<GraphedBackward>(shared_from_this());
  const c10::cuda::CUDAGuard device(settings_.pool->device());
  // The pair's graphs use each other's blocks for scratch.
  for (const Backward& backward : backwards_) {
    Loan* loan = backward.captured->outputs.loan();
    if (loan != nullptr && !loan->is_over(c10::cuda::getCurrentCUDAStream())) throw StillOnLoan();
  }
  ForwardCall& forward = node->forward;
  Tensors outputs = captured_->run(call, call.inputs, &forward.positions);
  forward.inputs = call.inputs;
  forward.toggles = call.toggles;
  for (const at::Tensor& input : call.inputs) {
    forward.input_versions.push_back(version_of(*input.unsafeGetTensorImpl()));
  }
  forward.stamps = tape_->stamp(call.inputs, outputs);
  keep_originals(forward, outputs);
  node->connect(call, outputs);
  if (!tape_->inner_outputs().empty()) {
    // The node outlives its hold on the pair.
    on_inner_request(*node, tape_->inner_outputs(),
                     [seen = std::weak_ptr(seen_), subject = context_->diagnostics.subject()] {
                       refuse_inner_gradient(seen.lock().get(), subject);
                     });
  }
  return outputs;
}

void Pair::refuse_inner_hooks(autograd::Node& node) {
  const auto hooked = [&](size_t output) {
    return node.retains_grad_hooks().contains(output) ||
           std::ranges::any_of(node.tensor_pre_hooks(), [&](const auto& hook) {
             return !is_finder(*hook) &&
                    kept_->frontend.hooked_output(*hook).value_or(output) == output;
           });
  };
  if (std::ranges::any_of(tape_->inner_outputs(), hooked)) {
    refuse_inner_gradient(seen_.get(), context_->diagnostics.subject());
  }
}

Tensors Pair::backward(const ForwardCall& forward, at::TensorList gradients,
                       const Tape::Routes& routes) {
  const c10::cuda::CUDAGuard device(settings_.pool->device());
  BackwardCall call(*this, forward, gradients, routes);
  const SkippingPause pause(call.inputs);
  // The tape then raises autograd's own error.
  const auto is_stale = [&](const Backward& it) {
    return tape_->uses_rewritten(forward.stamps, it.captured->recording().outside);
  };
  const bool usable = !call.inputs.empty() && std::ranges::all_of(call.inputs, is_replayable) &&
                      current_options().enable_cuda_graphs && captured_->alive() &&
                      tape_->unchanged(forward.stamps) &&
                      std::ranges::none_of(backwards_, is_stale) && Tracer::current() == nullptr &&
                      !is_capturing(c10::cuda::getCurrentCUDAStream());
  if (usable) {
    call.signature.add_tensors(call.inputs);
    Modes::current().add_to(call.signature);
    call.signature.add(autograd::get_current_graph_task_keep_graph() ? 1 : 0);
  }
  if (usable && replay_backward(call)) return std::move(call.result);
  if (usable && capture_backward(call)) return std::move(call.result);
  require_no_backward_toggle(*context_->rules);
  call.run();
  return std::move(call.result);
}

bool Pair::replay_backward(BackwardCall& call) {
  for (const Backward& backward : backwards_) {
    if (backward.signature != call.signature) continue;
    if (backward.watch && backward.watch->check(*kept_) != Match::Holds) continue;
    if (backward.captured->check(call.inputs) != Match::Holds) continue;
    try {
      const auto scope = call.checkpoints(Pass::Replay);
      call.result = backward.captured->run(call, call.inputs);
    } catch (const StillOnLoan&) {
      return false;
    }
    return true;
  }
  return false;
}

void Pair::refuse_backward(BackwardCall& call, Reason reason) {
  seen_->backward_refused = true;
  reason.cause = "has a backward pass that " + reason.cause;
  context_->explain(call, reason);
}

void Pair::observe_backward(BackwardCall& call) {
  require_no_backward_toggle(*context_->rules);
  backward_seen_.reset();
  const Position before = Position::of(checkpoints_.generator());
  Verdict verdict = observe(call, {.warm = observations_ > 1, .backward = true});
  if (seen_->recomputes && Position::of(checkpoints_.generator()) != before) {
    return refuse_backward(call, because("draws new random numbers beside a checkpoint",
                                         "Leave preserve_rng_state on, or wrap the whole step."));
  }
  if (auto* seen = std::get_if<std::shared_ptr<Observation>>(&verdict)) {
    // Autograd adds gradients in place or not by reference counts, which a capture changes.
    (*seen)->fingerprint.reset();
    (*seen)->leaves.clear();
    if ((*seen)->vetted) backward_seen_ = *seen;
  } else if (auto* fallback = std::get_if<Fallback>(&verdict); fallback && fallback->reason) {
    refuse_backward(call, *fallback->reason);
  }
}

bool Pair::capture_backward(BackwardCall& call) {
  outdated_ = vacated_ && backwards_.empty() && captures_ == 0 && !seen_->backward_refused &&
              context_->may_capture();
  if (seen_->backward_refused || activations_.released() || captures_ >= kMaxBackwardCaptures ||
      !context_->may_capture() || context_->memory.room() < 0) {
    return false;
  }
  // Torch's own nodes hold no surprise that a capture could not be left at.
  auto expected = backward_seen_;
  if (tape_->is_plain()) {
    expected = std::make_shared<Observation>();
    const bool serves = !kept_->shares_state && seen_->watch->is_current() &&
                        seen_->watch->check(*kept_) == Match::Holds;
    expected->watch = serves ? seen_->watch : call.watch();
  } else if (!expected || expected->watch->check(*kept_) != Match::Holds) {
    if (++observations_ > 2 * kMaxBackwardCaptures) return false;
    observe_backward(call);
    return true;
  }
  auto turn = CaptureTurn::try_take();
  if (!turn || !turn->try_close(device_gate())) return false;
  ++captures_;
  RecorderSettings settings = settings_;
  if (autograd::get_current_graph_task_keep_graph()) {
    settings.lends = false;  // Another pass may come before the next forward call.
  } else if (tape_->is_plain()) {
    settings.on_backward_node = [this](uint64_t node) { activations_.release_after(node); };
  }
  const auto scope = call.checkpoints(Pass::Capture);
  CaptureOutcome outcome =
      record(call, *expected, *context_, *std::move(turn), std::move(settings));
  const auto finish_call = [&](const Recorded& recorded) {
    if (!recorded.tried) call.result = recorded.captured->run(call, call.inputs);
  };
  std::optional<Reason> reason;
  if (const auto* reusable = std::get_if<Reusable>(&outcome)) {
    const Recorded& recorded = reusable->recorded;
    finish_call(recorded);
    backwards_.push_back(
        {call.signature, recorded.ran_code ? expected->watch : nullptr, recorded.captured});
  } else if (const auto* once = std::get_if<GoodOnce>(&outcome)) {
    finish_call(once->recorded);
    reason = once->reason;
  } else {
    reason = std::get<RanEagerly>(outcome).reason;
  }
  if (reason) refuse_backward(call, *reason);
  return true;
}

}  // namespace cudagraph_ext::detail
