#include "norms.h"

namespace cudagraph_ext::detail {
namespace {

at::Tensor as_numbers(const at::Tensor& tensor) {
  return tensor.to(at::kCUDA, tensor.is_complex() ? at::kComplexFloat : at::kFloat)
      .nan_to_num(0, 0, 0);
}

}  // namespace

double norm_of(const at::Tensor& tensor) {
  return as_numbers(tensor).abs().norm(2, at::kDouble).item<double>();
}

double distance(const at::Tensor& one, const at::Tensor& other) {
  return norm_of(as_numbers(one).sub(as_numbers(other)));
}

}  // namespace cudagraph_ext::detail
