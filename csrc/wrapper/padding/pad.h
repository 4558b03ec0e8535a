#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace cudagraph_ext {

/// One dimension in which some arguments are padded alike, so that many shapes share a graph.
struct Pad {
  /// A tensor argument, by its name or else by its place. A method's `self` does not count.
  struct Argument {
    std::optional<std::string> name{};
    int64_t position = 0;
    double value = 0;  ///< What it is padded with.

    /// "'input_ids'" or "0"
    [[nodiscard]] std::string str() const;
  };

  std::vector<Argument> arguments{};
  int64_t dim = 0;
  /// In ascending order; a larger size is not padded. If empty, a ladder that wastes at most a
  /// quarter.
  std::vector<int64_t> sizes{};

  /// Throws `std::invalid_argument` for what no call could make right.
  void validate() const;
};

}  // namespace cudagraph_ext
