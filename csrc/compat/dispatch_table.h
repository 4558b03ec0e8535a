#pragma once

#include <vector>

#include "extent.h"

namespace c10 {
struct OperatorName;
}

namespace cudagraph_ext::detail {

/// The memory that changes when another kernel is registered for an operator on the GPU. Each
/// extent may be read only while those before it are unchanged.
std::vector<Extent> kernel_entries(const c10::OperatorName& name);

}  // namespace cudagraph_ext::detail
