#include "dtypes.h"

#include <algorithm>
#include <array>

#include "../../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

std::string_view promote_two(std::string_view one, std::string_view other) {
  constexpr std::array<std::string_view, 10> kOrder = {
      "", "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"};
  if (std::ranges::find(kOrder, one) > std::ranges::find(kOrder, other)) std::swap(one, other);
  if (one == "uint8" && other == "int8") return "int16";
  return one == "float16" && other == "bfloat16" ? "float32" : other;
}

}  // namespace

bool is_16_bit_float(std::string_view dtype) { return dtype == "float16" || dtype == "bfloat16"; }

Category category_of(std::string_view dtype) {
  if (dtype == "bool") return Category::Boolean;
  if (is_one_of(dtype, {"uint8", "int8", "int16", "int32", "int64"})) return Category::Integer;
  return widened(dtype) == "float32" ? Category::Floating : Category::Unknown;
}

// A tensor without dimensions, and after it a number, counts only if it is of a higher category. A
// floating number then gives the default dtype, which a program does not record.
std::string promote(std::span<const Operand* const> operands) {
  std::array<std::string_view, 3> ranks{};
  for (const Operand* operand : operands) {
    const auto* view = std::get_if<View>(&operand->value);
    std::string_view& rank = ranks.at(view == nullptr ? 2 : view->sizes.empty() ? 1 : 0);
    rank = promote_two(rank, view != nullptr ? std::string_view(view->dtype)
                             : std::holds_alternative<double>(operand->value)  ? "float32"
                             : std::holds_alternative<int64_t>(operand->value) ? "int64"
                                                                               : "bool");
  }
  const auto best = std::ranges::max_element(ranks, {}, category_of);
  return std::string(best == &ranks.back() && *best == "float32" ? "" : *best);
}

}  // namespace cudagraph_ext::detail
