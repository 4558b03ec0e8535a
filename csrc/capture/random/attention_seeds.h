#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include "../../trace/tracer.h"

namespace cudagraph_ext::detail {

/// Memory-efficient attention saves its dropout's seed and offset on the GPU when it is captured,
/// and on the CPU otherwise. Its backward pass expects the same, going by whether that is captured,
/// and would read GPU memory from the CPU. After a captured forward operator, this gives its
/// autograd node hooks that show it the two words on the CPU whenever it runs eagerly.
void guard_attention_seeds(const RunningOperator& op);

/// Whether a hook is one of those.
bool is_attention_seed_hook(const torch::autograd::FunctionPreHook& hook);
bool is_attention_seed_hook(const torch::autograd::FunctionPostHook& hook);

}  // namespace cudagraph_ext::detail
