#pragma once

#include <pybind11/pybind11.h>

namespace cudagraph_ext::detail {

/// Adds what `cg.script` needs. `Wrapper` and `KernelNodeAttribute` are bound elsewhere.
void bind_script(pybind11::module_& module);

}  // namespace cudagraph_ext::detail
