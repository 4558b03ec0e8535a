#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace cudagraph_ext::detail {

/// What an operator does to a tensor that it is given.
enum class Effect : uint8_t { Reads, Overwrites, Updates };

/// A tensor: some elements of a buffer.
struct View {
  uint32_t buffer = 0;
  int64_t offset = 0;  ///< In elements, as the strides are.
  std::vector<int64_t> sizes{};
  std::vector<int64_t> strides{};
  std::string dtype{};  ///< Torch's name, such as "bfloat16".
  Effect effect = Effect::Reads;

  bool operator==(const View&) const = default;

  [[nodiscard]] int64_t item_bytes() const;
  /// From its first element through its last. A strided write leaves the gaps as they were.
  [[nodiscard]] int64_t span_bytes() const;
};

/// The strides of a tensor whose elements lie in order with no gaps.
std::vector<int64_t> contiguous_strides(const std::vector<int64_t>& sizes);

/// An argument or a result. An absent one is `monostate`, and a dtype or a layout is its number. A
/// device or a complex number is the text that torch prints, and anything else the name of its
/// kind.
struct Operand {
  std::variant<std::monostate, bool, int64_t, double, std::string, View, std::vector<Operand>>
      value{};

  bool operator==(const Operand&) const = default;
};

/// Calls `visit` with each view among `operands`, in lists too.
template <class Visit>
void for_each_view(const std::vector<Operand>& operands, Visit&& visit) {
  for (const Operand& operand : operands) {
    if (const auto* view = std::get_if<View>(&operand.value)) visit(*view);
    if (const auto* list = std::get_if<std::vector<Operand>>(&operand.value)) {
      for_each_view(*list, visit);
    }
  }
}

}  // namespace cudagraph_ext::detail
