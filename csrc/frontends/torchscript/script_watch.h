#pragma once

#include <ATen/core/function.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>

#include "../../wrapper/call.h"

namespace torch::jit {
struct Module;
}

namespace cudagraph_ext::detail {

/// The instances of TorchScript classes among a call's arguments, `self` first.
using ObjectsOf = std::function<c10::ArrayRef<c10::ivalue::Object*>(Call&)>;

/// Watches the attributes of a call's objects at every depth. If `method` is TorchScript, the watch
/// objects to the side effects in its code.
///
/// A module may own the wrapper that owns the watch, and even a weak reference to an object keeps
/// its attributes alive. So the watch holds none, and finds the objects anew in each call.
std::shared_ptr<Watch> watch_script_objects(Call& call, ObjectsOf objects_of,
                                            const torch::jit::Function* method);

/// The watch for a module that is called through another frontend, which looks at any method but
/// `forward` itself. It keeps the module alive.
std::shared_ptr<Watch> watch_script_module(const torch::jit::Module& module);

}  // namespace cudagraph_ext::detail
