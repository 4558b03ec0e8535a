// What an operator's arguments say: the memory that it touches, and the data that it moves.

#include <ATen/Context.h>

#include <algorithm>

#include "fingerprint.h"
#include "tracer_context.h"

namespace cudagraph_ext::detail {

void Tracer::note_transfer(Context& context, const at::RecordFunction& event) {
  const OperatorFacts& facts = *context.facts;
  if (!facts.reads_to_host && !facts.copies) return;
  const auto arguments = arguments_of(facts, event);
  const at::Tensor& first = arguments[0].toTensor();
  const at::Tensor& source = facts.copies ? arguments[1].toTensor() : first;
  context.reads =
      source.is_cuda() && (facts.reads_to_host || (first.is_cpu() && first.numel() > 0));
  if (!facts.copies || !source.is_cpu() || !first.is_cuda() || first.numel() == 0) return;
  context.uploads_constant = is_constant_upload(first, source);
  if (!context.uploads_constant)
    return object(upload_reason(" (" + context.outermost->record.name + ")"));
  const std::lock_guard lock(mutex_);
  trace_.constants = fingerprint_of_contents(source, trace_.constants + 1);
}

/// A few values from the CPU are no different from an operator's scalar arguments, if the guards
/// cover where they came from. The GPU may still be writing to pinned memory, which no guard sees.
bool Tracer::is_constant_upload(const at::Tensor& target, const at::Tensor& source) {
  const auto is_small = [](const c10::TensorImpl& tensor) {
    return is_plain(tensor) && extent_of(tensor).bytes() <= Footprint::kMaxGuardedBytes;
  };
  return monitor_ != nullptr && monitor_->is_self_contained() && !foreign_cpu_data_ &&
         is_small(*source.unsafeGetTensorImpl()) && is_small(*target.unsafeGetTensorImpl()) &&
         target.is_non_overlapping_and_dense() &&
         allocations_.find(extent_of(*target.unsafeGetTensorImpl()).begin).bytes() > 0 &&
         !at::globalContext().isPinnedPtr(storage_data(source.storage()), at::kCUDA);
}

/// The state outside its tensors that an operator uses. Hold the lock.
void Tracer::note_libraries(const OperatorFacts& facts,
                            c10::ArrayRef<const c10::IValue> arguments) {
  constexpr size_t kDropout = 11;
  constexpr size_t kTrain = 12;
  if (facts.cudnn_rnn && arguments[kTrain].toBool()) {
    trace_.rnn_dropout |= arguments[kDropout].toDouble() > 0;
  }
  if (facts.transforms) trace_.fft_plans += arguments[1].toListRef().size();
  trace_.foreign |= facts.foreign;
  if (facts.foreign && !captures()) trace_.extension_log.note_operator(facts, arguments);
  if (captures()) trace_.dispatched.insert(&facts);
  trace_.drew |= facts.draws && facts.understood;
  const at::Generator generator = generator_of(facts, arguments);
  if (generator.defined() && std::ranges::count(trace_.generators, generator) == 0) {
    trace_.generators.push_back(generator);
  }
}

void Tracer::note_arguments(Context& context, const at::RecordFunction& event) {
  const OperatorFacts& facts = *context.facts;
  const auto arguments = arguments_of(facts, event);
  if (facts.name == "aten::lift_fresh") {  // Its argument has just been made from Python data.
    const std::lock_guard lock(mutex_);
    footprint_.made(arguments[0].toTensor());
  }
  for (size_t i = 0; i < std::min(arguments.size(), facts.effects.size()); ++i) {
    const Effect effect = effect_on(facts, arguments, i);
    for_each_tensor(arguments[i],
                    [&](const at::Tensor& tensor) { note_tensor(context, tensor, effect); });
  }
}

void Tracer::note_tensor(Context& context, const at::Tensor& tensor, Effect effect) {
  Context& outermost = *context.outermost;
  if (tensor._is_zerotensor()) return;
  // CPU memory becomes known as the call's own only when an operator returns it.
  if (outermost.prefilling > 0 && tensor.is_cpu()) return;
  if (!is_plain(*tensor.unsafeGetTensorImpl())) {
    outermost.on_gpu |= tensor.is_cuda();
    outermost.record.understood = false;
    object(because("uses a sparse, nested or subclassed tensor (" + outermost.record.name + ")",
                   "Use dense tensors, or keep that operator outside the wrapped call."));
    return;
  }
  outermost.given_leaf_input |= outermost.autocasts && &context == &outermost &&
                                footprint_.is_input(tensor) && is_cached_by_autocast(tensor);
  // Its values are not those in its memory, which is all that a program says of an operand.
  if (tensor.is_neg()) outermost.record.understood = false;
  const bool writes = effect != Effect::Reads;
  if (writes && tensor.is_cpu() && !context.facts->understood) foreign_cpu_data_ = true;
  bool elsewhere = false;
  {
    const std::lock_guard lock(mutex_);
    // An operator's own CPU scratch may come from no operator; it is freed, and so forgotten.
    footprint_.use(tensor, writes, &outermost.record);
    if (!tensor.is_cuda()) return;
    if (!trace_.device) trace_.device = tensor.get_device();
    elsewhere = *trace_.device != tensor.get_device();
    trace_.several_devices |= elsewhere;
  }
  if (elsewhere) object(several_devices_reason());
  outermost.on_gpu = true;
  outermost.writes |= writes;
  const Extent extent = extent_of(*tensor.unsafeGetTensorImpl());
  if (extent.bytes() == 0) return;
  auto& accesses = outermost.record.accesses;
  if (effect != Effect::Overwrites) accesses.push_back({extent.begin, extent.end, Use::Read});
  if (writes) accesses.push_back({extent.begin, extent.end, Use::Write});
}

/// A graph works on a copy of each input, which lies elsewhere and has no neighbours.
void Tracer::note_view(const Context& context, const at::RecordFunction& event) {
  if (context.outermost != &context || Context::backward_depth > 0 ||
      context.facts->name != "aten::as_strided") {
    return;
  }
  const auto arguments = arguments_of(*context.facts, event);
  const at::Tensor& base = arguments[0].toTensor();
  if (!footprint_.is_input(base)) return;
  const auto sizes = arguments[1].toDimVector();
  const auto strides = arguments[2].toDimVector();
  int64_t elements = 1;
  for (size_t i = 0; i < std::min(sizes.size(), strides.size()); ++i) {
    elements += (sizes[i] - 1) * strides[i];
  }
  const auto available = extent_of(*base.unsafeGetTensorImpl()).bytes() / base.itemsize();
  if (arguments[3].isNone() && std::cmp_less_equal(elements, available)) return;
  object(because("reaches into the storage around an input (aten::as_strided)",
                 "Take that view outside the call, and pass it in."));
}

}  // namespace cudagraph_ext::detail
