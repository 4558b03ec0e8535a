#pragma once

#include <ATen/core/function.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "../../wrapper/call.h"

namespace cudagraph_ext::detail {

/// The TorchScript class through which a module from `cg.script` reaches its wrapper. Saved files
/// hold this name.
inline constexpr const char* kSavedWrapperClass = "__torch__.torch.classes.cudagraph_ext.Wrapper";

/// The first thing in a TorchScript function, or in what it calls, that a replay would skip and
/// that leaves no mark on a tensor or an attribute. It passes over the branches that `self`'s flags
/// turn off.
std::optional<Reason> first_side_effect(const torch::jit::Function& function,
                                        std::optional<c10::IValue> self);

/// Reads module names and source lines off the interpreter's frames while this thread runs
/// `function`, which must outlive the monitor. It knows none unless that is a TorchScript method.
std::unique_ptr<EffectMonitor> make_script_monitor(const torch::jit::Function& function);

/// After this many calls with one signature, the last has run the plan that TorchScript's executor
/// keeps. A wrapper's `warmup` must be no less, or it would capture a plan that is then replaced.
int64_t script_settling_calls();

}  // namespace cudagraph_ext::detail
