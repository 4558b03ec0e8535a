#pragma once

#include <vector>

#include "../held.h"

namespace cudagraph_ext::detail {

/// The items of dicts that a target's calls replace, as `self.state`, with what they held when this
/// was made. A call has them as one more argument: a dict from their numbers to their values, in
/// which a counter stands under a negative number with what the call has added to it.
class Places {
 public:
  Places() = default;
  /// Each is a `_guards.stores.Place`.
  explicit Places(py::handle places);

  /// Whether any is in a dict that nothing else holds, as that of an object which has died.
  static bool has_orphan(py::handle places);

  [[nodiscard]] bool empty() const { return places_.empty(); }
  /// Makes `values` say what they hold now.
  void read(const py::dict& values) const;
  /// Makes them hold what `values` says.
  void write(const py::dict& values) const;
  void restore() const;

 private:
  struct Place {
    PyObject* holder;
    PyObject* key;
    bool counts;
    py::object first;  ///< Null if there was no such item.

    [[nodiscard]] PyObject* value() const { return PyDict_GetItem(holder, key); }
    void set(PyObject* now) const;
  };

  std::vector<Place> places_;
};

}  // namespace cudagraph_ext::detail
