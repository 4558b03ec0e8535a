// The parts of a wrapped call that decide things, one at a time and with no GPU, so that tests
// can check the decisions on any machine.

#include <pybind11/stl.h>

#include "../../trace/tracing.h"
#include "../../wrapper/extension_audit.h"
#include "../../wrapper/modes.h"
#include "python_call.h"

namespace cudagraph_ext::detail {
namespace {

/// Runs `use` on the call that `callee(*values)` would make.
auto with_call(const py::handle callee, const py::tuple& values, auto use) {
  LiveCall call(to_callee(callee), {PySequence_Fast_ITEMS(values.ptr()), values.size()}, nullptr);
  if (call.refusal) throw py::value_error(call.refusal->cause);
  return use(call);
}

uint64_t signature(py::handle callee, const py::tuple& values) {
  return with_call(callee, values, [](LiveCall& call) {
    call.signature.add_tensors(call.inputs);
    Modes::current().add_to(call.signature);
    return call.signature.hash();
  });
}

/// Makes the call. Returns its fingerprint, the cause of any objection, and its rebuilt result.
py::tuple trace(py::handle callee, const py::tuple& values) {
  return with_call(callee, values, [](LiveCall& call) {
    const auto monitor = call.make_monitor();
    Tracing tracing(monitor.get());
    tracing->footprint().declare_inputs(call.inputs);
    monitor->on_objection = [&](Reason reason) { tracing->object(std::move(reason)); };
    call.run_with(call.inputs);
    monitor->finish();
    tracing.stop();
    const auto watch = call.watch();
    auto objection = watch->objection() ? watch->objection() : tracing->trace().objection;
    if (!objection) objection = watch->objection_to_copies(call.inputs);
    if (!objection) objection = audit_extensions(call, *watch, tracing->trace());
    try {
      const Result result = call.take_result(*watch);
      call.set_result(*result.shape, result.tensors);
    } catch (const Refusal& refusal) {
      objection = refusal.reason;
    }
    return py::make_tuple(tracing->trace().fingerprint, objection ? objection->cause : "",
                          call.result);
  });
}

/// Makes the call as it would be observed. Returns whether that has shown new stores.
bool learn_stores(py::handle callee, const py::tuple& values) {
  return with_call(callee, values, [](LiveCall& call) {
    const auto before = call.watch();
    call.run();
    return call.learn_stores(*before);
  });
}

/// Runs the target on copies, and makes the changes and the result from what is left of that.
py::object store(py::handle callee, const py::tuple& values) {
  return with_call(callee, values, [](LiveCall& call) {
    const auto watch = call.watch();
    call.run_with(call.inputs);
    if (watch->check(call) != Match::Holds) throw py::value_error(watch->difference().cause);
    if (call.changed_arguments() && !call.can_store(*watch)) throw py::value_error("no store");
    const Result result = call.take_result(*watch);
    call.set_result(*result.shape, result.tensors);
    return call.result;
  });
}

/// Makes the call. Returns whether a graph could hold what it uploads.
bool is_self_contained(py::handle callee, const py::tuple& values) {
  return with_call(callee, values, [](LiveCall& call) {
    const auto monitor = call.make_monitor();
    call.run();
    monitor->finish();
    return monitor->is_self_contained();
  });
}

std::shared_ptr<Watch> watch(py::handle callee, const py::tuple& values) {
  return with_call(callee, values, [](LiveCall& call) { return call.watch(); });
}

/// The name of what has changed, or None.
std::optional<std::string> difference(Watch& watch, py::handle callee, const py::tuple& values) {
  const Match match = with_call(callee, values, [&](LiveCall& call) { return watch.check(call); });
  return match == Match::Holds ? std::nullopt : std::optional(watch.difference().cause);
}

}  // namespace

void bind_dry_run(py::module_& parent) {
  py::module_ module = parent.def_submodule("_dry_run");
  py::class_<Watch, std::shared_ptr<Watch>>(module, "Watch").def("difference", difference);
  module.def("signature", signature).def("trace", trace).def("watch", watch);
  module.def("is_self_contained", is_self_contained);
  module.def("learn_stores", learn_stores).def("store", store);
}

}  // namespace cudagraph_ext::detail
