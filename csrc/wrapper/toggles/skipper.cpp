#include "skipper.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <algorithm>

#include "../../compat/versions.h"
#include "../../trace/regions.h"
#include "../../trace/tracer.h"

namespace cudagraph_ext::detail {
namespace {

/// Stands for the toggle of an operator that is disabled only as another's dependent.
const Toggle& dependent_toggle() {
  static const auto& toggle = *new Toggle{Selector::make({}, /*dependents=*/true), false};
  return toggle;
}

bool has_elements(const at::Tensor& tensor) {
  return is_plain(*tensor.unsafeGetTensorImpl()) && (tensor.is_cuda() || tensor.is_cpu());
}

bool is_view(const c10::Argument& result) {
  return result.alias_info() != nullptr && !result.alias_info()->isWrite();
}

/// The arguments that an operator returns, if it returns nothing else.
std::optional<std::vector<c10::IValue>> returned_arguments(const c10::FunctionSchema& schema,
                                                           const torch::jit::Stack& stack) {
  std::vector<c10::IValue> results;
  const auto& arguments = schema.arguments();
  for (const c10::Argument& result : schema.returns()) {
    const auto same = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
      return result.alias_info() != nullptr && argument.alias_info() != nullptr &&
             *argument.alias_info() == *result.alias_info();
    });
    if (same == arguments.end()) return std::nullopt;
    results.push_back(stack[stack.size() - (arguments.end() - same)]);
  }
  return results;
}

void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard outermost_only(kSkippingKey);
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kSkippingKey);
  Skipper* skipper = Skipper::current();
  skipper == nullptr ? op.redispatchBoxed(keys, stack) : skipper->dispatch(op, keys, *stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<on_operator>());
}

struct Skipper::Operands {
  Tensors all;
  Tensors read;
  Tensors written;
  bool only_overwrites = true;

  Operands(const OperatorFacts& facts, const torch::jit::Stack& stack) {
    const c10::ArrayRef<const c10::IValue> arguments(
        stack.data() + stack.size() - facts.effects.size(), facts.effects.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Effect effect = effect_on(facts, arguments, i);
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (effect != Effect::Reads) written.push_back(tensor);
        only_overwrites &= effect != Effect::Updates;
        if (!has_elements(tensor)) return;
        all.push_back(tensor);
        if (effect != Effect::Overwrites) read.push_back(tensor);
      });
    }
  }

  /// Those of the results on the stack that lie in new memory.
  [[nodiscard]] Tensors made(const OperatorFacts& facts, const torch::jit::Stack& stack) const {
    Tensors made;
    for (const c10::IValue& value : torch::jit::last(stack, facts.results)) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (has_elements(tensor) &&
            std::ranges::none_of(all, [&](auto& it) { return it.is_alias_of(tensor); })) {
          made.push_back(tensor);
        }
      });
    }
    return made;
  }
};

Skipper::Skipper(const Call& call, Monitor& monitor)
    : toggles_(call.toggles),
      rules_(call.rules),
      monitor_(&monitor),
      region_(&current_region()),
      first_node_(torch::autograd::get_current_node().get()),
      outer_(current()),
      shared_(outer_ != nullptr ? outer_->shared_ : std::make_shared<Shared>()) {
  // A segment takes the place of the call that it is part of.
  if (outer_ != nullptr && outer_->rules_ == rules_) outer_ = outer_->outer_;
}

Skipper* Skipper::current() {
  auto* skipper = static_cast<Skipper*>(c10::ThreadLocalDebugInfo::get(compat::skipping_kind()));
  return skipper != nullptr && skipper->toggles_ ? skipper : nullptr;
}

void Skipper::fail(const std::string& cause) {
  if (shared_->failure.empty()) shared_->failure = cause;
  throw GraphError(cause);
}

Instruction Skipper::describe(std::string name) {
  Instruction record{.name = std::move(name), .region = *region_};
  const auto node = torch::autograd::get_current_node();
  if (node.get() != first_node_) {
    record.module = module_at(modules_, node->sequence_nr());
  } else {
    record.module = modules_[at::sequence_number::peek()] = monitor_->module();
  }
  return record;
}

const Toggle* Skipper::find_own(const Instruction& record) {
  const uint32_t ordinal = counts_[{record.name, record.module, record.region}]++;
  const NodeLabels labels{.op = record.name, .module = record.module, .region = record.region};
  const Toggle* last = nullptr;
  for (const Toggle& toggle : *toggles_) {
    const auto& identity = toggle.selector->identity;
    const bool match = identity ? !identity->backward && identity->has_names_of(record) &&
                                      identity->ordinal == ordinal
                                : matches(toggle.selector->filter, labels);
    if (match) matched_.insert(last = &toggle);
  }
  return last != nullptr && !last->enabled ? last : nullptr;
}

const Toggle* Skipper::find_disabling(const std::string& name) {
  const Toggle* own = find_own(describe(name));
  const Toggle* outer = outer_ != nullptr ? outer_->find_disabling(name) : nullptr;
  return own != nullptr ? own : outer;
}

// No filter on operators matches one without a name.
bool Skipper::skips_everything() {
  const std::lock_guard lock(shared_->mutex);
  return find_disabling("") != nullptr;
}

void Skipper::require_present(at::TensorList tensors, const std::string& reader) {
  const std::lock_guard lock(shared_->mutex);
  for (const at::Tensor& tensor : tensors) {
    const std::string* source = has_elements(tensor) ? shared_->missing.find(tensor) : nullptr;
    if (source == nullptr) continue;
    fail(reader + " needs the result of " + *source +
         ", which is disabled. Toggle the readers too, as with_dependents() does, or pass "
         "force=True to go ahead.");
  }
}

void Skipper::require_enabled_launch() {
  const std::lock_guard lock(shared_->mutex);
  const std::string* source = shared_->missing.find_any();
  if (source == nullptr) source = shared_->derived.find_any();
  if (find_disabling("") != nullptr) {
    fail(
        "this call has no graph, and cannot pass over a disabled kernel that is no operator. "
        "Enable it until the call has been captured.");
  }
  if (source != nullptr) {
    fail("a kernel that is no operator may need the result of " + *source +
         ", which is disabled. Enable that until the call has been captured.");
  }
}

void Skipper::dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack) {
  const OperatorFacts& facts = facts_of(op);
  const auto run = [&] { op.redispatchBoxed(keys, &stack); };
  if (facts.ignored) return run();
  const Operands operands(facts, stack);
  std::unique_lock lock(shared_->mutex);
  const Toggle* toggle = find_disabling(facts.name);
  if (toggle == nullptr &&
      std::ranges::any_of(operands.read, [&](auto& it) { return shared_->derived.find(it); })) {
    toggle = &dependent_toggle();
  }
  lock.unlock();
  if (toggle != nullptr) return run_disabled(op, operands, *toggle, run, stack);
  const bool may_view = std::ranges::any_of(op.schema().returns(), is_view);
  if (!may_view && !facts.only_allocates) require_present(operands.read, facts.name);
  run_enabled(facts, operands, run, stack);
  // One that may return a view has read its operand only if it has not.
  if (may_view && !operands.made(facts, stack).empty()) require_present(operands.read, facts.name);
}

void Skipper::run_enabled(const OperatorFacts& facts, const Operands& operands,
                          c10::function_ref<void()> run, torch::jit::Stack& stack) {
  std::unique_lock lock(shared_->mutex);
  for (const at::Tensor& tensor : operands.written) {
    if (!has_elements(tensor)) continue;
    if (shared_->undo && shared_->made.find(tensor) == nullptr) shared_->undo->save(tensor);
    shared_->missing.unmark(tensor);
    shared_->derived.unmark(tensor);
  }
  lock.unlock();
  run();
  lock.lock();
  if (!shared_->undo) return;
  for (const at::Tensor& tensor : operands.made(facts, stack)) shared_->made.mark(tensor, "");
}

void Skipper::run_disabled(const c10::OperatorHandle& op, const Operands& operands,
                           const Toggle& toggle, c10::function_ref<void()> run,
                           torch::jit::Stack& stack) {
  const OperatorFacts& facts = facts_of(op);
  std::unique_lock lock(shared_->mutex);
  const std::string source = describe(facts.name).str();
  if (facts.collective) {
    fail("this call has no graph, and cannot pass over " + source + ". Enable it.");
  }
  for (const at::Tensor& tensor : operands.written) {
    if (toggle.selector->dependents && has_elements(tensor)) shared_->derived.mark(tensor, source);
  }
  const bool initializes =
      operands.only_overwrites && std::ranges::all_of(operands.written, [&](const auto& it) {
        return it.numel() == 0 || (has_elements(it) && shared_->missing.find(it) != nullptr);
      });
  lock.unlock();

  // Autograd must hear of it, and a generator must advance, as they do for a disabled node.
  const bool has_other_effects = (facts.understood && facts.draws) ||
                                 (c10::GradMode::is_enabled() &&
                                  std::ranges::any_of(operands.all, &at::Tensor::requires_grad));
  const bool harmless =
      operands.written.empty() && facts.understood && !facts.name.starts_with("aten::_assert");
  const bool runs = harmless || (initializes && !operands.written.empty());
  auto results = runs || has_other_effects ? std::nullopt : returned_arguments(op.schema(), stack);
  if (results && (!operands.written.empty() || results->empty())) {
    for (const at::Tensor& tensor : operands.written) {
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
    torch::jit::drop(stack, facts.effects.size());
    std::ranges::move(*results, std::back_inserter(stack));
    return;
  }

  SavedTensors saved;
  for (const at::Tensor& tensor : facts.understood ? operands.written : operands.all) {
    if (!runs) saved.save(tensor);
  }
  run();
  saved.restore();
  lock.lock();
  for (const at::Tensor& tensor : operands.made(facts, stack)) {
    if (!toggle.forced) shared_->missing.mark(tensor, source);
    if (toggle.selector->dependents) shared_->derived.mark(tensor, source);
  }
}

}  // namespace cudagraph_ext::detail
