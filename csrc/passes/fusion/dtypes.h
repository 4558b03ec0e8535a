#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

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

}  // namespace cudagraph_ext::detail
