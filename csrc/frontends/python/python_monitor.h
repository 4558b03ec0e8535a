#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "../../wrapper/call.h"
#include "call_events.h"
#include "code_roles.h"
#include "native_calls.h"

namespace cudagraph_ext::detail {

class PythonCall;

/// Follows a call with a profile hook: which module is running, which code has run, and what it
/// does that a replay would skip. Dynamo might try to compile any Python code that the hook calls,
/// so it calls some only at a read or at an optimizer's step.
class PythonMonitor : public EffectMonitor {
 public:
  /// `info` is a `_segments.TargetInfo`, or None for a graph made by hand. With a `call` it judges
  /// whether a replay could stand in for that, and without one it only names modules and launches.
  /// It takes the GIL as it needs.
  PythonMonitor(py::handle info, PythonCall* call);
  ~PythonMonitor() override;
  PythonMonitor(const PythonMonitor&) = delete;
  PythonMonitor& operator=(const PythonMonitor&) = delete;

  std::string module() override;
  std::string location() override;
  void enter_backward() override;
  void leave_backward() override;
  void unlocked(c10::function_ref<void()> work) override;
  bool is_self_contained() override { return self_contained_; }
  bool allows_checks() override { return true; }
  std::optional<std::pair<double, double>> range_of_read(double value, bool whole) override;
  size_t functions_run() override { return functions_run_; }
  bool is_only_rank() override { return only_rank_; }
  bool tolerates_uncached_casts() override { return known_uncompiled_; }
  void finish() override;

  [[nodiscard]] bool ran_code() const override { return functions_run_ > 0; }
  [[nodiscard]] const char* aside() const override { return aside_; }
  [[nodiscard]] bool found_new_code() const override { return found_new_code_; }
  [[nodiscard]] bool left_out_work() const override { return left_out_work_; }
  [[nodiscard]] bool disturbed() const override { return disturbed_; }
  [[nodiscard]] bool specializes() const override { return compiled_ || scripted_; }
  [[nodiscard]] bool exposed_memory() const override { return exposed_memory_; }
  [[nodiscard]] bool recomputes() const override { return checkpointing_; }
  [[nodiscard]] SavedCheckpoints checkpoints() const override;

  /// Calls a function with its arguments and keywords, as a call step if this thread is followed.
  static py::object call_step(const py::tuple& values);
  /// Where to record or await an event that is meant for `stream`: in a wrapper's capture, on that.
  static py::object stream_for_event(const py::object& stream);

 private:
  class Step;

  struct Hook {
    Py_tracefunc function = nullptr;
    py::object argument;
  };

  /// A frame whose return ends something.
  struct Scope {
    PyFrameObject* frame;
    Role role;
    std::string module;
    bool in_child = false;
    py::object on_return{};
  };

  struct KnownNative {
    py::object callable;
    std::string name;
    NativeRole role;
    NativeFunction function;  ///< Empty but for an extension that is not listed.
  };

  /// A native call in progress whose return matters.
  struct OpenCall {
    PyFrameObject* frame;
    const KnownNative* native;
    bool launches = false;
    bool foreign = false;
    uint32_t first_node = 0;
  };

  /// All that needs the GIL to die.
  struct Findings {
    py::object info;
    py::object token;
    py::object root;
    py::object frames;        ///< The module `_guards.frames`.
    py::object ranges;        ///< And `_guards.ranges`.
    py::object uses_of_read;  ///< Its `Uses`, during a call of `item`.
    py::list passed_reads;    ///< As for `frames.with_reads`.
    py::list checkpoints;     ///< Weak references to their frames.
    py::capsule self;
    py::list code;
    py::list wide_types;
    py::set narrow_code;
    py::dict children;
    py::list named;        ///< Keeps the keys of `names_` from being reused.
    py::set in_operators;  ///< The user's code that an operator called.
    py::dict receivers;    ///< The `self` of such code, by its address.
    std::unordered_map<const void*, KnownNative> natives;
    std::unordered_map<PyObject*, py::object> events;  ///< Those that it has recorded.
    std::map<std::thread::id, std::vector<Hook>> displaced;
    std::map<std::thread::id, std::vector<OpenCall>> open_calls;
    std::optional<CallEvents> call_events;
  };

  static int on_event(PyObject* self, PyFrameObject* frame, int what, PyObject* argument);
  [[nodiscard]] bool in_machinery() const;
  void on_call(PyFrameObject* frame);
  void on_unfollowed_call(PyFrameObject* frame);
  void on_return(PyFrameObject* frame, PyObject* value);
  void note_locals(PyFrameObject* frame);
  void note_type(PyFrameObject* frame, PyObject* object);
  void note_callback(PyFrameObject* frame);
  void enter_optimizer(PyFrameObject* frame);

  // In python_monitor_natives.cpp.
  static PythonMonitor* current();
  static bool before_native(PyObject* callable, PyObject* first_argument);
  static void after_native();
  const KnownNative& know(const NativeCall& call);
  void on_native(const NativeCall& call, PyFrameObject* frame);
  void judge(const NativeCall& call, const KnownNative& native, PyFrameObject* frame);
  void judge_input_use(const NativeCall& call, const KnownNative& native, PyFrameObject* frame);
  void judge_event(const NativeCall& call, const KnownNative& native, PyFrameObject* frame);
  void close_native(PyFrameObject* frame);
  [[nodiscard]] std::optional<Reason> closing_objection() const;

  // In python_steps.cpp.
  /// Whether it judges, and the call's own thread is in none of torch's callbacks.
  [[nodiscard]] bool is_at_top() const;
  py::object ask_frames(const char* question) const;
  void note_read(PyObject* subject);

  void enter_module(PyFrameObject* frame);
  void name_tree(PyObject* module, const std::string& name);
  void push(Scope scope);
  void object(Reason reason);
  void hook();
  void unhook();
  void resume_collector();

  std::unique_ptr<Findings> found_;
  std::thread::id origin_ = std::this_thread::get_id();
  std::unordered_map<PyCodeObject*, Role> roles_;
  std::set<std::pair<PyCodeObject*, PyTypeObject*>> wide_types_;
  /// By a module's dict, which its wrapper shares.
  std::unordered_map<PyObject*, std::string> names_;
  std::mutex mutex_;  ///< For `scopes_`, which operators read without the GIL.
  std::vector<Scope> scopes_;
  std::string prefix_;
  const char* aside_ = nullptr;
  std::optional<Reason> took_address_;  ///< Of an input, which only a launch is a good use for.
  std::string event_location_;
  Tensors saved_rng_states_;
  PythonCall* call_;
  PyFrameObject* base_ = nullptr;  ///< The one that makes the call.
  bool judges_;
  bool in_step_ = false;
  std::atomic<bool> self_contained_;
  std::atomic<size_t> functions_run_ = 0;
  bool only_rank_ = false;
  bool launched_extension_ = false;
  bool hashed_input_ = false;
  bool warned_ = false;
  bool objected_ = false;
  bool left_out_work_ = false;
  bool finished_ = false;
  bool paused_collector_ = false;
  bool found_new_code_ = false;
  bool disturbed_ = false;
  bool checkpointing_ = false;
  bool checkpoints_serve_once_ = false;
  bool compiled_ = false;
  bool scripted_ = false;
  bool exposed_memory_ = false;
  bool known_uncompiled_ = false;
};

}  // namespace cudagraph_ext::detail
