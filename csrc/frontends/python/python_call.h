#pragma once

#include <memory>
#include <span>

#include "callee.h"
#include "guards/places.h"
#include "guards/python_watch.h"

namespace cudagraph_ext::detail {

/// What a Python call and its kept copy have in common. Each member takes the GIL if it needs it.
class PythonCall : public CallWithObjects {
 public:
  void run_with(at::TensorList tensors) override;
  bool changed_arguments() override;
  Result take_result(Watch& watch) override;
  Tensors result_tensors(Watch& watch) override;
  Tensors peek_result() override;
  std::vector<NamedWord> words(Watch& watch) override;
  std::shared_ptr<Watch> watch() override;
  std::unique_ptr<EffectMonitor> make_monitor() override;
  std::unique_ptr<EffectMonitor> make_name_monitor() override;

  [[nodiscard]] const std::shared_ptr<Held::Set>& held() { return callee().held; }

  /// Those among the caller's arguments.
  const Containers& argument_containers();

  py::object result;

 protected:
  [[nodiscard]] virtual const Callee::Fields& callee() = 0;
  [[nodiscard]] virtual const Outline& outline() = 0;
  /// The fields of `stores_`.
  enum StoresField : uint8_t { kPlaces, kOpenedTypes, kNumber };
  [[nodiscard]] PyObject* stores(StoresField field) const {
    return PyTuple_GET_ITEM(stores_.ptr(), field);
  }
  /// `state` is the argument that stands for the places, or null.
  void flatten_arguments(Flattener& flattener, std::span<PyObject* const> values,
                         py::handle state) const;
  /// What the last run has done to copies of the arguments, as `_copies.changes` says it.
  virtual py::object stored() { return {}; }
  Tensors flatten_result(Watch& watch, Outline* shape);
  [[nodiscard]] Py_ssize_t count_references() const;
  void forget_copies();
  void run_on(py::handle function, std::span<PyObject* const> values);

  std::span<PyObject* const> values_;  ///< The caller's. A kept call has none.
  py::object keywords_;                ///< The names of the last values, or null.
  py::object stores_;                  ///< The callee's, when the call began.
  Places places_;
  py::object state_;
  Containers containers_;  ///< Filled from the start if it has stores.
  // What the last run was given, and has made of that.
  py::object given_state_;
  bool changed_ = false;
  bool storable_ = true;
  Tensors tensors_after_;
  std::span<PyObject* const> given_;
  py::object rebuilt_;
  Tensors given_tensors_;
  Containers copies_;
  Py_ssize_t references_ = 0;  ///< To those and to the tensors, before the run.
  uint64_t given_hash_ = 0;
};

/// A call in progress, on the stack of the thread that makes it.
class LiveCall final : public PythonCall {
 public:
  LiveCall(Callee& callee, std::span<PyObject* const> values, PyObject* keywords);

  ~LiveCall() override;
  LiveCall(const LiveCall&) = delete;
  LiveCall& operator=(const LiveCall&) = delete;

  void run() override;
  bool run_segments(bool list_anew) override;
  std::vector<Argument> arguments() override;
  void set_result(const ResultShape& shape, at::TensorList tensors) override;
  std::shared_ptr<Call> keep() override;
  // In python_stores.cpp.
  void put_back_arguments() override;
  bool learn_stores(Watch& before) override;
  bool can_store(Watch& watch) override;
  bool claim_state() override;
  // In python_steps.cpp.
  Result invoke(const ResultShape& function, at::TensorList tensors) override;
  void return_read(const ResultPlace& place, const at::Tensor& tensor) override;

 private:
  const Callee::Fields& callee() override { return *callee_.fields; }
  const Outline& outline() override;
  void add_function_modes();
  void take_stores();
  void begin_sharing();
  py::object stored() override;
  py::list copies_with_originals();
  void store(py::handle changes);

  Callee& callee_;
  std::shared_ptr<Outline> outline_;
  bool has_twins_ = false;  ///< A container is among the arguments twice.
  bool has_claimed_ = false;
};

}  // namespace cudagraph_ext::detail
