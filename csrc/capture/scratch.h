#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "../trace/tracer.h"

namespace cudagraph_ext::detail {

/// The tensors that a capture's operators allocate, for a call whose kernels may miss the capture.
/// Such a kernel runs at once, on memory that nothing has written yet.
class Scratch {
 public:
  /// Notes an operator's new results. Those of whole numbers are zeroed, as they may be indices.
  void after(const RunningOperator& op);
  /// Fills them with what no kernel would have left there, and yet is safe to compute with.
  void poison(cudaStream_t stream) const;

 private:
  struct Block {
    Extent extent;
    bool floating = false;
  };

  std::vector<Block> blocks_;
};

}  // namespace cudagraph_ext::detail
