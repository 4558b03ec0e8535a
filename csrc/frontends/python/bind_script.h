#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace cudagraph_ext::detail {

class Watch;

/// Watches the attributes of a ScriptModule's C++ module, its `_c`.
std::shared_ptr<Watch> watch_script(pybind11::handle module);

/// Adds what `cg.script` needs. `Wrapper` and `KernelNodeAttribute` are bound elsewhere.
void bind_script(pybind11::module_& module);

}  // namespace cudagraph_ext::detail
