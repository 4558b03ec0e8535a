#pragma once

#include <pybind11/pybind11.h>

#include "../../ir/node_filter.h"

namespace cudagraph_ext::detail {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

/// Binds `Graph` (held by `std::shared_ptr`), its nodes and attributes, the options and the errors.
void bind_graph(pybind11::module_& module);
void bind_profiler(pybind11::module_& module);
/// The part of `bind_graph` for nodes and attributes.
void bind_nodes(pybind11::module_& module);

/// The filter that a mapping such as `{"module": "encoder.*"}` describes. Raises TypeError for
/// anything else, and for a key or a value that no filter has.
NodeFilter to_filter(pybind11::handle filters);

/// A class of `_values.py`, which defines the enums and records because Python does that best.
inline pybind11::object value_class(const char* name) {
  return pybind11::module_::import("torch_cudagraph_ext._values").attr(name);
}

/// From a member of that Python enum, its number or its name.
template <class Enum>
Enum to_enum(const char* name, pybind11::handle value) {
  return static_cast<Enum>(value_class(name)(value).cast<int>());
}

template <class Enum>
pybind11::object from_enum(const char* name, Enum value) {
  return value_class(name)(static_cast<int>(value));
}

/// Gives a class its public address, which pickles hold and tracebacks show.
inline void publish(pybind11::handle type) { type.attr("__module__") = "torch_cudagraph_ext"; }

}  // namespace cudagraph_ext::detail
