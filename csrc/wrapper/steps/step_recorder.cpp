#include "step_recorder.h"

#include <algorithm>

namespace cudagraph_ext::detail {

StepRecorder::StepRecorder(Call& call, const Steps& seen, Watch& watch, Capture& capture,
                           EffectMonitor& monitor, Gradients& gradients)
    : call_(call), seen_(seen), watch_(watch), capture_(capture), gradients_(gradients) {
  monitor.on_call_step = [this](Invocation& invocation) { on_call_step(invocation); };
  monitor.on_passed_read = [this](const at::Tensor& tensor, std::optional<ResultPlace> place) {
    return on_passed_read(tensor, std::move(place));
  };
}

void StepRecorder::on_call_step(Invocation& invocation) {
  Tracer& tracer = capture_.tracer();
  tracer.checks.reset();
  const auto object = [&](Reason it) { call_.frontend.unlocked([&] { tracer.object(it); }); };
  try {
    if (!tracer.trace().objection) return leave_out(invocation);
  } catch (const Refusal& refusal) {
    object(refusal.reason);
  } catch (const GraphError& error) {
    object(step_reason(std::string("could not be parted at a call step: ") + error.what()));
  }
  if (!capture_.left()) throw CaptureError("a call step cannot run during a stream capture");
  invocation.run();
}

void StepRecorder::leave_out(Invocation& invocation) {
  const Result function = invocation.take_apart(watch_);
  if (steps_.size() == seen_.calls.size() ||
      !function.shape->equals(*seen_.calls[steps_.size()].function)) {
    throw Refusal{because("has a call step with another function or other values in each call",
                          "Make the function once, and pass it tensors for what changes.")};
  }
  capture_.add_call();
  CapturedStep& step = steps_.emplace_back(
      CapturedStep{seen_.calls[steps_.size()], given_.size(), function.tensors.size()});
  given_.append(function.tensors);
  gradients_.note_call_step(given_);
  Tensors results;
  for (const auto& [placement, inference] : step.seen.returned) {
    const size_t bytes = c10::multiply_integers(placement.sizes) * placement.dtype.itemsize();
    const c10::Storage storage = allocate_storage(bytes);
    step.returned.push_back(storage.mutable_data());
    results.push_back(make_tensor(storage, placement, 0, inference));
  }
  invocation.set_result(*step.seen.result, results);
}

bool StepRecorder::on_passed_read(const at::Tensor& tensor, std::optional<ResultPlace> place) {
  Tracer& tracer = capture_.tracer();
  if (tracer.trace().objection || passed_reads_ == seen_.passed_reads) return false;
  ++passed_reads_;
  tracer.checks.reset();
  tracer.pass_over_read();
  if (!place) return true;
  const Tracer::Pause pause(tracer);
  reads_.push_back({tensor.requires_grad() ? tensor.detach() : tensor, *std::move(place),
                    tracer.trace().instructions.size(), steps_.size()});
  return true;
}

void StepRecorder::finish() {
  const auto& instructions = capture_.tracer().trace().instructions;
  for (const ReturnedRead& read : reads_) {
    const Extent extent = extent_of(*read.tensor.unsafeGetTensorImpl());
    const auto writes = [&](const Instruction& op) {
      return !op.understood || std::ranges::any_of(op.accesses, [&](const Access& it) {
        return it.use == Use::Write && meet(it, {extent.begin, extent.end});
      });
    };
    if (read.calls < steps_.size() ||
        std::ranges::any_of(std::span(instructions).subspan(read.instructions), writes)) {
      throw Refusal{because("returns a value from the GPU that may change after it is read",
                            "Read it last, or return the tensor.")};
    }
    call_.return_read(read.place, read.tensor);
  }
  reads_.clear();
}

std::vector<CapturedStep> StepRecorder::take_steps(Tensors& outputs) {
  std::vector<CapturedStep> steps = steps_;
  for (CapturedStep& step : steps) step.first_argument += outputs.size();
  gradients_.move_call_steps(outputs.size());
  outputs.append(given_);
  given_.clear();
  return steps;
}

}  // namespace cudagraph_ext::detail
