#include "weight_casts.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/variable.h>

namespace cudagraph_ext::detail {

bool casts_outlive_call() {
  at::autocast::increment_nesting();
  const bool in_block = at::autocast::decrement_nesting() > 0;
  return at::autocast::is_autocast_cache_enabled() &&
         (in_block || at::autocast::is_autocast_enabled(at::kCUDA));
}

bool is_cached_by_autocast(const at::Tensor& tensor) {
  return tensor.requires_grad() && tensor.scalar_type() == at::kFloat && tensor.is_leaf() &&
         !tensor.is_view();
}

void WeightCasts::share(const at::Tensor& weight, const at::Tensor& cast) {
  const auto [first, fresh] = casts_.try_emplace(weight.unsafeGetTensorImpl(), cast);
  if (fresh || first->second.scalar_type() != cast.scalar_type()) return;
  cast.unsafeGetTensorImpl()->set_storage_keep_dtype(first->second.storage());
  torch::autograd::impl::set_gradient_edge(cast,
                                           torch::autograd::impl::gradient_edge(first->second));
}

}  // namespace cudagraph_ext::detail
