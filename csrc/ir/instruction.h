#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "access.h"

namespace cudagraph_ext::detail {

/// An outermost operator of a captured call. Operators are listed in the order in which they ran.
struct Instruction {
  std::string name{};    ///< "aten::linear"; empty for kernels that no operator launched.
  std::string module{};  ///< "encoder.layer.3"; in a backward pass, the forward's module.
  std::string region{};  ///< Nested regions are joined with dots.
  std::vector<Access> accesses{};
  /// Its nodes are [first_node, end_node) in creation order. A view or an `empty` has none.
  uint32_t first_node = 0;
  uint32_t end_node = 0;
  /// False if it may touch memory that `accesses` does not list, or ran on a stream of the user's.
  bool understood = true;
  double flops = 0;  ///< Estimated for products, convolutions and attention; otherwise zero.

  /// "aten::linear in 'encoder'"
  [[nodiscard]] std::string str() const {
    return module.empty() ? name : name + " in '" + module + "'";
  }
};

}  // namespace cudagraph_ext::detail
