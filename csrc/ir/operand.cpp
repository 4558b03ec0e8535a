#include "operand.h"

#include <algorithm>
#include <cstdlib>

namespace cudagraph_ext::detail {

// The first number in a dtype's name is its bits, and those with fewer than eight fill a byte.
int64_t View::item_bytes() const {
  const size_t digits = dtype.find_first_of("0123456789");
  if (digits == std::string::npos) return 1;
  return std::max<int64_t>(1, std::strtoll(dtype.c_str() + digits, nullptr, 10) / 8);
}

int64_t View::span_bytes() const {
  if (std::ranges::count(sizes, 0) > 0) return 0;
  int64_t elements = 1;
  for (size_t i = 0; i < sizes.size(); ++i) elements += (sizes[i] - 1) * strides[i];
  return elements * item_bytes();
}

std::vector<int64_t> contiguous_strides(const std::vector<int64_t>& sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(sizes[i - 1], 1);
  }
  return strides;
}

}  // namespace cudagraph_ext::detail
