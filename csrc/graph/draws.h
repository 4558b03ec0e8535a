#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/SmallVector.h>

#include <vector>

#include "../driver/transfer.h"

namespace cudagraph_ext::detail {

/// How a graph draws from one generator: its kernels read a seed and an offset from two words of
/// the graph's own, so graphs on different streams never share them.
struct Draw {
  at::Generator generator;
  int64_t* seed = nullptr;
  int64_t* offset = nullptr;
  uint64_t increment = 0;
};

using Draws = std::vector<Draw>;

/// Appends the two stores for each draw that a head Transfer must make, with zeros for values.
void append_placeholders(const Draws& draws, c10::SmallVectorImpl<Copy>& copies);

/// Appends those stores for one launch, and advances the generators as the eager call would.
void advance(const Draws& draws, c10::SmallVectorImpl<Copy>& copies);

}  // namespace cudagraph_ext::detail
