#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <unordered_set>

namespace cudagraph_ext::detail {

namespace py = pybind11;

/// An object that the engine owns and that refers to Python objects. A model may hold its own
/// wrapper, so the collector must be shown these references or the graphs would never be freed.
class Held {
 public:
  using Set = std::unordered_set<const Held*>;

  virtual ~Held() = default;
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  virtual int traverse(visitproc visit, void* arg) const = 0;

  /// The engine may drop the result on any thread, and after the interpreter has gone.
  template <class Derived, class... Arguments>
  static std::shared_ptr<Derived> make(std::shared_ptr<Set> owner, Arguments&&... arguments) {
    std::shared_ptr<Derived> made(new Derived(std::forward<Arguments>(arguments)...), [](auto* it) {
      if (Py_IsInitialized() == 0) return;
      const py::gil_scoped_acquire gil;
      it->owner_->erase(it);
      delete it;
    });
    owner->insert(made.get());
    made->owner_ = std::move(owner);
    return made;
  }

 protected:
  Held() = default;

 private:
  std::shared_ptr<Set> owner_;
};

/// A name of one of the package's modules.
inline py::object owned_name(const char* module, const char* name) {
  const std::string path = std::string("torch_cudagraph_ext.") + module;
  return py::module_::import(path.c_str()).attr(name);
}

/// The same for a static variable: it is never released.
inline py::handle package_name(const char* module, const char* name) {
  return owned_name(module, name).release();
}

/// Takes over the new reference that a C API call returned, or throws its error.
inline py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

}  // namespace cudagraph_ext::detail
