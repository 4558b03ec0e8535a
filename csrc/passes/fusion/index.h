#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace cudagraph_ext::detail {

/// `variable / divisor % extent`
struct Digit {
  uint32_t variable = 0;
  int64_t divisor = 1;
  int64_t extent = 1;

  auto operator<=>(const Digit&) const = default;
};

/// A whole number that a thread computes: a constant, plus positive multiples of digits. Equal
/// numbers nearly always have one form, in which most divisions of a reshape have cancelled.
struct Index {
  std::map<Digit, int64_t> terms{};
  int64_t constant = 0;  ///< Also its lowest value.

  auto operator<=>(const Index&) const = default;

  [[nodiscard]] int64_t highest() const;
  [[nodiscard]] Index plus(int64_t number) const { return {terms, constant + number}; }
  /// The greatest divisor of `number` that divides every term.
  [[nodiscard]] int64_t common_factor(int64_t number) const;
};

using Coordinates = std::vector<Index>;

/// Arithmetic on indices. It owns their variables.
class Indexer {
 public:
  struct Variable {
    int64_t extent = 1;                 ///< It is at least 0, and less than this.
    std::optional<Index> definition{};  ///< Of one that stands for a sum.
    bool clamped = false;               ///< Its definition may leave its range, but it does not.

    auto operator<=>(const Variable&) const = default;
  };

  /// An index that was forced into a range.
  struct Clamped {
    Index index;
    bool never = false;  ///< It was outside for certain.
    /// Unless that is certain, it was inside if `first` lies in [0, second).
    std::optional<std::pair<Index, int64_t>> test{};
  };

  [[nodiscard]] const Variable& operator[](uint32_t variable) const { return variables_[variable]; }
  uint32_t add_variable(int64_t extent);
  /// A variable's value.
  [[nodiscard]] Index whole(uint32_t variable) const;

  /// `sum + factor * more`, for a factor that is not negative.
  [[nodiscard]] Index add(Index sum, const Index& more, int64_t factor = 1) const;
  /// The quotient and the remainder of an index that is never negative.
  std::pair<Index, Index> divide(const Index& index, int64_t divisor);
  Clamped clamp(const Index& index, int64_t extent);

 private:
  uint32_t define(Variable variable);
  bool simplify_once(Index& index) const;

  std::vector<Variable> variables_;
  std::map<Variable, uint32_t> defined_;
};

}  // namespace cudagraph_ext::detail
