#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace cudagraph_ext {

/// Chooses nodes of a graph. The fields that are set combine with "and". Text fields are globs:
/// `*`, `?`, `[a-c]` and `[!a-c]`. A text that equals the label matches too, brackets and all.
struct NodeFilter {
  std::optional<std::string> kind{};    ///< "kernel", "memcpy", ...; in any letter case.
  std::optional<std::string> op{};      ///< "aten::linear", or just "linear".
  std::optional<std::string> module{};  ///< With its descendants; "" is the root, and so all.
  std::optional<std::string> region{};  ///< With the regions nested in it.
  std::optional<std::string> kernel{};  ///< The demangled name.
  std::optional<int64_t> index{};

  bool operator==(const NodeFilter&) const = default;

  /// "op='aten::linear', module='encoder.*'", or "all nodes".
  [[nodiscard]] std::string str() const;
};

namespace detail {

/// The text fields by their names, in the order in which saved wrappers have them.
inline constexpr std::array kTextFilters = {
    std::pair{"kind", &NodeFilter::kind}, std::pair{"op", &NodeFilter::op},
    std::pair{"module", &NodeFilter::module}, std::pair{"region", &NodeFilter::region},
    std::pair{"kernel", &NodeFilter::kernel}};

/// What a filter can see of a node. A label that the node lacks is empty.
struct NodeLabels {
  int64_t index = 0;
  std::string kind{};
  std::string op{};
  std::string module{};
  std::string region{};
  std::string kernel{};
};

/// Takes time proportional to the product of the two lengths at worst.
bool glob_matches(std::string_view pattern, std::string_view text);

bool matches(const NodeFilter& filter, const NodeLabels& labels);

/// For a filter that chose nothing: up to five things that the user may have meant, best first,
/// each written like `module='encoder.layer'`. Where each field matches but no node has them all,
/// they are the labels that do occur beside the other fields.
std::vector<std::string> near_matches(const NodeFilter& filter, std::span<const NodeLabels> nodes);

}  // namespace detail
}  // namespace cudagraph_ext
