#pragma once

#include <torch/csrc/jit/api/module.h>

#include <memory>

#include "../../wrapper/graphed_options.h"

namespace cudagraph_ext::detail {

class Wrapper;

/// The method that holds the original `forward` of a module from `with_saved_wrapper`.
inline constexpr const char* kPlainForward = "_cudagraph_ext_forward";

/// A module with `module`'s attributes, children and methods, whose `forward` goes through a
/// wrapper. The wrapper is saved as its options and holds no reference to the module, so whatever
/// loads, moves or changes the module is seen like any other change.
///
/// Throws `std::invalid_argument` for a module that cannot carry one.
torch::jit::Module with_saved_wrapper(const torch::jit::Module& module, GraphedOptions options);

/// Null unless the module came from `with_saved_wrapper`, perhaps by way of a file.
std::shared_ptr<Wrapper> saved_wrapper_of(const torch::jit::Module& module);

}  // namespace cudagraph_ext::detail
