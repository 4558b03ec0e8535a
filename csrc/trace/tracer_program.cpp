// What only a capture records: operands, inner operators and the lives of buffers.

#include <algorithm>
#include <iterator>

#include "operands.h"
#include "tracer_context.h"

namespace cudagraph_ext::detail {

// An operator's arguments are gone when it ends, which is when it turns out whether it launched.
void Tracer::record_operands(Context& context, const at::RecordFunction& event) {
  const OperatorFacts& facts = *context.facts;
  Instruction& record = context.record;
  const auto arguments = arguments_of(facts, event);
  record.overload = facts.overload;
  record.operands.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    record.operands.push_back(to_operand(arguments[i], effect_on(facts, arguments, i), buffers_));
  }
  if (context.parent == nullptr) context.began = buffers_.now();
}

void Tracer::record_results(Context& context, const at::RecordFunction& event) {
  if (context.parent != nullptr && context.record.end_node <= context.record.first_node) return;
  for (const c10::IValue& value : results_of(*context.facts, event)) {
    context.record.results.push_back(to_operand(value, Effect::Reads, buffers_));
  }
}

void Tracer::finish_inner(Context& context) {
  Instruction& record = context.record;
  std::vector<Instruction>& siblings = context.parent->record.inner;
  uint32_t inner_nodes = 0;
  for (const Instruction& inner : record.inner) inner_nodes += inner.node_count();
  if (record.first_node + inner_nodes >= record.end_node) {
    std::ranges::move(record.inner, std::back_inserter(siblings));
    return;
  }
  record.name = context.facts->name;
  siblings.push_back(std::move(record));
}

/// Hold the lock.
void Tracer::append(Instruction instruction, std::optional<BufferLog::Moment> until) {
  const auto index = static_cast<uint32_t>(trace_.instructions.size());
  buffers_.date(until ? *until : buffers_.now(), index, index + 1);
  trace_.instructions.push_back(std::move(instruction));
}

Program Tracer::take_program() {
  const std::lock_guard lock(mutex_);
  for (Instruction& op : trace_.instructions) op.understood &= !moves_storage(op);
  return {.buffers = buffers_.finish(trace_.instructions.size()),
          .instructions = std::exchange(trace_.instructions, {})};
}

}  // namespace cudagraph_ext::detail
