#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "../../ir/program.h"

namespace cudagraph_ext::detail {

/// The dtypes that generated kernels know, in the order in which torch promotes them. They lack
/// float64: its NaNs keep an operand's bits, and which operand's is the compiler's choice.
enum class Category : uint8_t { Unknown, Boolean, Integer, Floating };

Category category_of(std::string_view dtype);
bool is_16_bit_float(std::string_view dtype);
/// The dtype that torch computes in.
inline std::string_view widened(std::string_view dtype) {
  return is_16_bit_float(dtype) ? "float32" : dtype;
}
/// Torch's `result_type` of some views and numbers.
std::string promote(std::span<const Operand* const> operands);

int64_t element_count(std::span<const int64_t> sizes);
/// Its dimensions with more than one element, from the largest stride to the smallest.
std::vector<size_t> memory_order(const View& view);
/// Whether each dimension steps over all of the next, so that no two elements share an address.
bool is_nested(const View& view);
/// Whether its elements fill its span, in any order.
bool is_dense(const View& view);
bool is_contiguous(const View& view);
bool have_same_elements(const View& one, const View& other);
/// Its span.
Access access_to(const View& view, std::span<const Buffer> buffers, Use use);

inline bool meet(const Access& one, const Access& other) {
  return one.begin < other.end && other.begin < one.end;
}

/// Whether `outer` has every element of `inner`, as far as is easy to tell.
bool covers(const View& outer, const View& inner);

}  // namespace cudagraph_ext::detail
