#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "reason.h"

namespace cudagraph_ext::detail {

/// A value that a call has read from the GPU and gone on with, which a replay must check.
struct Read {
  static constexpr size_t kMost = 64;
  static constexpr size_t kMostBytes = 256;

  std::string bytes;
  c10::ScalarType dtype = c10::kByte;
  /// If it is one number, and the call would do the same with any from the first to the second.
  std::optional<std::pair<double, double>> range{};
  Reason reason{};  ///< For when it is another.

  [[nodiscard]] bool is_floating() const { return !c10::isIntegralType(dtype, true); }
  /// Such a value is seldom the same twice.
  [[nodiscard]] bool is_exact_float() const { return is_floating() && !range; }

  [[nodiscard]] bool accepts(std::string_view found) const {
    if (!range) return found == bytes;
    const std::optional<double> value = number_in(found);
    return value && range->first <= *value && *value <= range->second;
  }

  /// Nothing for a dtype that is given no range.
  [[nodiscard]] std::optional<double> number_in(std::string_view found) const;
};

}  // namespace cudagraph_ext::detail
