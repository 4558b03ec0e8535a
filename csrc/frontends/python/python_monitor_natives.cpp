// What a monitor makes of the native functions that a call runs.

#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/Stream.h>
#include <torch/csrc/autograd/python_variable.h>

#include "../../driver/error.h"
#include "../../ir/words.h"
#include "../../trace/tracer.h"
#include "../../wrapper/toggles/skipping.h"
#include "native_roles.h"
#include "python_monitor.h"

namespace cudagraph_ext::detail {
namespace {

/// On whose behalf a frame runs: Python's own library does nothing for itself.
Author principal_of(PyFrameObject* frame) {
  for (; frame != nullptr; frame = caller_of(frame)) {
    if (const Author author = author_of(code_of(frame)); author != Author::Python) return author;
  }
  return Author::User;
}

bool is_in(PyFrameObject* frame, std::string_view path) {
  return frame != nullptr && has_one_of(utf8(code_of(frame)->co_filename), {path});
}

const at::Tensor* plain_tensor(PyObject* object) {
  if (object == nullptr || !THPVariable_Check(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return is_plain(*tensor.unsafeGetTensorImpl()) ? &tensor : nullptr;
}

/// Returns whether it is a CUDA stream.
bool note_stream(PyObject* object) {
  if (object == nullptr || !THPStream_Check(object)) return false;
  const auto& fields = *reinterpret_cast<THPStream*>(object);
  const auto type = static_cast<c10::DeviceType>(fields.device_type);
  if (Tracer* tracer = Tracer::current(); tracer != nullptr && type == c10::kCUDA) {
    tracer->note_stream(c10::Stream::unpack3(
        fields.stream_id, static_cast<c10::DeviceIndex>(fields.device_index), type));
  }
  return type == c10::kCUDA;
}

}  // namespace

PythonMonitor* PythonMonitor::current() {
  const PyThreadState* thread = PyThreadState_Get();
  if (thread->c_profilefunc != on_event) return nullptr;
  return static_cast<PythonMonitor*>(PyCapsule_GetPointer(thread->c_profileobj, nullptr));
}

bool PythonMonitor::before_native(PyObject* callable, PyObject* first_argument) {
  PythonMonitor* monitor = current();
  if (monitor == nullptr || monitor->in_machinery()) return true;
  try {
    if (const auto call = NativeCall::of(callable, first_argument)) {
      monitor->on_native(*call, PyEval_GetFrame());
    }
  } catch (const GraphError& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());  // A disabled kernel must not run.
    return false;
  } catch (const std::exception&) {
    monitor->disturbed_ = true;
  }
  return true;
}

void PythonMonitor::after_native() {
  PythonMonitor* monitor = current();
  try {
    if (monitor != nullptr) monitor->close_native(PyEval_GetFrame());
  } catch (const std::exception&) {
    monitor->disturbed_ = true;
  }
}

const PythonMonitor::KnownNative& PythonMonitor::know(const NativeCall& call) {
  auto known = found_->natives.find(call.key);
  if (known != found_->natives.end()) return known->second;
  std::string name = call.name();
  const NativeRole role = call.role(name);
  const bool unlisted = role == NativeRole::Extension && !listed_role(name);
  scripted_ |= starts_with_one_of(name, {"torch._C.Script", "torch.Script"});
  exposed_memory_ |= has_one_of(name, {"data_ptr", "dlpack", "_share_"});
  // A bound method has its code in a class, and holding it would hold its `self`.
  const bool bound = PyCFunction_Check(call.callable) && call.subject != nullptr &&
                     call.subject == PyCFunction_GET_SELF(call.callable);
  KnownNative native{bound ? py::object() : borrowed(call.callable), std::move(name), role,
                     unlisted ? call.function() : NativeFunction()};
  return found_->natives.emplace(call.key, std::move(native)).first->second;
}

void PythonMonitor::on_native(const NativeCall& call, PyFrameObject* frame) {
  const KnownNative& native = know(call);
  if (native.role == NativeRole::Pure) {
    // No event tells of what `map` or `iter` goes on to call.
    const bool calls_subject =
        judges_ && call.subject != nullptr &&
        starts_with_one_of(native.name, {"builtins.map.", "builtins.filter.", "builtins.iter",
                                         "itertools.", "_functools.reduce", "functools.partial.",
                                         "collections.defaultdict.__new__"});
    const auto inner = calls_subject ? NativeCall::of(call.subject, nullptr) : std::nullopt;
    if (inner) judge(*inner, know(*inner), frame);
    return;
  }
  if (native.role == NativeRole::Reads) return note_read(call.subject);
  const bool in_compiler = principal_of(frame) == Author::Compiler;
  const bool foreign = !in_compiler && native.role == NativeRole::Extension;
  const bool launches = foreign || native.role == NativeRole::Launches ||
                        (in_compiler && has_one_of(native.name, {"launch"}));
  Tracer* tracer = Tracer::current();
  if (launches && !Tracer::in_operator()) require_enabled_launch();
  if (launches || native.role == NativeRole::SetsStream) {
    launched_extension_ |= foreign;
    if (foreign) self_contained_ = false;
    const uint32_t first = launches && tracer != nullptr
                               ? tracer->begin_launch(foreign ? &native.function : nullptr)
                               : 0;
    found_->open_calls[std::this_thread::get_id()].push_back(
        {frame, &native, launches, foreign, first});
  } else if (judges_) {
    judge(call, native, frame);
  }
}

void PythonMonitor::close_native(PyFrameObject* frame) {
  if (found_->uses_of_read && std::this_thread::get_id() == origin_) found_->uses_of_read = {};
  const auto open = found_->open_calls.find(std::this_thread::get_id());
  if (open == found_->open_calls.end() || open->second.empty() ||
      open->second.back().frame != frame) {
    return;
  }
  const OpenCall call = open->second.back();
  open->second.pop_back();
  Tracer* tracer = Tracer::current();
  if (tracer == nullptr) return;
  unlocked([&] {
    call.launches ? tracer->end_launch(call.first_node, call.foreign ? call.native->name : "")
                  : tracer->note_stream_change();
  });
}

void PythonMonitor::judge(const NativeCall& call, const KnownNative& native, PyFrameObject* frame) {
  const Author principal = principal_of(frame);
  bool harmless = principal == Author::Compiler;
  switch (native.role) {
    case NativeRole::Pure:
      return;
    case NativeRole::Plumbing:
      // A replay would not take the user's own lock, nor look at the frames of its callers.
      harmless |= frame != nullptr && is_library(code_of(frame)) &&
                  !is_in(frame, "/threading.py") && !is_in(frame, "/inspect.py");
      [[fallthrough]];
    case NativeRole::Torchs:
      harmless |= principal == Author::TorchCore;
      break;
    case NativeRole::Unknown:
      harmless |= principal == Author::TorchCore && native.name == "_thread.get_ident";
      break;
    case NativeRole::AsksIfCapturing:
      // Others ask through `_capture_status.py`, or are told no by leaving the capture.
      harmless |= principal != Author::User;
      break;
    case NativeRole::Identifies:
    case NativeRole::TakesAddress:
    case NativeRole::TakesStorage:
      return harmless ? void() : judge_input_use(call, native, frame);
    case NativeRole::GetsAttribute: {
      const auto role = frame == nullptr ? roles_.end() : roles_.find(code_of(frame));
      if (role == roles_.end() || role->second != Role::ComputesNames) return;
      return call.subject == nullptr ? note_locals(frame) : note_type(frame, call.subject);
    }
    case NativeRole::RecordsEvent:
    case NativeRole::AwaitsEvent:
      return judge_event(call, native, frame);
    case NativeRole::Reads:
      return;
    case NativeRole::Warns:
      warned_ = true;
      return;
    case NativeRole::SavesSeed:
      harmless = checkpointing_;  // It saves and restores generators in a way that a graph repeats.
      break;
    case NativeRole::Prints:
    case NativeRole::UsesThreads:
    case NativeRole::Seeds:
    case NativeRole::Waits:
      harmless = false;
      break;
    default:
      break;
  }
  if (harmless) return;
  self_contained_ = false;
  object(objection_to(native.role, native.name));
}

/// A graph works on copies of its inputs, which are other objects at other addresses.
void PythonMonitor::judge_input_use(const NativeCall& call, const KnownNative& native,
                                    PyFrameObject* frame) {
  Tracer* tracer = Tracer::current();
  const at::Tensor* tensor = plain_tensor(call.subject);
  if (tracer == nullptr || (tensor == nullptr && call.subject != nullptr)) return;
  if (native.role == NativeRole::TakesAddress && tensor != nullptr) {
    unlocked([&] { tracer->note_address(*tensor); });
  }
  if (tensor != nullptr && !tracer->footprint().is_input(*tensor)) return;
  if (frame != nullptr && is_library(code_of(frame))) {
    hashed_input_ |= native.role == NativeRole::Identifies;  // As for the key of a dict.
  } else if (native.role != NativeRole::TakesAddress) {
    object(objection_to(native.role, native.name));
  } else if (!took_address_) {
    took_address_ = objection_to(native.role, native.name);
    took_address_->location = location();
  }
}

py::object PythonMonitor::stream_for_event(const py::object& stream) {
  const Tracer* tracer = Tracer::current();
  if (tracer == nullptr || !tracer->hides_capture() || !note_stream(stream.ptr())) return stream;
  // The capture's own is always the current one. This class runs no Python that a monitor would
  // see.
  const c10::StreamData3 own = c10::cuda::getCurrentCUDAStream().pack3();
  return py::module_::import("torch._C")
      .attr("_CudaStreamBase")(py::arg("stream_id") = own.stream_id,
                               py::arg("device_index") = int{own.device_index},
                               py::arg("device_type") = static_cast<int>(own.device_type));
}

/// An event inside a capture is only an edge of the graph, and stands for nothing afterwards.
void PythonMonitor::judge_event(const NativeCall& call, const KnownNative& native,
                                PyFrameObject* frame) {
  const bool known = call.subject != nullptr && is_in(frame, "torch/cuda/streams.py") &&
                     note_stream(local_of(frame, "stream").ptr());
  if (known && native.role == NativeRole::RecordsEvent) {
    found_->events.try_emplace(call.subject, borrowed(call.subject));
    event_location_ = location();
  } else if (!known || !found_->events.contains(call.subject)) {
    object(objection_to(NativeRole::AwaitsEvent, native.name));
  }
}

std::optional<Reason> PythonMonitor::closing_objection() const {
  if (!found_->passed_reads.empty()) {
    return because("reads a value from the GPU (aten::item)",
                   "Read it in a function under cg.eager.");
  }
  for (const auto& [event, _] : found_->events) {
    if (Py_REFCNT(event) == 1) continue;
    Reason reason = objection_to(NativeRole::RecordsEvent, "");
    reason.location = event_location_;
    return reason;
  }
  return launched_extension_ ? std::nullopt : took_address_;
}

}  // namespace cudagraph_ext::detail
