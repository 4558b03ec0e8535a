#pragma once

#include <memory>
#include <optional>
#include <string>

#include "../../wrapper/wrapper.h"
#include "held.h"

namespace cudagraph_ext::detail {

/// A Python callable that sends its calls through a wrapper: the target, or one of its segments.
/// It is a plain C type, so that a replay runs no Python and none of pybind11's dispatch.
struct Callee {
  struct Fields {
    std::shared_ptr<Wrapper> wrapper;
    std::shared_ptr<CallCache> segment;  ///< Null for the target.
    py::object target;
    py::object info;      ///< A `_segments.TargetInfo`.
    py::object stores{};  ///< A `_guards.stores.Stores`, once its calls have shown any.
    std::shared_ptr<Held::Set> held = std::make_shared<Held::Set>();
  };

  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject* weak_references;
  Fields* fields;
};

/// For the target, or with a name for one of its segments.
py::object make_callee(const std::shared_ptr<Wrapper>& wrapper, py::object target, py::object info,
                       std::optional<std::string> segment);
/// Resets the wrapper, and has its callees forget the stores that they have learned.
void reset_with_stores(Wrapper& wrapper);
/// Throws TypeError for anything else.
Callee& to_callee(py::handle object);

void bind_dry_run(py::module_& parent);
/// Binds `Wrapper`, its options and its report, and what the walk over state asks of the engine.
void bind_wrapper(py::module_& module);

}  // namespace cudagraph_ext::detail
