#pragma once

#include <torch/csrc/autograd/function.h>

#include <functional>
#include <vector>

// Results of a replay hang side by side on one node. If one of them went into another, whoever
// waits for its gradient would miss the part that comes that way.

namespace cudagraph_ext::detail {

constexpr const char* kInnerHookCause =
    "returns a tensor that went into another result, and its gradient is hooked, retained or asked "
    "for";

/// The roots that are reached from another.
torch::autograd::edge_list inner_roots(const torch::autograd::edge_list& roots);

/// Calls `notify` if a backward pass finds a hook on such a result of an eager call.
void on_inner_hook(at::TensorList results, const std::function<void()>& notify);

/// For the node of a replay: calls `notify` if a pass is to return the gradient of one of its
/// `inner` results, and has one for another result. Autograd need not run the node for that.
void on_inner_request(torch::autograd::Node& node, std::vector<size_t> inner,
                      std::function<void()> notify);

/// Whether one of those two functions has added it.
bool is_finder(const torch::autograd::FunctionPreHook& hook);

}  // namespace cudagraph_ext::detail
