#include "places.h"

namespace cudagraph_ext::detail {
namespace {

bool is_count(PyObject* value) { return value != nullptr && PyLong_CheckExact(value); }

}  // namespace

Places::Places(py::handle places) {
  for (const py::handle fields : places) {
    const auto field = [&](Py_ssize_t i) { return PyTuple_GET_ITEM(fields.ptr(), i); };
    Place& place = places_.emplace_back(Place{field(0), field(1), field(2) == Py_True, {}});
    place.first = borrowed(place.value());
  }
}

bool Places::has_orphan(py::handle places) {
  for (const py::handle fields : places) {
    const Py_ssize_t in_holder = PyLong_AsSsize_t(PyTuple_GET_ITEM(fields.ptr(), 3));
    if (Py_REFCNT(PyTuple_GET_ITEM(fields.ptr(), 0)) == in_holder) return true;
  }
  return false;
}

void Places::Place::set(PyObject* now) const {
  if (now == value()) return;
  if ((now == nullptr ? PyDict_DelItem(holder, key) : PyDict_SetItem(holder, key, now)) < 0) {
    throw py::error_already_set();
  }
}

void Places::read(const py::dict& values) const {
  PyDict_Clear(values.ptr());
  for (Py_ssize_t i = 0; i < std::ssize(places_); ++i) {
    const Place& place = places_[i];
    const py::object now = borrowed(place.value());
    if (place.counts && is_count(place.first.ptr()) && is_count(now.ptr())) {
      values[py::int_(~i)] = now - place.first;
    } else if (now) {
      values[py::int_(i)] = now;
    }
  }
}

void Places::write(const py::dict& values) const {
  for (Py_ssize_t i = 0; i < std::ssize(places_); ++i) {
    const Place& place = places_[i];
    PyObject* value = PyDict_GetItem(values.ptr(), py::int_(i).ptr());
    // Another thread's call may have stored or counted since.
    if (PyObject* added = PyDict_GetItem(values.ptr(), py::int_(~i).ptr())) {
      if (is_count(place.value())) place.set(owned(PyNumber_Add(place.value(), added)).ptr());
    } else if (value != place.first.ptr()) {
      place.set(value);
    }
  }
}

void Places::restore() const {
  for (const Place& place : places_) place.set(place.first.ptr());
}

}  // namespace cudagraph_ext::detail
