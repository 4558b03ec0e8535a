#include "tracer.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "../compat/call_stubs.h"
#include "../compat/versions.h"
#include "fingerprint.h"
#include "regions.h"
#include "tracer_context.h"

namespace cudagraph_ext::detail {

namespace {

/// Torch may dispatch an operator inside what a callback asks of it. That one is not the call's,
/// and must not enter the callback again, which may be holding a lock.
struct InCallback {
  static inline thread_local bool now = false;
  bool before = std::exchange(now, true);
  ~InCallback() { now = before; }
};

Allocations* current_allocations() {
  Tracer* tracer = Tracer::current();
  return tracer == nullptr ? nullptr : &tracer->allocations();
}

}  // namespace

Reason several_devices_reason() {
  return because("uses more than one GPU",
                 "Set cg.configure(enable_multi_device=True) to replay each GPU's modules.");
}

Reason upload_reason(const std::string& detail) {
  return because("copies data from the CPU to the GPU" + detail,
                 "Make the tensor once, as a buffer, or pass it in already on the GPU.");
}

Tracer::Tracer(Monitor* monitor, Probe* probe)
    : monitor_(monitor),
      probe_(probe),
      region_(&current_region()),
      allocations_(current_allocations, probe == nullptr ? nullptr : &buffers_),
      footprint_(allocations_) {
  on_stub_call = note_outside_call;
}

Tracer* Tracer::innermost() {
  return static_cast<Tracer*>(c10::ThreadLocalDebugInfo::get(compat::tracer_kind()));
}

Tracer* Tracer::current() {
  Tracer* tracer = innermost();
  return tracer == nullptr || tracer->stopped_ || tracer->paused_ ? nullptr : tracer;
}

bool Tracer::in_operator() { return Context::open != nullptr; }

std::string Tracer::module() {
  if (Context::backward_depth > 0) {
    const std::lock_guard lock(mutex_);
    if (trace_.ran_backward) return backward_module_;
  }
  return monitor_ == nullptr ? std::string() : monitor_->module();
}

void Tracer::object(Reason reason) {
  if (stopped_) return;
  {
    const std::lock_guard lock(mutex_);
    if (trace_.objection) return;
  }
  if (reason.module.empty()) reason.module = module();
  if (reason.location.empty() && monitor_ != nullptr) reason.location = monitor_->location();
  {
    const std::lock_guard lock(mutex_);
    if (!trace_.objection) trace_.objection = std::move(reason);
  }
  if (probe_ != nullptr) probe_->on_objection();
}

std::unique_ptr<at::ObserverContext> Tracer::on_start(const at::RecordFunction& event) {
  Tracer* tracer = current();
  if (tracer == nullptr && event.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    if (Tracer* paused = innermost()) paused->met_backward_ = true;
  }
  if (tracer == nullptr || InCallback::now) return nullptr;
  const InCallback in_callback;
  const std::string_view name = event.name();
  if (event.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    tracer->note_backward_node(event);
    return nullptr;
  }
  if (name.starts_with("gloo:")) {
    tracer->object(because("runs a Gloo collective, which goes through the CPU",
                           "Use NCCL, or wrap the module inside DistributedDataParallel."));
  }
  const OperatorFacts* facts = facts_of(event);
  const bool backward_step = name.starts_with("autograd::engine::evaluate_function");
  if (Context::open == nullptr && !backward_step && event.seqNr() >= 0) {
    std::string module = tracer->module();
    const std::lock_guard lock(tracer->mutex_);
    if (Context::backward_depth == 0 || !tracer->trace_.ran_backward) {
      tracer->trace_.modules[event.seqNr()] = std::move(module);
    }
  }
  if (facts == nullptr && !backward_step) return nullptr;
  // A view inside a view tells nothing: its result is the outer one's, or is dropped.
  const bool nested = Context::open != nullptr && Context::open->tracer.get() == tracer;
  if (nested && !backward_step && facts->views() && Context::open->innermost->facts->views() &&
      facts->name != "aten::to") {
    return nullptr;
  }

  auto context = std::make_unique<Context>();
  context->tracer = tracer->self_.lock();
  context->facts = facts;
  if (backward_step) {
    ++Context::backward_depth;
    if (tracer->probe_ != nullptr) tracer->probe_->before_backward();
    if (tracer->monitor_ != nullptr) tracer->monitor_->enter_backward();
    return context;
  }
  context->interrupted = Context::open;
  context->outermost = nested ? Context::open : context.get();
  Context::open = context->outermost;
  if (nested) context->parent = std::exchange(context->outermost->innermost, context.get());
  // Torch swallows what a callback throws, and a trace with a hole in it must not be trusted.
  try {
    tracer->start_operator(*context, event);
  } catch (const std::exception& error) {
    tracer->end_read(*context);
    context->outermost->record.understood = false;
    tracer->object(because("could not be traced at " + facts->name + ": " + error.what(),
                           "Keep that operator outside the wrapped call."));
  }
  return context;
}

void Tracer::on_end(const at::RecordFunction& event, at::ObserverContext* opaque) {
  auto* context = static_cast<Context*>(opaque);
  if (context == nullptr) return;
  const InCallback in_callback;
  Tracer& tracer = *context->tracer;
  if (context->facts == nullptr) {
    --Context::backward_depth;
    if (!tracer.stopped_ && tracer.monitor_ != nullptr) tracer.monitor_->leave_backward();
    return;
  }
  Context::open = context->interrupted;
  if (context->parent != nullptr) context->outermost->innermost = context->parent;
  if (!tracer.stopped_) tracer.end_operator(*context, event);
}

void Tracer::note_backward_node(const at::RecordFunction& event) {
  // A leaf's node has no number, and the root of a pass has one from another count. Both belong
  // with the node before them.
  const bool numbered =
      event.seqNr() >= 0 && !std::string_view(event.name()).ends_with("GraphRoot");
  if (on_backward_node && numbered) on_backward_node(event.seqNr());
  const bool kept = torch::autograd::get_current_graph_task_keep_graph();
  const std::lock_guard lock(mutex_);
  trace_.ran_backward = true;
  if (!numbered) return;
  if (!kept) trace_.spent_nodes.insert(event.seqNr());
  backward_module_ = module_at(trace_.modules, event.seqNr());
}

void Tracer::start_operator(Context& context, const at::RecordFunction& event) {
  const OperatorFacts& facts = *context.facts;
  Instruction& record = context.outermost->record;
  const bool outermost = context.outermost == &context;
  if (outermost) {
    record.name = facts.name;
    record.accesses.reserve(2 * facts.effects.size());
    record.module = module();
    record.region = *region_;
    context.autocasts = at::autocast::is_autocast_enabled(at::kCUDA);
    if (monitor_ != nullptr) context.functions_run = monitor_->functions_run();
    Allocations::take_recent();
  }
  record.understood &= facts.understood;
  context.outermost->foreign |= facts.foreign;
  // NCCL needs all ranks to capture a collective or none, and each decides for itself.
  if (facts.collective && (monitor_ == nullptr || !monitor_->is_only_rank())) {
    object(
        because("runs a collective with other ranks (" + facts.name + ")",
                "Communicate outside the call: wrap the module inside DistributedDataParallel."));
  }
  note_view(context, event);
  if (trace_.casts && !outermost && facts.name == "aten::to") {
    context.subject = arguments_of(facts, event)[0].toTensor();
  }
  record.flops += estimate_flops(facts, arguments_of(facts, event));
  note_transfer(context, event);
  note_arguments(context, event);
  context.outermost->prefilling += facts.prefills ? 1 : 0;
  {
    const std::lock_guard lock(mutex_);
    // Autograd adds gradients in place or not by reference counts, which a capture changes.
    if (outermost && (Context::backward_depth == 0 || !trace_.ran_backward)) {
      uint64_t hash = c10::hash_combine(trace_.fingerprint, facts.hash);
      for (const c10::IValue& value : arguments_of(facts, event))
        hash = fingerprint_of(value, hash);
      trace_.fingerprint = hash;
      trace_.operators.insert(facts.hash);
    }
    note_libraries(facts, arguments_of(facts, event));
  }
  if (probe_ != nullptr) {
    if (outermost || !facts.delegates) record_operands(context, event);
    probe_->before({facts, event, context.record, record, outermost, context.uploads_constant});
  }
  if (context.reads) note_read(context, event);
}

void Tracer::note_births(const Context& context) {
  for (const WeakStorage& storage : context.results) {
    const auto is_its_block = [&](const Access& access) {
      return access.use == Use::Allocate &&
             access.begin == address(storage_data(*storage._unsafe_get_target()));
    };
    if (!storage.expired() && std::ranges::any_of(context.record.accesses, is_its_block)) {
      trace_.births.emplace_back(context.sequence_number, storage);
    }
  }
}

void Tracer::end_operator(Context& context, const at::RecordFunction& event) {
  const OperatorFacts& facts = *context.facts;
  Instruction& record = context.outermost->record;
  const bool outermost = context.outermost == &context;
  context.outermost->prefilling -= facts.prefills ? 1 : 0;
  end_read(context);
  bool result_on_cpu = false;
  bool casts_input = false;
  for (const c10::IValue& value : results_of(facts, event)) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!is_plain(*tensor.unsafeGetTensorImpl())) return;
      result_on_cpu |= tensor.is_cpu();
      casts_input |= context.given_leaf_input && tensor.requires_grad() &&
                     tensor.scalar_type() == at::autocast::get_autocast_dtype(at::kCUDA);
      context.outermost->on_gpu |= tensor.is_cuda();
      if (probe_ != nullptr)
        context.outermost->results.push_back(tensor.storage().getWeakStorageImpl());
      // An `out` argument may have been resized.
      if (facts.mutates) note_tensor(context, tensor, Effect::Overwrites);
      const std::lock_guard lock(mutex_);
      if (tensor.is_cuda() && !trace_.device) trace_.device = tensor.get_device();
      if (tensor.is_cuda()) trace_.rounding = std::max(trace_.rounding, rounding_of(facts, tensor));
      footprint_.made(tensor);
    });
  }
  if (context.subject.defined()) note_cast(context, event);
  if (casts_input && at::autocast::is_autocast_cache_enabled()) {
    object(because("has autocast cast an input that is a leaf, and keep the cast for other uses",
                   "Cast that input before the call, or pass cache_enabled=False to autocast."));
  }
  if (!facts.understood && result_on_cpu) foreign_cpu_data_ = true;
  if (facts.generator_argument >= 0 && result_on_cpu) {
    object(because("draws random numbers on the CPU (" + record.name + ")",
                   "Draw them on the GPU, or outside the call."));
  }
  if (outermost) {
    for (const Extent block : Allocations::take_recent()) {
      record.accesses.push_back({block.begin, block.end, Use::Allocate});
      context.writes |= !facts.only_allocates;
    }
  }
  if (probe_ != nullptr) {
    probe_->after({facts, event, context.record, record, outermost, context.uploads_constant});
    record_results(context, event);
  }
  outermost ? finish_operator(context) : finish_inner(context);
}

/// Autocast's own casts are those made inside an operator, while it is switched off for them.
void Tracer::note_cast(const Context& context, const at::RecordFunction& event) {
  const auto results = results_of(*context.facts, event);
  if (results.empty() || !context.outermost->autocasts ||
      at::autocast::is_autocast_enabled(at::kCUDA) || !is_cached_by_autocast(context.subject)) {
    return;
  }
  const at::Tensor& cast = results[0].toTensor();
  if (!cast.grad_fn() || cast.scalar_type() != at::autocast::get_autocast_dtype(at::kCUDA)) return;
  const std::lock_guard lock(mutex_);
  trace_.casts->share(context.subject, cast);
}

void Tracer::finish_operator(Context& context) {
  Instruction& record = context.record;
  if (context.foreign && probe_ != nullptr && probe_->node_count()) {
    note_addresses(record);
    const bool followed = monitor_ != nullptr && monitor_->functions_run() > context.functions_run;
    if (record.first_node == record.end_node && !followed) object(idle_reason(record.name));
  }
  tidy(record.accesses);
  // Work on the CPU may overlap another thread's on the GPU, whose nodes are not its own.
  if (!context.on_gpu && record.understood) return;
  claim_nodes(record.first_node, context.began);
  const std::lock_guard lock(mutex_);
  note_births(context);
  if (context.writes || !record.understood) ++trace_.launches;
  if (record.first_node < claimed()) {
    record.understood = false;
    record.first_node = claimed();
    record.end_node = std::max(record.end_node, record.first_node);
    record.inner.clear();
  }
  const auto index = static_cast<uint32_t>(trace_.instructions.size());
  buffers_.date(context.began, index, index);
  append(std::move(record));
}

}  // namespace cudagraph_ext::detail
