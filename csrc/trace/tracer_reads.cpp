// Values that a call reads from the GPU, which are checks where a replay could undo all before
// them.

#include <ATen/ops/count_nonzero.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nonzero_ops.h>
#include <ATen/ops/nonzero_static.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>

#include "../compat/tensors.h"
#include "../driver/copy.h"
#include "../driver/error.h"
#include "../policy/sizes.h"
#include "tracer_context.h"

namespace cudagraph_ext::detail {
namespace {

/// What an operator reads, if all that the CPU gets is a few bytes that lie together.
const at::Tensor* small_source(const OperatorFacts& facts,
                               c10::ArrayRef<const c10::IValue> arguments) {
  if (!facts.copies && facts.name != "aten::_local_scalar_dense") return nullptr;
  const at::Tensor& target = arguments[0].toTensor();
  const at::Tensor& source = arguments[facts.copies ? 1 : 0].toTensor();
  const bool plain = is_replayable(source) && is_replayable(target) && source.is_contiguous() &&
                     target.is_contiguous() && source.dtype() == target.dtype() &&
                     source.sizes() == target.sizes() && !(facts.copies && arguments[2].toBool());
  return plain && source.numel() > 0 && source.nbytes() <= Read::kMostBytes ? &source : nullptr;
}

bool can_undo(const std::vector<OutsideStorage>& written, const CheckedReads& checks) {
  size_t bytes = 0;
  for (const OutsideStorage& it : written) {
    if (!it.on_gpu || (checks.undone != nullptr &&
                       std::ranges::count(*checks.undone, it.data, &OutsideStorage::data) == 0)) {
      return false;
    }
    bytes += it.bytes;
  }
  return is_cheap_to_undo(bytes);
}

std::string bytes_now(Extent source) {
  std::string bytes(source.bytes(), '\0');
  read_now(c10::cuda::getCurrentCUDAStream(), {pointer(source.begin), bytes.data(), bytes.size()},
           "read a value");
  return bytes;
}

/// Torch's kernel waits for the size of its result, where no trace can see it.
at::Tensor nonzero(c10::DispatchKeySet keys, const at::Tensor& mask) {
  Tracer* tracer = Tracer::current();
  if (tracer == nullptr || !tracer->take_checked_size()) {
    constexpr c10::DispatchKeySet kRest(c10::DispatchKeySet::FULL_AFTER,
                                        c10::DispatchKey::BackendSelect);
    return at::_ops::nonzero::redispatch(keys & kRest, mask);
  }
  const auto count = at::count_nonzero(mask, std::nullopt).item<int64_t>();
  at::Tensor found = at::empty({mask.dim(), count}, mask.options().dtype(at::kLong)).t();
  return count == 0 ? found : found.copy_(at::nonzero_static(mask, count));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) { library.impl("nonzero", TORCH_FN(nonzero)); }

/// What no operator of ATen's does may write memory unseen. One that draws holds the generators.
bool Tracer::may_check(const Context& context) const {
  for (const Context* open = &context; open != nullptr; open = open->parent) {
    if (open->facts->draws || !open->facts->understood) return false;
  }
  return checks && monitor_->allows_checks() && Context::backward_depth == 0 && !trace_.objection &&
         !trace_.launched && trace_.streams.empty() && trace_.reads.size() < Read::kMost &&
         trace_.device == c10::cuda::current_device() && context.outermost->record.understood &&
         claimed() == context.outermost->record.first_node &&
         std::ranges::all_of(trace_.instructions, &Instruction::understood);
}

void Tracer::note_read(Context& context, const at::RecordFunction& event) {
  context.reads = false;
  if (std::exchange(passes_over_read_, false)) {
    context.reads = probe_ != nullptr;
    if (context.reads) probe_->begin_read({}, {});
    return;
  }
  if (context.facts->name == "aten::nonzero" && context.facts->overload.empty() &&
      arguments_of(*context.facts, event)[0].toTensor().dim() > 0 && may_check(context)) {
    checks_size_ = true;
    return;
  }
  Reason reason =
      because("reads a value from the GPU (" + context.outermost->record.name + ")",
              "Keep the value on the GPU (torch.where, a mask), or read it outside the call.");
  const at::Tensor* source = small_source(*context.facts, arguments_of(*context.facts, event));
  auto written = source != nullptr && may_check(context) ? footprint_.written() : std::nullopt;
  if (!written || !can_undo(*written, *checks)) return object(std::move(reason));

  Read read{{}, source->scalar_type()};
  const std::vector<Read>* expected = checks->expected;
  if (probe_ != nullptr && read.is_floating() && expected == nullptr)
    return object(std::move(reason));
  // The line needs the interpreter, which must not be waited for during the read.
  reason.module = module();
  reason.location = monitor_->location();
  const Extent extent = extent_of(*source->unsafeGetTensorImpl());
  context.reads = true;
  read.bytes = probe_ != nullptr ? probe_->begin_read(extent, *written) : bytes_now(extent);
  reason.cause += " that differs from call to call";
  const size_t index = trace_.reads.size();
  const Read* known =
      expected != nullptr && index < expected->size() ? &(*expected)[index] : nullptr;
  const bool is_alike =
      known != nullptr && known->dtype == read.dtype && known->bytes.size() == read.bytes.size();
  // The graph's first launch then fails this check, and the call is made eagerly.
  if (is_alike && !known->accepts(read.bytes) && allocations_.find(extent.begin).bytes() > 0 &&
      probe_->feign_read(extent, known->bytes)) {
    read.bytes = known->bytes;
  }
  if (expected != nullptr && (!is_alike || !known->accepts(read.bytes))) {
    end_read(context);
    met_other_value_ = known == nullptr || !known->is_exact_float();
    return object(std::move(reason));
  }
  read.reason = std::move(reason);
  trace_.reads.push_back(std::move(read));
  context.may_have_range = !context.facts->copies;
  trace_.undone = *std::move(written);
}

void Tracer::end_read(Context& context) {
  if (!std::exchange(context.reads, false)) return;
  try {
    if (probe_ != nullptr) probe_->end_read();
  } catch (const GraphError&) {  // The context is lost, and the next CUDA call will say so.
  }
  if (!context.may_have_range) return;
  Read& read = trace_.reads.back();
  if (const auto value = read.number_in(read.bytes)) {
    read.range = monitor_->range_of_read(*value, !read.is_floating());
  }
}

std::optional<double> Read::number_in(std::string_view found) const {
  const auto as = [&]<class Number>(Number number) {
    std::memcpy(static_cast<void*>(&number), found.data(), sizeof number);
    return static_cast<double>(number);
  };
  switch (dtype) {
    case at::kDouble:
      return as(double());
    case at::kFloat:
      return as(float());
    case at::kHalf:
      return as(at::Half());
    case at::kBFloat16:
      return as(at::BFloat16());
    case at::kLong:
      return as(int64_t());
    case at::kInt:
      return as(int32_t());
    default:
      return std::nullopt;
  }
}

}  // namespace cudagraph_ext::detail
