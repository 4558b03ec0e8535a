#include "skipping.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "../../compat/versions.h"
#include "../../graph/spelling.h"
#include "../../trace/regions.h"
#include "skipper.h"

namespace cudagraph_ext::detail {
namespace {

[[noreturn]] void refuse(const WrapperRules& rules, const Toggle& toggle) {
  throw GraphError(wrapper_called(rules.name()) +
                   ": this call has no graph, and only a graph can follow the toggle on " +
                   printable(toggle.selector->str()) +
                   ". Enable those nodes until the call has been captured, or select whole " +
                   "forward operators by op, module or region.");
}

struct InModule : Monitor {
  explicit InModule(std::string name) : name(std::move(name)) {}
  std::string module() override { return name; }
  std::string name;
};

void note_completion(Call& call, const Skipper& skipper) {
  for (const Toggle& toggle : *call.toggles) {
    if (call.rules->prove(toggle, skipper.has_matched(toggle)) && !toggle.enabled) {
      call.frontend.warn(wrapper_called(call.rules->name()) + " has disabled " +
                         printable(toggle.selector->str()) +
                         ", and nothing in its calls matches that so far.");
    }
  }
}

}  // namespace

void run_eagerly(Call& call, c10::function_ref<void()> work, EffectMonitor* monitor) {
  if (!call.toggles) return work();
  for (const Toggle& toggle : *call.toggles) {
    if (toggle.needs_graph) refuse(*call.rules, toggle);
  }
  if (c10::GradMode::is_enabled()) require_no_backward_toggle(*call.rules);
  std::unique_ptr<EffectMonitor> own = monitor == nullptr ? call.make_name_monitor() : nullptr;
  const bool outermost = Skipper::current() == nullptr;
  const bool is_segment = skipping_rules() == call.rules;
  const auto skipper = std::make_shared<Skipper>(call, own ? *own : *monitor);
  Skipper::Shared& shared = skipper->shared();
  const auto proven = [&](const Toggle& toggle) { return call.rules->is_proven(toggle); };
  if (outermost && !std::ranges::all_of(*call.toggles, proven)) shared.undo.emplace();
  try {
    const c10::DebugInfoGuard current(compat::skipping_kind(), skipper);
    const c10::impl::IncludeDispatchKeyGuard key(kSkippingKey);
    work();
    own.reset();
    if (outermost) skipper->require_present(call.peek_result(), "the call's result");
  } catch (const std::exception&) {
    if (shared.failure.empty() || !outermost) throw;
  }
  // On its way out an error may have changed its class, or been swallowed.
  if (outermost && !shared.failure.empty()) {
    if (shared.undo) shared.undo->restore();
    throw GraphError(wrapper_called(call.rules->name()) + ": " + printable(shared.failure));
  }
  if (is_segment) {
    for (const Toggle& toggle : *call.toggles) {
      if (skipper->has_matched(toggle)) call.rules->prove(toggle, true);
    }
  } else {
    note_completion(call, *skipper);
  }
}

void run_call_step(Call& call, const std::string& module, const std::string& region,
                   c10::function_ref<void()> work) {
  const size_t outer = current_region().size();
  if (region.size() > outer) begin_region(region.substr(outer == 0 ? 0 : outer + 1));
  const auto restore = c10::make_scope_exit([&, toggles = call.toggles] {
    call.toggles = toggles;
    if (region.size() > outer) end_region();
  });
  if (!call.toggles) return work();
  auto by_name = std::make_shared<Toggles>(*call.toggles);
  std::erase_if(*by_name, [](const Toggle& it) { return it.selector->identity.has_value(); });
  call.toggles = std::move(by_name);
  const auto sees_launches_and_optimizers = call.make_name_monitor();
  InModule monitor(module);
  const c10::DebugInfoGuard current(compat::skipping_kind(),
                                    std::make_shared<Skipper>(call, monitor));
  const c10::impl::IncludeDispatchKeyGuard key(kSkippingKey);
  work();
}

void require_no_backward_toggle(const WrapperRules& rules) {
  const auto toggles = rules.toggles();
  for (const Toggle& toggle : toggles ? *toggles : Toggles()) {
    if (toggle.in_backward && !toggle.enabled) refuse(rules, toggle);
  }
}

const WrapperRules* skipping_rules() {
  const Skipper* skipper = Skipper::current();
  return skipper == nullptr ? nullptr : skipper->rules();
}

bool skips_everything() {
  Skipper* skipper = Skipper::current();
  return skipper != nullptr && skipper->skips_everything();
}

void require_enabled_launch() {
  if (Skipper* skipper = Skipper::current()) skipper->require_enabled_launch();
}

SkippingPause::SkippingPause(at::TensorList inputs) {
  Skipper* skipper = Skipper::current();
  if (skipper == nullptr) return;
  skipper->require_present(inputs, "a graph");
  hidden_.emplace(compat::skipping_kind(), std::make_shared<Skipper>());
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys_.emplace(keys.included_.remove(kSkippingKey), keys.excluded_);
}

}  // namespace cudagraph_ext::detail
