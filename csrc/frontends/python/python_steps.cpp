// The call steps and passed reads of a Python call.

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "../../trace/tracer.h"
#include "../../wrapper/steps/call_step.h"
#include "python_call.h"
#include "python_monitor.h"

namespace cudagraph_ext::detail {
namespace {

/// `values` holds a function, its arguments and its keywords.
py::object apply_values(const py::tuple& values) {
  return owned(PyObject_Call(values[0].ptr(), values[1].ptr(), values[2].ptr()));
}

py::handle present_frame() { return reinterpret_cast<PyObject*>(PyEval_GetFrame()); }

Result take_step_result(const std::shared_ptr<Held::Set>& held, py::handle returned) {
  const auto shape = Held::make<Outline>(held);
  Tensors tensors;
  Objects none;
  Flattener flattener(tensors, none, [](PyObject*) { return false; });
  flattener.outline = shape.get();
  flattener.add(returned.ptr());
  // Strings are there as keys and names.
  if (std::ranges::any_of(shape->items, [&](const Outline::Item& item) {
        return item.kind == Outline::Kind::Constant && !item.object.is_none() &&
               (!PyUnicode_Check(item.object.ptr()) || tensors.empty());
      })) {
    throw Refusal{because("has a call step that returns other than tensors or None",
                          "Have that function return a tensor, or nothing.")};
  }
  return {shape, std::move(tensors)};
}

}  // namespace

class PythonMonitor::Step final : public Invocation {
 public:
  Step(PythonMonitor& monitor, py::tuple values)
      : monitor_(monitor),
        given_(std::move(values)),
        values_(monitor.found_->frames.attr("with_reads")(present_frame(), given_,
                                                          monitor.found_->passed_reads)) {}

  Result take_apart(Watch& watch) override {
    if (monitor_.ask_frames("catches_errors").cast<bool>()) {
      throw Refusal{step_reason("has a call step in a function with a `try`")};
    }
    const auto shape = Held::make<Outline>(monitor_.call_->held());
    Tensors tensors;
    Flattener flattener(tensors, monitor_.call_->objects, [&](PyObject* it) {
      return it == values_[0].ptr() || static_cast<PythonWatch&>(watch).covers(it);
    });
    Containers containers;
    flattener.outline = shape.get();
    flattener.containers = &containers;
    try {
      for (const py::handle value : values_) flattener.add(value.ptr());
    } catch (const Refusal&) {
      throw Refusal{step_reason("gives a call step a new object that cannot be made again")};
    }
    for (const auto& own : monitor_.call_->argument_containers()) {
      if (std::ranges::any_of(containers, [&](auto& it) { return it.second.is(own.second); })) {
        throw Refusal{because("gives a call step a container that it was given or stores",
                              "Pass the tensors in it.")};
      }
    }
    return {shape, std::move(tensors)};
  }

  void run() override { returned = apply_values(given_); }
  Result result() override { return take_step_result(monitor_.call_->held(), returned); }
  void set_result(const ResultShape& shape, at::TensorList tensors) override {
    returned = static_cast<const Outline&>(shape).build(tensors, {})[0];
  }

  py::object returned;

 private:
  PythonMonitor& monitor_;
  py::tuple given_;
  py::tuple values_;  ///< With the tensors from which numbers among them were read.
};

bool PythonMonitor::is_at_top() const {
  return judges_ && std::this_thread::get_id() == origin_ && !in_machinery() &&
         !Tracer::in_operator() && torch::autograd::get_current_graph_task_id() < 0;
}

py::object PythonMonitor::ask_frames(const char* question) const {
  const py::handle base = base_ == nullptr ? Py_None : reinterpret_cast<PyObject*>(base_);
  return found_->frames.attr(question)(present_frame(), base);
}

py::object PythonMonitor::call_step(const py::tuple& values) {
  PythonMonitor* monitor = current();
  if (monitor == nullptr || !monitor->is_at_top()) return apply_values(values);
  monitor->in_step_ = true;
  const auto end = c10::make_scope_exit([&] { monitor->in_step_ = false; });
  Step step(*monitor, values);
  monitor->on_call_step ? monitor->on_call_step(step) : step.run();
  return step.returned;
}

void PythonMonitor::note_read(PyObject* subject) {
  if (!on_passed_read || !is_at_top() || subject == nullptr || !THPVariable_CheckExact(subject) ||
      std::ranges::count(scopes_, Role::CompiledCall, &Scope::role) > 0) {
    return;
  }
  const at::Tensor& tensor = THPVariable_Unpack(subject);
  if (!tensor.is_cuda() || !is_replayable(tensor) || tensor.numel() != 1) return;
  in_step_ = true;
  const auto end = c10::make_scope_exit([&] { in_step_ = false; });
  const py::object place = ask_frames("place_in_result");
  if (!place.is_none()) {
    on_passed_read(tensor, place.cast<ResultPlace>());
    return;
  }
  const py::object argument = found_->frames.attr("argument_of_step")(present_frame());
  if (!argument.is_none()) {
    at::Tensor value;
    unlocked([&] { value = tensor.detach().clone(); });
    if (!on_passed_read(tensor, std::nullopt)) return;
    found_->passed_reads.append(py::make_tuple(argument, owned(THPVariable_Wrap(value))));
    return;
  }
  const py::object uses = found_->ranges.attr("uses_of_call")(
      present_frame(), found_->info.attr("knowledge").attr("may_assign"));
  if (!uses.is_none()) found_->uses_of_read = uses;
}

std::optional<std::pair<double, double>> PythonMonitor::range_of_read(double value, bool whole) {
  const py::gil_scoped_acquire gil;
  const py::object uses = std::exchange(found_->uses_of_read, {});
  if (!uses) return std::nullopt;
  in_step_ = true;
  const auto end = c10::make_scope_exit([&] { in_step_ = false; });
  try {
    return found_->ranges.attr("range_around")(uses, value, whole)
        .cast<std::optional<std::pair<double, double>>>();
  } catch (const py::error_already_set&) {
    return std::nullopt;  // Torch would swallow it, and with it the end of the operator.
  }
}

Result LiveCall::invoke(const ResultShape& function, at::TensorList tensors) {
  Containers made;
  const py::tuple values = static_cast<const Outline&>(function).build(tensors, objects, &made);
  // The keywords are one, of which the function gets a copy.
  static const py::handle contents_of = package_name("_copies", "contents_of");
  static const py::handle hold = package_name("_copies", "still_hold");
  const py::object before = made.size() > 1 ? contents_of(made) : py::object();
  const py::object returned = apply_values(values);
  if (before && !hold(before).cast<bool>()) {
    throw Refusal{step_reason("has a call step that changes a container of the call's")};
  }
  return take_step_result(held(), returned);
}

void LiveCall::return_read(const ResultPlace& place, const at::Tensor& tensor) {
  const py::object replaced =
      owned_name("_guards.containers", "with_read")(result, place, owned(THPVariable_Wrap(tensor)));
  if (replaced.is_none()) {
    throw Refusal{because("reads a value from the GPU (aten::item)", "Return the tensor.")};
  }
  result = replaced;
}

}  // namespace cudagraph_ext::detail
