#include "wrapper.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "../graph/options.h"
#include "../trace/regions.h"
#include "dispatch.h"
#include "modes.h"
#include "toggles/skipping.h"

namespace cudagraph_ext {

void GraphedOptions::validate() const {
  const auto require = [](const char* name, int64_t value, int64_t least) {
    if (value >= least) return;
    throw std::invalid_argument(c10::str(name, " must be at least ", least, ", not ", value, "."));
  };
  require("warmup", warmup, 1);
  require("max_graphs", max_graphs.value_or(1), 1);
  require("max_memory", max_memory.value_or(0), 0);
  for (const Pad& one : pad) one.validate();
}

namespace detail {
namespace {

constexpr const char* kNestedNote = "It stepped aside inside another wrapper or a capture.";

/// Whether the innermost wrapped call on this thread has launched a graph.
thread_local bool launched = false;

bool has_tangent(const at::Tensor& tensor) {
  const auto* meta =
      static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  return meta != nullptr && meta->fw_grad_ && !meta->fw_grad_->empty();
}

/// Why this call must be left to whatever else is going on, if it must.
const char* why_aside(const Call& call, bool is_segment) {
  if (call.aside != nullptr) return call.aside;
  if (!current_options().enable_cuda_graphs) return "It stepped aside: enable_cuda_graphs is off.";
  const WrapperRules* skipping = skipping_rules();
  if (Tracer::current() != nullptr ||
      (skipping != nullptr && (skipping != call.rules || !is_segment))) {
    return kNestedNote;
  }
  constexpr c10::DispatchKeySet kTransforms{c10::DispatchKey::Python, c10::DispatchKey::PreDispatch,
                                            c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                            c10::DispatchKey::Functionalize,
                                            c10::DispatchKey::Tracer};
  if (c10::impl::tls_local_dispatch_key_set().included_.has_any(kTransforms) ||
      std::ranges::any_of(call.inputs, has_tangent)) {
    return kTransformNote;
  }
  if (c10::GradMode::is_enabled() && (at::SavedTensorDefaultHooks::get_hooks().has_value() ||
                                      torch::autograd::AnomalyMode::is_enabled())) {
    return "It stepped aside under checkpointing, saved-tensor hooks or anomaly detection.";
  }
  if (!std::ranges::all_of(call.inputs, is_replayable)) {
    return "It stepped aside for a sparse, nested, conjugated or subclassed input.";
  }
  if (!c10::cuda::CUDACachingAllocator::get()->initialized()) {
    return kNoGpuNote;
  }
  return nullptr;
}

}  // namespace

Wrapper::Wrapper(GraphedOptions options, std::string origin)
    : origin_(std::move(origin)),
      context_(std::make_shared<WrapperContext>(std::move(options))),
      root_(std::make_shared<CallCache>("", false)) {
  context_->options.validate();
}

// A backward pass that outlives the wrapper must not start a capture.
Wrapper::~Wrapper() { freeze(); }

void Wrapper::call(Call& call) {
  context_->calls.fetch_add(1, std::memory_order_relaxed);
  const bool outer = std::exchange(launched, false);
  const auto count = c10::make_scope_exit([&] {
    if (std::exchange(launched, outer)) replays_.fetch_add(1, std::memory_order_relaxed);
  });
  call_segment(*root_, call);
}

void Wrapper::call_segment(CallCache& cache, Call& call) {
  const Stopwatch stopwatch;
  const Spent spent = serve(cache, call);
  const int64_t time = stopwatch.own_nanoseconds();
  if (spent.gpu_time) {
    context_->time.in_graphs += std::max(time, *spent.gpu_time);
  } else {
    context_->time.eager += time;
    if (spent.cause) context_->diagnostics.charge(*spent.cause, time);
  }
}

Wrapper::Spent Wrapper::serve(CallCache& cache, Call& call) {
  call.rules = context_->rules.get();
  call.eager_time = &context_->time.eager;
  call.toggles = call.rules->toggles();
  Modes::current().add_to(call.signature);
  call.signature.add(current_region());  // Its nodes have that name.
  const bool has_pads = !cache.segment && !context_->options.pad.empty();
  const bool may_pad = has_pads && !call.refusal && call.aside == nullptr &&
                       std::ranges::all_of(call.inputs, is_replayable);
  std::optional<Padding> padding = may_pad ? context_->padder.plan(call) : std::nullopt;
  const char* aside = why_aside(call, cache.segment);
  if (aside == nullptr && may_use_gpu(call)) {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    call.signature.add(stream.device_index());
    if (is_capturing(stream)) {
      aside = kNestedNote;
    } else if (is_green(stream)) {
      // A graph's kernels run in the context in which they were captured.
      aside = "It stepped aside on the stream of a green context.";
    }
  }
  if (aside != nullptr) [[unlikely]] {
    if (cache.segment) {
      call.run();
      return {};
    }
    context_->diagnostics.note(aside);
    if (Tracer* tracer = Tracer::current()) tracer->note_inner_toggles(call.rules->toggled());
    run_eagerly(call);
    return {};
  }
  if (call.refusal) [[unlikely]] {
    call.refusal->module = cache.module;
    context_->explain(call, *call.refusal);
    context_->diagnostics.raise_if_strict(*call.refusal);
    Dispatch(context_, cache, call).run_segments();
    return {.cause = std::make_shared<const Reason>(*call.refusal)};
  }
  if (padding) {
    Signature padded = call.signature;
    padding->add_to(padded);
    context_->padder.is_excluded(padded) ? padding.reset() : std::swap(call.signature, padded);
  }
  if (!padding) call.signature.add_tensors(call.inputs);
  Dispatch dispatch(context_, cache, call, padding ? &*padding : nullptr);
  dispatch.run();
  if (dispatch.replayed()) {
    launched = true;
    cache.replays.fetch_add(1, std::memory_order_relaxed);
  }
  return {dispatch.gpu_time(), dispatch.cause()};
}

std::shared_ptr<CallCache> Wrapper::add_segment(std::string module) {
  auto cache = std::make_shared<CallCache>(std::move(module), true);
  const std::lock_guard lock(mutex_);
  std::erase_if(segments_, [](const auto& weak) { return weak.expired(); });
  segments_.push_back(cache);
  return cache;
}

bool Wrapper::is_worth_intercepting(CallCache& segment) {
  const event::Offered offer{context_->calls};
  const std::lock_guard lock(segment.mutex);
  return segment.advance(context_->limits(true), nullptr, nullptr, offer) == Action::Intercept;
}

std::vector<std::shared_ptr<CallCache>> Wrapper::caches() const {
  std::vector<std::shared_ptr<CallCache>> caches{root_};
  const std::lock_guard lock(mutex_);
  for (const auto& weak : segments_) {
    if (auto cache = weak.lock()) caches.push_back(std::move(cache));
  }
  return caches;
}

std::vector<std::shared_ptr<Graph>> Wrapper::graphs() const {
  std::vector<std::shared_ptr<Graph>> graphs;
  for (auto& [_, graph] : context_->memory.graphs()) graphs.push_back(std::move(graph));
  return graphs;
}

Report Wrapper::explain() const {
  Report report;
  report.seconds_in_graphs = seconds(context_->time.in_graphs);
  report.seconds = report.seconds_in_graphs + seconds(context_->time.eager);
  report.memory_bytes = context_->memory.bytes();
  context_->diagnostics.fill(report);
  report.name = context_->name;
  report.calls = context_->calls;
  report.replays = replays_;
  const auto graphs = context_->memory.graphs();
  std::optional<Reason> complaint;
  for (const auto& cache : caches()) {
    if (!complaint && !context_->frozen) {
      const std::lock_guard lock(cache->mutex);
      complaint = cache->complaint();
    }
    const int64_t count =
        std::ranges::count(graphs, cache->module, [](auto& g) { return g.first; });
    if (count > 0 && cache->replays > 0)
      report.segments.push_back({cache->module, count, cache->replays});
  }
  for (const auto& [_, graph] : graphs) {
    const GraphStatistics statistics = graph->statistics();
    report.node_count += statistics.node_count;
    report.launched_node_count += statistics.launched_node_count;
  }
  if (complaint) {
    // Calls that have no graph, and no reason of their own, are those of too many shapes.
    complaint->seconds = report.seconds - report.seconds_in_graphs;
    for (const Reason& other : report.reasons) complaint->seconds -= other.seconds;
    report.reasons.push_back(*std::move(complaint));
  }
  for (Reason& reason : report.reasons) {
    if (reason.location.empty()) reason.location = origin_;
  }
  std::ranges::stable_sort(report.reasons, std::greater(), &Reason::seconds);
  std::ranges::move(context_->rules->fusion_notes(), std::back_inserter(report.notes));
  if (report.calls == 0) report.notes.emplace_back("It was never called.");
  if (context_->frozen) report.notes.emplace_back("It is frozen, and captures nothing new.");
  return report;
}

const WrapperRules& Wrapper::rules() const { return *context_->rules; }

void Wrapper::freeze() { context_->frozen = true; }

void Wrapper::settle() { context_->rules->settle(); }

void Wrapper::reset() {
  for (const auto& cache : caches()) {
    Dropped dropped;
    const std::lock_guard lock(cache->mutex);
    cache->clear(dropped);
  }
  context_->frozen = false;
  context_->memory.clear();
  context_->padder.clear();
  context_->diagnostics.clear();
}

const GraphedOptions& Wrapper::options() const { return context_->options; }
int64_t Wrapper::calls() const { return context_->calls; }
bool Wrapper::toggled() const { return *context_->rules->toggled(); }

}  // namespace detail
}  // namespace cudagraph_ext
