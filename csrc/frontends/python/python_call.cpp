#include "python_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <unordered_set>

#include "python_monitor.h"

namespace cudagraph_ext::detail {
namespace {

/// A call's arguments without their tensors, for a backward pass to come back to. It does not keep
/// the wrapper alive, since the wrapper owns it.
class KeptCall final : public PythonCall, public Held {
 public:
  KeptCall(Callee& callee, std::shared_ptr<Outline> outline, const LiveCall& call,
           py::object keywords, py::object stores)
      : callee_(py::handle(&callee.ob_base)), outline_(std::move(outline)) {
    objects = call.objects;
    shares_state = call.shares_state;
    keywords_ = std::move(keywords);
    stores_ = std::move(stores);
  }

  void run() override { throw std::logic_error("a kept call has no tensors of its own"); }
  void set_result(const ResultShape&, at::TensorList) override { run(); }

  int traverse(visitproc visit, void* arg) const override {
    for (const py::object& object : objects) Py_VISIT(object.ptr());
    Py_VISIT(stores_.ptr());
    return 0;
  }

 private:
  const Callee::Fields& callee() override {
    const py::object alive = callee_();
    if (alive.is_none()) {
      throw GraphError(
          "cannot run the forward call again for create_graph=True: its wrapper has "
          "been deleted. Keep the wrapper until the backward pass is done.");
    }
    return *reinterpret_cast<Callee*>(alive.ptr())->fields;
  }
  const Outline& outline() override { return *outline_; }

  py::weakref callee_;
  std::shared_ptr<Outline> outline_;
};

/// The plain values in it, and the classes of its containers.
py::list constants_of(const Outline& outline) {
  py::list constants;
  for (const Outline::Item& item : outline.items) {
    if (item.object) constants.append(item.object);
  }
  return constants;
}

}  // namespace

void PythonCall::run_on(py::handle function, std::span<PyObject* const> values) {
  const size_t named = keywords_ ? PyTuple_GET_SIZE(keywords_.ptr()) : 0;
  given_ = values;
  changed_ = false;
  result = owned(
      PyObject_Vectorcall(function.ptr(), values.data(), values.size() - named, keywords_.ptr()));
}

void PythonCall::run_with(at::TensorList tensors) {
  const py::gil_scoped_acquire gil;
  rebuilt_ = outline().build(tensors, objects, &copies_);
  given_tensors_.assign(tensors.begin(), tensors.end());
  references_ = count_references();
  const std::span<PyObject* const> values(PySequence_Fast_ITEMS(rebuilt_.ptr()),
                                          PyTuple_GET_SIZE(rebuilt_.ptr()));
  const py::object target = callee().target;
  if (!stores_) return run_on(target, values);
  const Places places(stores(kPlaces));
  given_state_ = borrowed(values.back());
  const auto swap_back = [&] {
    places.read(given_state_);
    places.restore();
  };
  places.write(given_state_);
  try {
    run_on(target, values.first(values.size() - 1));
  } catch (...) {
    swap_back();
    throw;
  }
  swap_back();
}

void PythonCall::flatten_arguments(Flattener& flattener, std::span<PyObject* const> values,
                                   py::handle state) const {
  if (stores_) flattener.opened_types = stores(kOpenedTypes);
  for (PyObject* value : values) flattener.add(value);
  if (state) flattener.add(state.ptr());
}

Py_ssize_t PythonCall::count_references() const {
  Py_ssize_t count = 0;
  for (const auto& [_, copy] : copies_) count += Py_REFCNT(copy.ptr());
  for (const at::Tensor& tensor : given_tensors_) {
    count += Py_REFCNT(owned(THPVariable_Wrap(tensor)).ptr());
  }
  return count;
}

void PythonCall::forget_copies() {
  rebuilt_ = py::object();
  given_tensors_.clear();
  copies_.clear();
  given_ = values_;
  changed_ = false;
  given_state_ = py::object();
  tensors_after_.clear();
}

bool PythonCall::changed_arguments() {
  py::object state = given_state_;
  if (stores_ && !rebuilt_) places_.read(state = py::dict());
  Tensors tensors;
  Signature now;
  Objects found;
  Flattener flattener(tensors, now, found);
  try {
    flatten_arguments(flattener, given_, state);
    storable_ = !flattener.found_subclass;
  } catch (const Refusal&) {
    storable_ = false;
  }
  arguments_after = now.hash();
  changed_ =
      !storable_ || now.hash() != given_hash_ ||
      !std::ranges::equal(tensors, rebuilt_ ? given_tensors_ : inputs, &at::Tensor::is_same) ||
      !std::ranges::equal(found, objects, [](auto& a, auto& b) { return a.is(b); });
  if (stores_ && !rebuilt_) tensors_after_ = std::move(tensors);
  return changed_;
}

Tensors PythonCall::flatten_result(Watch& watch, Outline* shape) {
  Tensors tensors;
  Flattener flattener(tensors, objects,
                      [&](PyObject* it) { return static_cast<PythonWatch&>(watch).covers(it); });
  flattener.outline = shape;
  for (const auto& [place, it] : rebuilt_ ? copies_ : argument_containers()) {
    flattener.given[it.ptr()] = place;
  }
  flattener.add(result.ptr());
  // After an eager run it is not known what has changed, but all that may have.
  if (stores_ && changed_ && !rebuilt_) tensors.append(tensors_after_);
  const py::object changes = stores_ && changed_ && rebuilt_ ? stored() : py::object();
  if (changes) flattener.add(changes.ptr());
  return tensors;
}

Tensors PythonCall::result_tensors(Watch& watch) { return flatten_result(watch, nullptr); }

Result PythonCall::take_result(Watch& watch) {
  const py::gil_scoped_acquire gil;
  const auto shape = Held::make<Outline>(callee().held);
  Tensors tensors = flatten_result(watch, shape.get());
  result = py::object();
  forget_copies();
  return {shape, std::move(tensors)};
}

std::shared_ptr<Watch> PythonCall::watch() {
  const py::gil_scoped_acquire gil;
  // The walk makes many small objects and no garbage, and the collector would take most of its
  // time.
  const auto resume = c10::make_scope_exit([was_on = PyGC_Disable() != 0] {
    if (was_on) PyGC_Enable();
  });
  py::list arguments;
  for (const py::object& object : objects) arguments.append(object);
  // A backward pass finds the places as they are, so for a kept call they are watched.
  return Held::make<PythonWatch>(callee().held,
                                 callee().info.attr("state")(arguments, constants_of(outline()),
                                                             has_stores ? stores_ : py::none()),
                                 objects, inputs);
}

std::vector<NamedWord> PythonCall::words(Watch& watch) {
  const py::gil_scoped_acquire gil;
  return static_cast<PythonWatch&>(watch).words(constants_of(outline()));
}

std::unique_ptr<EffectMonitor> PythonCall::make_monitor() {
  const py::gil_scoped_acquire gil;
  return std::make_unique<PythonMonitor>(callee().info, this);
}

std::unique_ptr<EffectMonitor> PythonCall::make_name_monitor() {
  const py::gil_scoped_acquire gil;
  return std::make_unique<PythonMonitor>(callee().info, nullptr);
}

Tensors PythonCall::peek_result() {
  const py::gil_scoped_acquire gil;
  Tensors tensors;
  Signature unused;
  Objects others;
  try {
    Flattener(tensors, unused, others).add(result.ptr());
  } catch (const Refusal&) {  // It is too large to search further.
  }
  return tensors;
}

LiveCall::LiveCall(Callee& callee, std::span<PyObject* const> values, PyObject* keywords)
    : callee_(callee) {
  keywords_ = borrowed(keywords);
  given_ = values_ = values;
  Flattener flattener(inputs, signature, objects);
  if (callee.fields->stores) {
    take_stores();
  }
  if (stores_) flattener.containers = &containers_;
  try {
    flatten_arguments(flattener, values, state_);
    given_hash_ = signature.hash();
    if (keywords != nullptr) flattener.add(keywords);
  } catch (Refusal& failure) {
    refusal = std::move(failure.reason);
  }
  signature.add(static_cast<int64_t>(address(&callee)));
  if (stores_) {
    std::unordered_set<PyObject*> distinct;
    for (const auto& [_, it] : containers_) has_twins_ |= !distinct.insert(it.ptr()).second;
    signature.add(2 * PyLong_AsLong(stores(kNumber)) + (has_twins_ ? 1 : 0));
  }
  if (flattener.found_subclass)
    aside = "It stepped aside for an input of a tensor subclass, or with attributes of its own.";
  if (at::impl::torch_function_mode_enabled()) add_function_modes();
  if (shares_state) begin_sharing();
}

/// `torch.set_default_device` is a mode too, and the only one whose effect is known.
void LiveCall::add_function_modes() {
  for (int64_t i = 0; i < at::impl::PythonTorchFunctionTLS::stack_len(); ++i) {
    const py::handle mode =
        at::impl::PythonTorchFunctionTLS::get_stack_at(i)->ptr(getPyInterpreter());
    if (std::string_view(Py_TYPE(mode.ptr())->tp_name) == "DeviceContext") {
      signature.add(py::repr(mode.attr("device")).cast<std::string>());
    } else {
      aside = kTransformNote;
    }
  }
}

void LiveCall::run() {
  forget_copies();
  run_on(callee().target, values_);
}

bool LiveCall::run_segments(bool list_anew) {
  const py::object interceptions = callee().info.attr("intercept")(list_anew);
  const auto close = [&] {
    return callee().info.attr("stop_intercepting")(interceptions).cast<bool>();
  };
  try {
    run();
  } catch (...) {
    close();
    throw;
  }
  return close();
}

std::vector<Argument> LiveCall::arguments() {
  const auto parameters = callee().info.attr("parameter_names")().cast<std::vector<std::string>>();
  const size_t unnamed = values_.size() - (keywords_ ? PyTuple_GET_SIZE(keywords_.ptr()) : 0);
  Tensors tensors;
  Signature unused;
  Objects others;
  Flattener flattener(tensors, unused, others);
  if (stores_) flattener.opened_types = stores(kOpenedTypes);
  std::vector<Argument> found(values_.size());
  for (size_t i = 0; i < values_.size(); ++i) {
    Argument& argument = found[i];
    if (i < unnamed) {
      argument.position = i;
      if (i < parameters.size()) argument.name = parameters[i];
    } else {
      argument.name = utf8(PyTuple_GET_ITEM(keywords_.ptr(), i - unnamed));
      const auto place = std::ranges::find(parameters, argument.name);
      if (place != parameters.end()) argument.position = place - parameters.begin();
    }
    if (THPVariable_CheckExact(values_[i])) {
      argument.input = tensors.size();
    } else if (values_[i] != Py_None) {
      argument.type = Py_TYPE(values_[i])->tp_name;
    }
    flattener.add(values_[i]);
  }
  return found;
}

void LiveCall::set_result(const ResultShape& shape, at::TensorList tensors) {
  const auto& outline = static_cast<const Outline&>(shape);
  if (outline.items.size() == 1 && outline.items[0].kind == Outline::Kind::Tensor) {
    result = owned(THPVariable_Wrap(tensors[0]));
    return;
  }
  const bool has_given =
      std::ranges::count(outline.items, Outline::Kind::Given, &Outline::Item::kind) > 0;
  const py::tuple values =
      outline.build(tensors, objects, nullptr, has_given ? &argument_containers() : nullptr);
  result = values[0];
  if (values.size() > 1) store(values[1]);
}

const Outline& LiveCall::outline() {
  if (outline_) return *outline_;
  outline_ = Held::make<Outline>(callee().held);
  Tensors tensors;
  Signature unused;
  Objects found;
  Flattener flattener(tensors, unused, found);
  flattener.outline = outline_.get();
  flatten_arguments(flattener, values_, state_);
  return *outline_;
}

std::shared_ptr<Call> LiveCall::keep() {
  outline();
  return Held::make<KeptCall>(callee().held, callee_, outline_, *this, keywords_, stores_);
}

}  // namespace cudagraph_ext::detail
