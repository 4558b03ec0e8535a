#pragma once

#include <cstdint>

namespace cudagraph_ext::detail {

/// The passes' picture of a GPU. Times are in microseconds, and need only be right in
/// proportion to one another.
struct Tuning {
  uint32_t lanes = 4;
  double cross_edge_us = 0.5;  ///< What an edge between two lanes costs over one inside a lane.
  double node_us = 1.6;        ///< A node that does next to nothing.
  double product_us = 1.5;     ///< Filling and draining the pipeline of a product or convolution.
  double bytes_per_us = 2e6;
  double flops_per_us = 3e8;
  double instructions_per_us = 1.5e7;
  double blocks_per_us = 1500;
  uint32_t multiprocessors = 132;
  /// From these sizes on, a thread of a generated kernel takes four elements, or eight of 16 bits.
  int64_t least_elements_for_packs = 16384;
  int64_t least_elements_for_wide_packs = 524288;
  double urgent_slack_us = 1.0;  ///< Work with less slack than this is urgent; zero for none.
  double least_gain = 0.01;      ///< The share of the time that a plan must be expected to save.
  /// Operators are reordered this many at a time, which keeps planning linear whatever they share.
  uint32_t window = 2048;
};

}  // namespace cudagraph_ext::detail
