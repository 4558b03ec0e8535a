#include "costs.h"

#include <algorithm>
#include <vector>

namespace cudagraph_ext::detail {
namespace {

/// A lookup or a strided view spans far more memory than it touches; its threads tell how much.
constexpr double kMostBytesPerThread = 256;
/// A lone block gets more of the memory system than its share of the multiprocessors.
constexpr double kLeastShare = 1.0 / 32;

/// Nested operators list the same tensors again, so each address is counted once.
double distinct_bytes(const Instruction& op, bool reads_only) {
  std::vector<Access> ranges = op.accesses;
  if (reads_only) std::erase_if(ranges, [](const Access& a) { return a.use != Use::Read; });
  std::ranges::sort(ranges, {}, &Access::begin);
  uintptr_t bytes = 0;
  uintptr_t counted_to = 0;
  for (const Access& range : ranges) {
    const uintptr_t begin = std::max(range.begin, counted_to);
    if (range.end <= begin) continue;
    bytes += range.end - begin;
    counted_to = range.end;
  }
  return static_cast<double>(bytes);
}

}  // namespace

double estimate_cost(const Instruction& op, std::span<const NodeFacts> nodes,
                     const Tuning& tuning) {
  double widest = 0;
  double threads = 0;
  for (const NodeFacts& node : nodes) {
    widest = std::max(widest, static_cast<double>(node.blocks));
    threads += static_cast<double>(node.blocks) * node.threads_per_block;
  }
  // Most of what a product may write is a workspace that it hardly uses.
  const bool product = op.flops > 0;
  double bytes = distinct_bytes(op, product);
  if (threads > 0) bytes = std::min(bytes, threads * kMostBytesPerThread);

  const double share =
      widest > 0 ? std::clamp(widest / tuning.multiprocessors, kLeastShare, 1.0) : 1;
  const double work = bytes / tuning.bytes_per_us + op.flops / tuning.flops_per_us;
  return static_cast<double>(nodes.size()) * tuning.node_us + (product ? tuning.product_us : 0) +
         work / share;
}

}  // namespace cudagraph_ext::detail
