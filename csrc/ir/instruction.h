#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "access.h"
#include "operand.h"

namespace cudagraph_ext::detail {

/// One run of an operator. Only an outermost one has a module, a region, accesses and flops.
struct Instruction {
  std::string name{};    ///< "aten::linear"; empty for kernels that no operator launched.
  std::string module{};  ///< "encoder.layer.3"; in a backward pass, the forward's module.
  std::string region{};  ///< Nested regions are joined with dots.
  /// All device memory that it uses, at any depth and with its workspaces, in `tidy`'s order.
  std::vector<Access> accesses{};
  /// Its nodes are [first_node, end_node) in creation order. A view or an `empty` has none.
  uint32_t first_node = 0;
  uint32_t end_node = 0;
  /// False if it may touch memory that `accesses` does not list, or ran on a stream of the user's.
  bool understood = true;
  double flops = 0;  ///< Estimated for products, convolutions and attention; otherwise zero.

  // These are recorded only in a capture.
  std::string overload{};  ///< "Tensor", of aten::add.Tensor.
  std::vector<Operand> operands{};
  std::vector<Operand> results{};
  /// The operators inside it that launch: aten::addmm, for aten::linear. One that only leads to
  /// others is left out, and they stand in its place.
  std::vector<Instruction> inner{};

  bool operator==(const Instruction&) const = default;

  [[nodiscard]] uint32_t node_count() const { return end_node - first_node; }

  /// "aten::linear in 'encoder'"
  [[nodiscard]] std::string str() const {
    return module.empty() ? name : name + " in '" + module + "'";
  }
};

}  // namespace cudagraph_ext::detail
