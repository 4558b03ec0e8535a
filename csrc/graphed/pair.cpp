#include "pair.h"

#include <ATen/autocast_mode.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

#include "../graph/options.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;

/// Backward passes of other kinds, or under changed state, beyond this many run from the tape.
constexpr int kMaxBackwardCaptures = 8;

/// The one node that a wrapped call leaves in the caller's autograd graph.
class GraphedBackward : public autograd::Node {
 public:
  explicit GraphedBackward(std::shared_ptr<Pair> pair) : pair_(std::move(pair)) {}
  ~GraphedBackward() override { GraphedBackward::release_variables(); }
  GraphedBackward(const GraphedBackward&) = delete;
  GraphedBackward& operator=(const GraphedBackward&) = delete;

  [[nodiscard]] std::string name() const override { return "GraphedBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    forward.inputs.clear();
    if (const auto pair = std::exchange(pair_, nullptr)) pair->release();
  }

  ForwardCall forward;

 protected:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(pair_, autograd::ERR_BACKWARD_TWICE);
    pair_->refuse_inner_hooks(*this);
    std::vector<bool> needed(num_outputs());
    for (size_t i = 0; i < needed.size(); ++i) needed[i] = task_should_compute_output(i);
    Tensors found = pair_->backward(forward, gradients, needed);
    return {std::make_move_iterator(found.begin()), std::make_move_iterator(found.end())};
  }

 private:
  std::shared_ptr<Pair> pair_;
};

}  // namespace

/// A pass over the tape as a call, so that it is captured like any other.
class Pair::BackwardCall : public Call {
 public:
  BackwardCall(Pair& pair, const ForwardCall& forward, at::TensorList gradients,
               const std::vector<bool>& needed)
      : pair_(pair), forward_(forward), gradients_(gradients), needed_(needed) {
    for (const at::Tensor& gradient : gradients) {
      signature.add(gradient.defined() ? 1 : 0);
      if (gradient.defined()) inputs.push_back(gradient);
    }
    int64_t bits = 0;
    for (size_t i = 0; i < needed.size(); ++i) {
      bits = bits << 1 | (needed[i] ? 1 : 0);
      if (i % 62 == 61 || i + 1 == needed.size()) signature.add(std::exchange(bits, 0));
    }
  }

  /// The tape's nodes run on the stream on which they were made.
  void run() override {
    const c10::cuda::CUDAStream own = *pair_.settings_.stream;
    cudaStream_t caller = c10::cuda::getCurrentCUDAStream(own.device_index());
    const c10::cuda::CUDAStreamGuard guard(own);
    wait_for(own, caller);
    run_with(inputs);
    wait_for(caller, own);
  }

  void run_with(at::TensorList tensors) override {
    Tensors all(gradients_.size());
    for (size_t i = 0, next = 0; i < all.size(); ++i) {
      if (gradients_[i].defined()) all[i] = tensors[next++];
    }
    result = pair_.tape_->run(all, needed_, forward_.stamps);
  }

  bool changed_arguments() override { return false; }
  Result take_result(Watch&) override { return {nullptr, std::exchange(result, {})}; }
  void set_result(const ResultShape&, at::TensorList) override {}
  Tensors result_tensors(Watch&) override { return result; }
  std::shared_ptr<Watch> watch() override { return pair_.kept_->watch(); }
  std::unique_ptr<Follower> follow() override { return pair_.kept_->follow(); }
  Call& door() override { return *pair_.kept_; }
  void collect() override { pair_.kept_->collect(); }
  void warn(const std::string& message) override { pair_.kept_->warn(message); }

  Tensors result;

 private:
  Pair& pair_;
  const ForwardCall& forward_;
  at::TensorList gradients_;
  const std::vector<bool>& needed_;
};

Pair::Pair(Recorded recorded, RecorderSettings settings, std::shared_ptr<Observation> seen,
           std::shared_ptr<Ledger> ledger, std::shared_ptr<Call> kept)
    : program_(std::move(recorded.program)),
      tape_(std::move(recorded.tape)),
      activations_(tape_->is_plain() ? std::move(recorded.births) : Births()),
      modules_(std::move(recorded.modules)),
      settings_(std::move(settings)),
      seen_(std::move(seen)),
      ledger_(std::move(ledger)),
      kept_(std::move(kept)) {
  settings_.stream = settings_.pool->stream();
  settings_.forward_modules = &modules_;
  if (at::autocast::is_autocast_enabled(at::kCUDA)) {
    autocast_ = at::autocast::get_autocast_dtype(at::kCUDA);
  }
}

// The graphs hold the pool too, and give it back once that is safe.
Pair::~Pair() { settings_.pool.reset(); }

/// The pair's graphs use each other's blocks for scratch.
void Pair::reclaim() {
  for (const Backward& backward : backwards_) {
    backward.program->outputs.reclaim(*settings_.pool,
                                      c10::cuda::getCurrentCUDAStream(settings_.pool->device()));
  }
}

Tensors Pair::forward(Call& call) {
  const auto node = compat::make_node<GraphedBackward>(shared_from_this());
  const c10::cuda::CUDAGuard device(settings_.pool->device());
  reclaim();
  ForwardCall& forward = node->forward;
  Tensors outputs = program_->run(call, call.inputs, &forward.positions);
  forward.inputs = call.inputs;
  for (const at::Tensor& input : call.inputs) {
    forward.input_versions.push_back(version_of(*input.unsafeGetTensorImpl()));
  }
  forward.stamps = tape_->stamp(call.inputs, outputs);
  for (const Tape::Exit& exit : tape_->exits()) {
    node->add_next_edge(autograd::impl::gradient_edge(exit.input ? call.inputs[*exit.input]
                                                                 : at::Tensor(exit.leaf->lock())));
  }
  for (const size_t index : tape_->differentiable()) autograd::set_history(outputs[index], node);
  return outputs;
}

void Pair::refuse_inner_hooks(autograd::Node& node) {
  const auto hooked = [&](size_t output) {
    return node.retains_grad_hooks().contains(output) ||
           std::ranges::any_of(node.tensor_pre_hooks(), [&](const auto& hook) {
             return kept_->hooked_output(*hook).value_or(output) == output;
           });
  };
  if (std::ranges::none_of(tape_->inner_outputs(), hooked)) return;
  seen_->tape_cause = kInnerHookCause;
  throw GraphError(ledger_->subject() + ": the call " + kInnerHookCause +
                   ", which a replay cannot serve. Later calls run eagerly; repeat this one.");
}

Tensors Pair::backward(const ForwardCall& forward, at::TensorList gradients,
                       const std::vector<bool>& needed) {
  if (c10::GradMode::is_enabled()) return recompute(forward, gradients, needed);
  const c10::cuda::CUDAGuard device(settings_.pool->device());
  BackwardCall call(*this, forward, gradients, needed);
  const bool usable = !call.inputs.empty() && std::ranges::all_of(call.inputs, is_replayable) &&
                      current_options().enable_cuda_graphs && program_->alive() &&
                      Tape::unchanged(forward.stamps) && Tracer::current() == nullptr &&
                      !is_capturing(c10::cuda::getCurrentCUDAStream());
  if (usable) {
    call.signature.add_tensors(call.inputs);
    call.signature.add_modes();
    call.signature.add(autograd::get_current_graph_task_keep_graph() ? 1 : 0);
  }
  if (!usable || !(replay_backward(call) || capture_backward(call))) call.run();
  return std::move(call.result);
}

bool Pair::replay_backward(BackwardCall& call) {
  for (const Backward& backward : backwards_) {
    if (backward.signature != call.signature) continue;
    if (backward.watch && backward.watch->check(*kept_) != Match::Holds) continue;
    if (backward.program->check(call.inputs) != Match::Holds) continue;
    reclaim();
    call.result = backward.program->run(call, call.inputs);
    return true;
  }
  return false;
}

bool Pair::capture_backward(BackwardCall& call) {
  if (seen_->backward_refused || activations_.released() || captures_ >= kMaxBackwardCaptures ||
      !ledger_->may_capture() || ledger_->room() < 0) {
    return false;
  }
  Observation expected;
  expected.watch = call.watch();
  auto turn = CaptureTurn::try_take();
  if (!turn) return false;
  ++captures_;
  reclaim();
  RecorderSettings settings = settings_;
  if (!autograd::get_current_graph_task_keep_graph()) {
    settings.on_backward_node = [this](uint64_t node) { activations_.release_after(node); };
  }
  Recorded recorded = record(call, expected, *ledger_, *std::move(turn), std::move(settings));
  if (recorded.program) call.result = recorded.program->run(call, call.inputs);
  if (recorded.reason) {
    seen_->backward_refused = true;
    recorded.reason->cause = "has a backward pass that " + recorded.reason->cause;
    ledger_->explain(call, *recorded.reason);
  } else if (recorded.once) {
    // The gradients are lent, and nothing would take them back before the next launch.
    recorded.program->outputs.reclaim(*settings_.pool, c10::cuda::getCurrentCUDAStream());
  } else {
    backwards_.push_back({call.signature, recorded.ran_code ? expected.watch : nullptr,
                          std::move(recorded.program)});
  }
  return true;
}

}  // namespace cudagraph_ext::detail
