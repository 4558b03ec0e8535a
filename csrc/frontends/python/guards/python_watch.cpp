#include "python_watch.h"

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/api/module.h>

#include <algorithm>

#include "../../torchscript/script_watch.h"

namespace cudagraph_ext::detail {

Reason to_reason(py::handle fields) {
  const auto text = [&](size_t i) { return fields.cast<py::tuple>()[i].cast<std::string>(); };
  return {text(0), text(1), text(2), text(3)};
}

PythonWatch::PythonWatch(py::object state, std::span<const py::object> arguments,
                         at::TensorList inputs)
    : state_(std::move(state)), snapshot_(state_.attr("guards")) {
  // The snapshot holds an argument's contents, such as a cache's tensors, which must die with it.
  const py::cpp_function let_go([this](py::handle) { snapshot_.let_go(); });
  for (const py::object& argument : arguments) {
    const bool weak = PyType_SUPPORTS_WEAKREFS(Py_TYPE(argument.ptr()));
    arguments_.push_back({argument.ptr(),
                          weak ? owned(PyWeakref_NewRef(argument.ptr(), let_go.ptr())) : argument,
                          weak});
  }
  for (const py::handle guard : state_.attr("guards")) add(guard.cast<py::tuple>());
  std::ranges::sort(tensors_, {}, &WeakTensor::_unsafe_get_target);
  if (compares_objects_ || reads_versions_ || reads_bases_) {
    for (const at::Tensor& input : inputs) inputs_.push_back(facts_of(input));
  }
  state_.attr("let_go")();
}

void PythonWatch::add(const py::tuple& guard) {
  const auto kind = guard[0].cast<GuardKind>();
  if (kind == GuardKind::Tensor)
    tensors_.emplace_back(THPVariable_Unpack(guard[1].ptr()).getIntrusivePtr());
  if (kind == GuardKind::ScriptModule)
    scripts_.push_back(watch_script_module(guard[1].cast<torch::jit::Module>()));
  compares_objects_ |= kind == GuardKind::InputIdentity;
  reads_versions_ |= kind == GuardKind::InputVersion;
  reads_bases_ |= kind == GuardKind::InputBase;
  reads_gradients_ |= kind == GuardKind::Gradients;
  asks_for_gradients_ |= kind == GuardKind::GradientPresence;
}

Match PythonWatch::check(Call& call) {
  const auto with_gil = [&] {
    const Match match = check_python(static_cast<CallWithObjects&>(call));
    if (match != Match::Holds) return match;
    for (const auto& script : scripts_) {
      differing_script_ = script.get();
      if (const Match inside = script->check(call); inside != Match::Holds) return inside;
    }
    return Match::Holds;
  };
  if (PyGILState_Check() != 0) return with_gil();
  const py::gil_scoped_acquire gil;
  return with_gil();
}

bool PythonWatch::holds(const at::Tensor& tensor) const {
  return std::ranges::binary_search(tensors_, tensor.unsafeGetTensorImpl(), {},
                                    &WeakTensor::_unsafe_get_target);
}

PythonWatch::InputFacts PythonWatch::facts_of(const at::Tensor& input) const {
  return {compares_objects_ && holds(input),
          reads_versions_ ? version_of(*input.unsafeGetTensorImpl()) : 0,
          reads_bases_ && input.is_view()};
}

std::optional<Reason> PythonWatch::objection_to_copies(at::TensorList inputs) {
  for (const at::Tensor& input : inputs) {
    const InputFacts facts = facts_of(input);
    if (facts.held) {
      return because("is given a tensor that it also holds, and may ask whether they are one",
                     "Pass a clone, or use the tensor through one name only.");
    }
    if (facts.is_view) {
      return because("may look at the _base of an input that is a view", "Pass a clone.");
    }
  }
  return std::nullopt;
}

bool PythonWatch::covers(PyObject* object) const {
  return THPVariable_Check(object) ? holds(THPVariable_Unpack(object)) : snapshot_.covers(object);
}

std::vector<NamedWord> PythonWatch::words(const py::list& constants) const {
  std::vector<NamedWord> found;
  for (const py::handle item : state_.attr("words")(constants)) {
    const auto fields = item.cast<py::tuple>();
    found.push_back({fields[0].cast<uintptr_t>(), fields[1].cast<std::string>()});
  }
  return found;
}

Match PythonWatch::check_python(const CallWithObjects& call) {
  differing_script_ = nullptr;
  argument_differs_ = true;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (arguments_[i].dead()) return Match::Gone;
    if (arguments_[i].address != call.objects[i].ptr()) return Match::Differs;
  }
  // A kept call has no inputs.
  for (size_t i = 0; i < std::min(inputs_.size(), call.inputs.size()); ++i) {
    if (facts_of(call.inputs[i]) != inputs_[i]) return Match::Differs;
  }
  argument_differs_ = false;
  return snapshot_.check();
}

Reason PythonWatch::difference() {
  const py::gil_scoped_acquire gil;
  if (differing_script_ != nullptr) return differing_script_->difference();
  if (argument_differs_) return {"", "an object among its arguments", "", ""};
  return to_reason(state_.attr("describe")(*snapshot_.difference()));
}

std::vector<at::Tensor> PythonWatch::tensors() {
  std::vector<at::Tensor> alive;
  for (const WeakTensor& weak : tensors_) {
    if (at::Tensor tensor(weak.lock()); tensor.defined()) alive.push_back(std::move(tensor));
  }
  for (const auto& script : scripts_)
    std::ranges::move(script->tensors(), std::back_inserter(alive));
  return alive;
}

std::optional<Reason> PythonWatch::objection() {
  const py::gil_scoped_acquire gil;
  const py::object fields = state_.attr("objection");
  if (!fields.is_none()) return to_reason(fields);
  for (const auto& script : scripts_) {
    if (auto reason = script->objection()) return reason;
  }
  return std::nullopt;
}

bool PythonWatch::warming_up() {
  const py::gil_scoped_acquire gil;
  return state_.attr("warming_up")().cast<bool>();
}

bool PythonWatch::expired() {
  const py::gil_scoped_acquire gil;
  return std::ranges::any_of(arguments_, &Argument::dead) || snapshot_.check() == Match::Gone;
}

bool PythonWatch::is_current() {
  const py::gil_scoped_acquire gil;
  return !snapshot_.has_new_cache_entries() && state_.attr("is_current")().cast<bool>();
}

int PythonWatch::traverse(visitproc visit, void* arg) const {
  Py_VISIT(state_.ptr());
  for (const Argument& argument : arguments_) Py_VISIT(argument.reference.ptr());
  return snapshot_.traverse(visit, arg);
}

}  // namespace cudagraph_ext::detail
