#pragma once

#include <memory>
#include <span>
#include <vector>

#include "../flatten.h"
#include "../python_frontend.h"
#include "snapshot.h"

namespace cudagraph_ext::detail {

/// A call whose arguments are Python values.
class CallWithObjects : public Call {
 public:
  CallWithObjects() : Call(PythonFrontend::get()) {}

  /// The arguments that are neither containers nor plain values. They count by identity.
  Objects objects;
};

/// Watches the Python state that a `_guards.state.State` describes, and the objects among the
/// arguments.
class PythonWatch : public Watch, public Held {
 public:
  PythonWatch(py::object state, std::span<const py::object> arguments, at::TensorList inputs);

  Match check(Call& call) override;
  Reason difference() override;
  std::vector<at::Tensor> tensors() override;
  std::optional<Reason> objection() override;
  std::optional<Reason> objection_to_copies(at::TensorList inputs) override;
  bool warming_up() override;
  bool expired() override;
  bool is_current() override;
  bool reads_gradients() override { return reads_gradients_; }
  bool asks_for_gradients() override { return asks_for_gradients_; }
  int traverse(visitproc visit, void* arg) const override;

  [[nodiscard]] bool covers(PyObject* object) const;
  /// Those in the state, and among these plain arguments.
  [[nodiscard]] std::vector<NamedWord> words(const py::list& constants) const;
  [[nodiscard]] Snapshot& snapshot() { return snapshot_; }

 private:
  /// Weak where the object allows it, so that a cache which the caller has dropped is let go.
  struct Argument {
    PyObject* address;
    py::object reference;
    bool weak;

    [[nodiscard]] bool dead() const { return weak && reference().is_none(); }
  };

  /// What the code can find out about an input, beyond the signature.
  struct InputFacts {
    bool held = false;
    uint32_t version = 0;
    bool is_view = false;

    bool operator==(const InputFacts&) const = default;
  };

  void add(const py::tuple& guard);
  Match check_python(const CallWithObjects& call);
  [[nodiscard]] bool holds(const at::Tensor& tensor) const;
  [[nodiscard]] InputFacts facts_of(const at::Tensor& input) const;

  py::object state_;
  Snapshot snapshot_;
  std::vector<Argument> arguments_;
  std::vector<WeakTensor> tensors_;  ///< Sorted by address.
  bool compares_objects_ = false;
  bool reads_versions_ = false;
  bool reads_bases_ = false;
  std::vector<InputFacts> inputs_;  ///< Empty without any of those three.
  bool reads_gradients_ = false;
  bool asks_for_gradients_ = false;
  std::vector<std::shared_ptr<Watch>> scripts_;
  bool argument_differs_ = false;
  Watch* differing_script_ = nullptr;
};

/// A Reason from a tuple of its four texts.
Reason to_reason(py::handle fields);

}  // namespace cudagraph_ext::detail
