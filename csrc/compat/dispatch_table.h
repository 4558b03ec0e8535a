#pragma once

#include <vector>

#include "extensions.h"

namespace c10 {
struct OperatorName;
}

namespace cudagraph_ext::detail {

/// The memory that changes when another kernel is registered for an operator on the GPU. Each
/// extent may be read only while those before it are unchanged.
std::vector<Extent> kernel_entries(const c10::OperatorName& name);

/// Where those kernels have their code and their closures.
NativeFunction native_kernels(const c10::OperatorName& name);

/// Those of all operators, in order.
std::vector<uintptr_t> words_of_operator_handles();

}  // namespace cudagraph_ext::detail
