#pragma once

#include <ATen/core/function.h>
#include <ATen/core/ivalue.h>

#include <memory>

#include "../../wrapper/graphed_options.h"
#include "../../wrapper/wrapper.h"

namespace cudagraph_ext::detail {

/// Calls `function` through `wrapper`. `arguments` are complete and in the schema's order, and a
/// method's begin with its `self`.
c10::IValue call_script(Wrapper& wrapper, std::shared_ptr<torch::jit::Function> function,
                        torch::jit::Stack arguments);

/// The same for a method, which `self` keeps alive.
c10::IValue call_method(Wrapper& wrapper, torch::jit::Function& method,
                        torch::jit::Stack arguments);

/// A wrapper for TorchScript methods, which warms up at least until their executor has settled.
std::shared_ptr<Wrapper> make_script_wrapper(GraphedOptions options);

/// Throws `std::invalid_argument` if a pad has an argument that `method` lacks.
void check_pads(const GraphedOptions& options, const torch::jit::Function& method);

}  // namespace cudagraph_ext::detail
