// Work that is no operator: the kernels of Triton and of extensions, streams, and inner wrappers.

#include <algorithm>

#include "../compat/outside_calls.h"
#include "tracer_context.h"

namespace cudagraph_ext::detail {

Reason idle_reason(const std::string& name) {
  return because("calls " + name + ", which launches nothing on the current stream",
                 "Have it launch on torch's current stream, or call it outside the wrapped call.");
}

void Tracer::note_outside_call(const char* function, uintptr_t caller) {
  Tracer* tracer = current();
  // The first says most, such as `fopen` before `fclose`.
  if (tracer != nullptr && tracer->trace_.outside_call == nullptr && !is_exempt(caller))
    tracer->trace_.outside_call = function;
}

uint32_t Tracer::begin_launch(const NativeFunction* foreign) {
  const auto count = probe_ == nullptr ? std::nullopt : probe_->node_count();
  if (count && Context::open == nullptr) claim_nodes(*count);
  ++open_launches_;
  const std::lock_guard lock(mutex_);
  trace_.foreign |= foreign != nullptr;
  if (foreign != nullptr && !captures()) trace_.extension_log.note_function(*foreign);
  trace_.launched = true;
  return count.value_or(0);
}

void Tracer::end_launch(uint32_t first_node, const std::string& foreign) {
  const auto count = probe_ == nullptr ? std::nullopt : probe_->node_count(first_node);
  if (count && Context::open == nullptr) claim_nodes(*count);
  --open_launches_;
  if (count == first_node && !foreign.empty()) object(idle_reason(foreign));
  if (!count || Context::open == nullptr) return;
  for (uint32_t node = first_node; node < *count; ++node) {
    const std::vector<uintptr_t> pointers = probe_->pointers(node);
    const std::lock_guard lock(mutex_);
    for (const uintptr_t pointer : pointers) trace_.pointers.push_back({pointer, true});
  }
}

uint32_t Tracer::claimed() const {
  return trace_.instructions.empty() ? 0 : trace_.instructions.back().end_node;
}

void Tracer::claim_nodes(uint32_t end, std::optional<BufferLog::Moment> until) {
  Instruction record;
  {
    const std::lock_guard lock(mutex_);
    record.first_node = claimed();
  }
  if (end <= record.first_node) return;
  record.end_node = end;
  record.understood = false;
  const bool seen_launched = open_launches_ > 0;
  if (seen_launched) {
    record.module = module();
    record.region = *region_;
  }
  note_addresses(record);
  std::vector<uintptr_t> pointers;
  for (uint32_t node = record.first_node; node < end; ++node) {
    std::ranges::copy(probe_->pointers(node), std::back_inserter(pointers));
  }
  const std::lock_guard lock(mutex_);
  for (const uintptr_t pointer : pointers) trace_.pointers.push_back({pointer, seen_launched});
  record.first_node = claimed();  // Another thread's operator may have ended meanwhile.
  if (record.first_node >= end) return;
  tidy(record.accesses);
  append(std::move(record), until);
}

/// Whatever such a node points at, it may read and write. It may also find an address in memory,
/// if the call has taken that address.
void Tracer::note_addresses(Instruction& record) {
  std::vector<uintptr_t> words;
  for (uint32_t node = record.first_node; node < record.end_node; ++node) {
    std::ranges::copy(probe_->addresses(node), std::back_inserter(words));
  }
  const std::lock_guard lock(mutex_);
  for (const Extent extent : std::exchange(addressed_, {})) words.push_back(extent.begin);
  for (const uintptr_t word : words) {
    footprint_.point_at(word);
    const Extent block = allocations_.find_latest(word);
    const auto known = [&](const Access& access) { return meet(access, {block.begin, block.end}); };
    if (block.bytes() == 0 || std::ranges::any_of(record.accesses, known)) continue;
    record.accesses.push_back({block.begin, block.end, Use::Read});
    record.accesses.push_back({block.begin, block.end, Use::Write});
  }
}

void Tracer::note_address(const at::Tensor& tensor) {
  if (probe_ == nullptr || !tensor.is_cuda()) return;
  static const Instruction& kernel = *new Instruction{.name = "a kernel outside any operator"};
  const std::lock_guard lock(mutex_);
  footprint_.use(tensor, false, &kernel);
  addressed_.push_back(extent_of(*tensor.unsafeGetTensorImpl()));
}

void Tracer::note_stream(c10::Stream stream) {
  const std::lock_guard lock(mutex_);
  trace_.streams.insert(stream);
}

void Tracer::note_stream_change() {
  if (probe_ != nullptr) probe_->on_stream_change();
}

void Tracer::note_inner_toggles(std::shared_ptr<const std::atomic<bool>> toggled) {
  if (*toggled) {
    object(because("calls another wrapper, which has disabled nodes",
                   "Toggle the outer wrapper's nodes instead."));
  }
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(trace_.inner_toggles, toggled) == 0) {
    trace_.inner_toggles.push_back(std::move(toggled));
  }
}

}  // namespace cudagraph_ext::detail
