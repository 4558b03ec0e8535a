#include "python_monitor.h"

#include <frameobject.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "../../trace/tracer.h"
#include "../../wrapper/toggles/skipping.h"
#include "python_call.h"

namespace cudagraph_ext::detail {
namespace {

bool is_module(PyObject* object) {
  static const py::handle type = package_name("_segments", "Module");
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

PyObject* dict_of(PyObject* module) {
  return owned(PyObject_GenericGetDict(module, nullptr)).ptr();
}

py::object attribute(PyFrameObject* frame, const char* name) {
  return owned(PyObject_GetAttrString(reinterpret_cast<PyObject*>(frame), name));
}

/// Whether a tokenizer's output is asked for native objects, which a capture's copy of it lacks.
bool takes_encodings(PyFrameObject* frame) {
  const py::object key = local_of(frame, "item");
  if (!key || PyUnicode_Check(key.ptr())) return false;
  return !py::getattr(local_of(frame, "self"), "_encodings", py::none()).is_none();
}

/// The module whose method this is, or null.
py::object module_of(PyFrameObject* frame) {
  if (code_of(frame)->co_argcount == 0) return {};
  const py::object self = local_of(frame, "self");
  return self && is_module(self.ptr()) ? self : py::object();
}

/// Whether this is a call of `checkpoint` with a context, which can be entered only once.
bool serves_one_pass(PyFrameObject* frame) {
  const py::object context = local_of(frame, "context_fn");
  const bool is_default =
      context && PyFunction_Check(context.ptr()) &&
      utf8(reinterpret_cast<PyFunctionObject*>(context.ptr())->func_name) == "noop_context_fn";
  return (context && !is_default) || local_of(frame, "debug").ptr() == Py_True;
}

}  // namespace

PythonMonitor::PythonMonitor(py::handle info, PythonCall* call)
    : call_(call), judges_(call != nullptr), self_contained_(judges_) {
  const py::gil_scoped_acquire gil;
  // The first uses of these import, which must not happen in the hook.
  is_module(Py_None);
  base_ = PyEval_GetFrame();
  if (base_ != nullptr) is_library(code_of(base_)), role_of(code_of(base_));
  auto found = std::make_unique<Findings>();
  found->info = borrowed(info.ptr());
  found->self = py::capsule(this);
  found->root = info.is_none() ? py::none() : py::object(info.attr("module"));
  if (!info.is_none()) prefix_ = info.attr("prefix").cast<std::string>();
  found->call_events.emplace(before_native, after_native);
  if (judges_) {
    known_uncompiled_ = info.attr("knowledge").attr("is_uncompiled")().cast<bool>();
    only_rank_ = owned_name("_guards.objections", "is_only_rank")().cast<bool>();
    found->frames = py::module_::import("torch_cudagraph_ext._guards.frames");
    found->ranges = py::module_::import("torch_cudagraph_ext._guards.ranges");
    found->narrow_code = info.attr("knowledge").attr("narrow_code");
    found->token = info.attr("knowledge").attr("begin")();
  }
  found_ = std::move(found);
  if (!found_->root.is_none()) name_tree(found_->root.ptr(), prefix_);
  // Finalizers and the collector's callbacks would pass for the call's own code.
  paused_collector_ = judges_ && PyGC_Disable() != 0;
  hook();
}

PythonMonitor::~PythonMonitor() {
  const py::gil_scoped_acquire gil;
  if (!finished_) {
    unhook();
    const py::error_scope pending;
    if (judges_) Py_XDECREF(PyObject_CallMethod(found_->token.ptr(), "close", nullptr));
  }
  resume_collector();
  scopes_.clear();
  found_.reset();
}

void PythonMonitor::hook() {
  const PyThreadState* thread = PyThreadState_Get();
  found_->displaced[std::this_thread::get_id()].push_back(
      {thread->c_profilefunc, borrowed(thread->c_profileobj)});
  PyEval_SetProfile(on_event, found_->self.ptr());
}

void PythonMonitor::unhook() {
  auto& displaced = found_->displaced[std::this_thread::get_id()];
  if (displaced.empty()) return;
  PyEval_SetProfile(displaced.back().function, displaced.back().argument.ptr());
  displaced.pop_back();
}

void PythonMonitor::enter_backward() {
  if (!judges_ || disturbed_ || std::this_thread::get_id() == origin_) return;
  const py::gil_scoped_acquire gil;
  hook();
}

void PythonMonitor::leave_backward() {
  if (!judges_ || std::this_thread::get_id() == origin_) return;
  const py::gil_scoped_acquire gil;
  unhook();
}

void PythonMonitor::unlocked(c10::function_ref<void()> work) {
  PythonFrontend::get().unlocked(work);
}

void PythonMonitor::resume_collector() {
  if (std::exchange(paused_collector_, false)) PyGC_Enable();
}

void PythonMonitor::finish() {
  if (std::exchange(finished_, true)) return;
  const py::gil_scoped_acquire gil;
  unhook();
  resume_collector();
  found_->call_events.reset();
  // A callable may hold the call's tensors, which must not seem to outlive it.
  found_->open_calls.clear();
  found_->natives.clear();
  if (!judges_) return;
  const auto objection = closing_objection();
  const py::object followed = owned_name("_guards.knowledge", "Monitored")(
      found_->code, found_->wide_types, found_->in_operators, found_->receivers, compiled_,
      hashed_input_, warned_, objected_);
  const py::tuple verdict = found_->info.attr("learn")(found_->token, followed, found_->children);
  found_new_code_ = verdict[0].cast<bool>();
  {
    const std::lock_guard lock(mutex_);
    scopes_.clear();
  }
  if (objection) object(*objection);
  if (!verdict[1].is_none()) object(to_reason(verdict[1]));
}

SavedCheckpoints PythonMonitor::checkpoints() const {
  struct Frames : Held {
    explicit Frames(py::object references) : references(std::move(references)) {}
    int traverse(visitproc visit, void* arg) const override { return visit(references.ptr(), arg); }
    py::object references;
  };
  const py::gil_scoped_acquire gil;
  if (found_->checkpoints.empty()) return {saved_rng_states_, nullptr};
  static const py::handle forget = package_name("_checkpoints", "forget_pass");
  return {saved_rng_states_,
          [frames = Held::make<Frames>(call_->held(), found_->checkpoints)] {
            const py::gil_scoped_acquire gil;
            forget(frames->references);
          },
          !checkpoints_serve_once_};
}

std::string PythonMonitor::module() {
  const std::lock_guard lock(mutex_);
  return scopes_.empty() ? prefix_ : scopes_.back().module;
}

std::string PythonMonitor::location() {
  if (!judges_ || finished_) return {};
  const py::gil_scoped_acquire gil;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame != nullptr; frame = caller_of(frame)) {
    if (is_library(code_of(frame))) continue;
    return c10::str(utf8(code_of(frame)->co_filename), ':', PyFrame_GetLineNumber(frame));
  }
  return {};
}

void PythonMonitor::object(Reason reason) {
  if (!on_objection) return;
  objected_ = true;
  // Ending a capture waits for locks whose holders may be waiting for the GIL.
  unlocked([&] { on_objection(std::move(reason)); });
}

bool PythonMonitor::in_machinery() const {
  return std::this_thread::get_id() == origin_ &&
         (in_step_ || (!scopes_.empty() && scopes_.back().role == Role::Machinery));
}

int PythonMonitor::on_event(PyObject* self, PyFrameObject* frame, int what, PyObject* argument) {
  auto& monitor = *static_cast<PythonMonitor*>(PyCapsule_GetPointer(self, nullptr));
  try {
    if (what == PyTrace_RETURN) {
      monitor.on_return(frame, argument);
    } else if (what == PyTrace_CALL) {
      monitor.in_machinery() ? monitor.on_unfollowed_call(frame) : monitor.on_call(frame);
    } else if (!kHasCallEvents && what == PyTrace_C_CALL) {
      return before_native(argument, nullptr) ? 0 : -1;
    } else if (!kHasCallEvents) {
      after_native();
    }
  } catch (const std::exception&) {
    monitor.disturbed_ = true;  // The user's code must not fail for our sake.
  }
  return 0;
}

void PythonMonitor::on_return(PyFrameObject* frame, PyObject* value) {
  close_native(frame);
  if (checkpointing_ && value != nullptr && THPVariable_CheckExact(value)) {
    const auto role = roles_.find(code_of(frame));
    if (role != roles_.end() && role->second == Role::SavesRngState) {
      saved_rng_states_.push_back(THPVariable_Unpack(value));
    }
  }
  if (std::this_thread::get_id() != origin_ || scopes_.empty() || scopes_.back().frame != frame) {
    return;
  }
  const py::object on_return = std::move(scopes_.back().on_return);
  {
    const std::lock_guard lock(mutex_);
    scopes_.pop_back();
  }
  if (on_return) on_return();
}

void PythonMonitor::on_unfollowed_call(PyFrameObject* frame) {
  const Role role = role_of(code_of(frame));
  if (role == Role::Compiler) on_call(frame);
  if (role == Role::OptimizerStep) enter_optimizer(frame);
}

void PythonMonitor::on_call(PyFrameObject* frame) {
  PyCodeObject* code = code_of(frame);
  const auto [known, fresh] = roles_.try_emplace(code, Role::None);
  if (fresh) {
    known->second = role_of(code);
    if (known->second == Role::ComputesNames &&
        (!judges_ || found_->narrow_code.contains(address(code)))) {
      known->second = Role::None;
    }
    found_->code.append(py::make_tuple(py::handle(reinterpret_cast<PyObject*>(code)),
                                       attribute(frame, "f_globals")));
  }
  ++functions_run_;
  if (judges_ && Tracer::in_operator() && !is_library(code)) note_callback(frame);
  const bool at_origin = std::this_thread::get_id() == origin_;
  // A method that is not `forward`, such as `model.encode`, is the root of the names below it.
  if (at_origin && scopes_.empty() && found_->root.is_none() && known->second != Role::ModuleCall) {
    if (const py::object owner = module_of(frame)) name_tree(owner.ptr(), "");
  }
  switch (known->second) {
    case Role::ModuleCall:
      if (at_origin) enter_module(frame);
      break;
    case Role::OptimizerStep:
      if (at_origin) enter_optimizer(frame);
      break;
    case Role::Checkpoint:
      checkpointing_ = true;
      checkpoints_serve_once_ |= serves_one_pass(frame);
      break;
    case Role::BuildsInCheckpoint:
      if (local_of(frame, "recompute_fn"))
        found_->checkpoints.append(py::weakref(local_of(frame, "self")));
      break;
    case Role::CompiledCall:
      compiled_ = true;
      [[fallthrough]];
    case Role::Machinery:
      if (at_origin) push({frame, known->second, module(), true});
      break;
    case Role::Compiler:
      disturbed_ = true;
      resume_collector();
      PyEval_SetProfile(nullptr, nullptr);  // Following a compiler would only slow it down.
      break;
    case Role::ReduceOverhead:
      aside_ = "It stepped aside: torch.compile(mode=\"reduce-overhead\") makes graphs of its own.";
      break;
    case Role::Fsdp:
      aside_ = "It stepped aside: FSDP gathers and frees the weights in every call.";
      break;
    case Role::IndexesTokens:
      if (takes_encodings(frame)) {
        object(because("looks into a tokenizer's encodings (by a number or a slice)",
                       "Pass what the call needs of them as tensors."));
      }
      break;
    case Role::ComputesNames:
      note_locals(frame);
      break;
    default:
      if (auto reason = objection_to(known->second)) object(*std::move(reason));
  }
}

void PythonMonitor::note_locals(PyFrameObject* frame) {
  for (const py::handle local : owned(PyMapping_Values(attribute(frame, "f_locals").ptr()))) {
    note_type(frame, local.ptr());
  }
}

// Python would hash all of the code to put it in a set.
void PythonMonitor::note_type(PyFrameObject* frame, PyObject* object) {
  if (!wide_types_.emplace(code_of(frame), Py_TYPE(object)).second) return;
  found_->wide_types.append(py::make_tuple(address(code_of(frame)), py::type::handle_of(object)));
}

/// Only torch's dispatcher may hold such a function, or the object whose method it is.
void PythonMonitor::note_callback(PyFrameObject* frame) {
  found_->in_operators.add(py::handle(reinterpret_cast<PyObject*>(code_of(frame))));
  if (const py::object self = local_of(frame, "self")) {
    found_->receivers[py::int_(address(self.ptr()))] = self;
  }
}

/// Of a stock optimizer's step nothing is learned, as later calls make it a call step.
void PythonMonitor::enter_optimizer(PyFrameObject* frame) {
  const py::object args = local_of(frame, "args");
  const bool unfollowed = in_machinery();
  const bool stock = judges_ && !unfollowed &&
                     found_->info.attr("knowledge")
                         .attr("note_step")(args, local_of(frame, "kwargs"))
                         .cast<bool>();
  if (stock) {
    object(because("steps an optimizer that is not capturable, other than as `optimizer.step()`",
                   "Call it that way, or pass the optimizer through cg.capturable."));
  }
  py::object restore;
  if (skips_everything()) restore = owned_name("_skipped_steps", "hide_gradients")(args);
  if (restore && restore.is_none()) restore = py::object();
  left_out_work_ |= restore && !unfollowed;
  push({frame, stock || unfollowed ? Role::Machinery : Role::OptimizerStep, module(),
        !scopes_.empty() && scopes_.back().in_child, std::move(restore)});
}

void PythonMonitor::enter_module(PyFrameObject* frame) {
  const py::object called = module_of(frame);
  if (!called) return;
  const bool in_child = !scopes_.empty() && scopes_.back().in_child;
  if (!in_child && found_->root.is_none()) name_tree(called.ptr(), "");
  const auto name = names_.find(dict_of(called.ptr()));
  const bool is_root = called.is(found_->root);
  if (!in_child && !is_root && name != names_.end()) {
    found_->children[py::int_(address(called.ptr()))] = py::make_tuple(called, name->second);
  }
  push({frame, Role::ModuleCall, name == names_.end() ? module() : name->second,
        in_child || !is_root});
}

void PythonMonitor::name_tree(PyObject* module, const std::string& name) {
  PyObject* dict = dict_of(module);
  if (!names_.try_emplace(dict, name).second) return;
  found_->named.append(py::handle(dict));
  PyObject* children = PyDict_GetItemString(dict, "_modules");
  if (children == nullptr || !PyDict_Check(children)) return;
  for (const auto& [key, child] : py::reinterpret_borrow<py::dict>(children)) {
    if (!is_module(child.ptr())) continue;
    name_tree(child.ptr(), c10::str(name, name.empty() ? "" : ".", utf8(key.ptr())));
  }
}

void PythonMonitor::push(Scope scope) {
  const std::lock_guard lock(mutex_);
  scopes_.push_back(std::move(scope));
}

}  // namespace cudagraph_ext::detail
