#include "leaf_streams.h"

#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/autograd/function.h>

namespace cudagraph_ext::detail {

void move_leaves(const Outside& outside, c10::cuda::CUDAStream stream,
                 std::optional<c10::cuda::CUDAStream> from) {
  const c10::cuda::CUDAStreamGuard guard(stream);
  for (const OutsideTensor& held : outside.tensors) {
    if (!held.requires_grad) continue;
    const at::Tensor leaf(held.tensor.lock());
    if (!leaf.defined() || leaf.device() != stream.device()) continue;
    const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
    if (!node || (from && node->stream() != from->unwrap())) continue;
    node->clear_input_metadata();
    node->add_input_metadata(leaf);
  }
}

}  // namespace cudagraph_ext::detail
