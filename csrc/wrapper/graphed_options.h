#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../graph/kernel_node_attribute.h"
#include "../ir/node_filter.h"
#include "padding/pad.h"

namespace cudagraph_ext {

/// The options of a wrapper; `graphed` in Python has the same.
struct GraphedOptions {
  std::optional<std::string> name;
  int64_t warmup = 2;
  bool strict = false;
  std::optional<int64_t> max_graphs;  ///< If not given, only memory bounds the cache.
  std::optional<int64_t> max_memory;  ///< Bytes; a quarter of the device's if not given.
  bool optimize = true;
  std::vector<std::pair<NodeFilter, KernelNodeAttribute>> attributes;
  std::vector<Pad> pad{};
  bool fuse = true;  ///< Only with `optimize`.

  /// Throws `std::invalid_argument` for a value that is out of range.
  void validate() const;
};

}  // namespace cudagraph_ext
