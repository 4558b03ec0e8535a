#pragma once

// The small differences between releases of torch. The others are in torch_graph.h and blas.h, and
// its flags are listed in wrapper/modes.cpp.

#include <c10/util/ThreadLocalDebugInfo.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/version.h>

#include <cstddef>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

/// For `#if`: 212 is torch 2.12.
#define CUDAGRAPH_EXT_TORCH (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)

namespace cudagraph_ext::detail::compat {

/// The key under which the tracer follows a call to autograd's threads.
template <class Kind = c10::DebugInfoKind>
Kind tracer_kind() {
  if constexpr (std::is_enum_v<Kind>) {
    return static_cast<Kind>(0xC6);
  } else {
    static constexpr std::string_view kName = "cudagraph_ext";
    return Kind(&kName);
  }
}

/// The key under which the skipping of disabled operators does the same.
template <class Kind = c10::DebugInfoKind>
Kind skipping_kind() {
  if constexpr (std::is_enum_v<Kind>) {
    return static_cast<Kind>(0xC7);
  } else {
    static constexpr std::string_view kName = "cudagraph_ext.skipping";
    return Kind(&kName);
  }
}

/// The backward pass that this thread is running. Torch exports only the way to one of its members.
inline torch::autograd::GraphTask& current_graph_task() {
  using torch::autograd::GraphTask;
  const auto* member = torch::autograd::get_current_graph_task_nodes_in_graph();
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  const char* task = reinterpret_cast<const char*>(member) - offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  return *reinterpret_cast<GraphTask*>(const_cast<char*>(task));
}

/// Autograd nodes were held by `shared_ptr`, and are now intrusive.
template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace cudagraph_ext::detail::compat
