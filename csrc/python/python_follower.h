#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "../graphed/call.h"
#include "code_roles.h"

namespace cudagraph_ext::detail {

/// Follows a call with a profile hook: which module is running, which code has run, and what it
/// does that a replay would skip. The hook calls no Python code, which Dynamo might try to compile.
class PythonFollower : public Follower {
 public:
  /// `site` is a `_segments.Site`, or None for a graph made by hand. It takes the GIL as it needs.
  explicit PythonFollower(py::handle site);
  ~PythonFollower() override;
  PythonFollower(const PythonFollower&) = delete;
  PythonFollower& operator=(const PythonFollower&) = delete;

  std::string module() override;
  std::string location() override;
  void enter_backward() override;
  void leave_backward() override;
  void unlocked(c10::function_ref<void()> work) override;
  bool is_self_contained() override { return self_contained_; }
  bool tolerates_uncached_casts() override { return known_uncompiled_; }
  void finish() override;

  [[nodiscard]] bool ran_code() const override { return ran_code_; }
  [[nodiscard]] const char* aside() const override { return aside_; }
  [[nodiscard]] bool found_new_code() const override { return found_new_code_; }
  [[nodiscard]] bool disturbed() const override { return disturbed_; }
  [[nodiscard]] bool asked_if_capturing() const override { return asked_; }
  [[nodiscard]] bool recomputes() const override { return checkpointing_; }

 private:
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
  };

  /// All that needs the GIL to die.
  struct Findings {
    py::object site;
    py::object token;
    py::object root;
    py::capsule self;
    py::list code;
    py::set wide_types;
    py::dict children;
    py::list named;  ///< Keeps the keys of `names_` from being reused.
    std::map<std::thread::id, std::vector<Hook>> displaced;
  };

  static int on_event(PyObject* self, PyFrameObject* frame, int what, PyObject* argument);
  void on_call(PyFrameObject* frame);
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
  /// By a module's dict, which its wrapper shares.
  std::unordered_map<PyObject*, std::string> names_;
  std::mutex mutex_;  ///< For `scopes_`, which operators read without the GIL.
  std::vector<Scope> scopes_;
  std::string prefix_;
  const char* aside_ = nullptr;
  bool for_wrapper_;
  std::atomic<bool> self_contained_;
  bool finished_ = false;
  bool paused_collector_ = false;
  bool ran_code_ = false;
  bool found_new_code_ = false;
  bool disturbed_ = false;
  bool asked_ = false;
  bool checkpointing_ = false;
  bool compiled_ = false;
  bool known_uncompiled_ = false;
};

}  // namespace cudagraph_ext::detail
