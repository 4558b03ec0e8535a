#include "views.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace cudagraph_ext::detail {

int64_t element_count(std::span<const int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

std::vector<size_t> memory_order(const View& view) {
  std::vector<size_t> dims;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] > 1) dims.push_back(dim);
  }
  std::ranges::stable_sort(dims, std::greater(), [&](size_t dim) { return view.strides[dim]; });
  return dims;
}

bool is_nested(const View& view) {
  const std::vector<size_t> dims = memory_order(view);
  int64_t span = 1;
  for (size_t i = dims.size(); i-- > 0;) {
    if (view.strides[dims[i]] < span) return false;
    span += (view.sizes[dims[i]] - 1) * view.strides[dims[i]];
  }
  return true;
}

bool is_dense(const View& view) {
  return view.span_bytes() == element_count(view.sizes) * view.item_bytes() && is_nested(view);
}

bool is_contiguous(const View& view) {
  return is_dense(view) && std::ranges::is_sorted(memory_order(view));
}

bool have_same_elements(const View& one, const View& other) {
  return one.buffer == other.buffer && one.offset == other.offset && one.sizes == other.sizes &&
         one.strides == other.strides && one.dtype == other.dtype;
}

bool covers(const View& outer, const View& inner) {
  if (outer.buffer != inner.buffer || outer.dtype != inner.dtype) return false;
  const int64_t before = (inner.offset - outer.offset) * outer.item_bytes();
  return have_same_elements(outer, inner) ||
         (before >= 0 && before + inner.span_bytes() <= outer.span_bytes() && is_dense(outer));
}

}  // namespace cudagraph_ext::detail
