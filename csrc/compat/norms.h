#pragma once

#include <ATen/core/Tensor.h>

namespace cudagraph_ext::detail {

/// The Euclidean norm of a tensor of any dtype, and that of the difference of two. Only finite
/// values count.
double norm_of(const at::Tensor& tensor);
double distance(const at::Tensor& one, const at::Tensor& other);

}  // namespace cudagraph_ext::detail
