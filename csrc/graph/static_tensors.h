#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>
#include <mutex>
#include <vector>

namespace cudagraph_ext::detail {

/// The tensors through which `torch.ops.cudagraph_ext.run` feeds and reads a capture. Clones share
/// them, as they share the memory.
struct StaticTensors {
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  std::mutex mutex;  ///< Held from the copies in to the copies out.
};

}  // namespace cudagraph_ext::detail
