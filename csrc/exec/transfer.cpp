#include "transfer.h"

#include <algorithm>
#include <utility>

#include "../driver/copy_launch.h"
#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

size_t node_count(size_t copies) {
  return std::max<size_t>(1, (copies + kManyCopies - 1) / kManyCopies);
}

}  // namespace

template <class Apply>
void Transfer::with_parameters(size_t node, Apply apply) const {
  const bool stamps = node == (end_ == End::Head ? 0 : node_count(copies_.size()) - 1);
  ClockState* clock = stamps ? state_ : nullptr;
  ClockReading* published = end_ == End::Tail ? published_ : nullptr;
  const auto copies = share_of(copies_, node);
  if (copies.size() <= kFewCopies) {
    with_copy_launch<kFewCopies>(copies, clock, published, apply);
  } else {
    with_copy_launch<kManyCopies>(copies, clock, published, apply);
  }
}

Transfer::Transfer(cudaGraph_t graph, End end, std::span<const Copy> copies, const Clock* clock)
    : end_(end),
      state_(clock != nullptr ? clock->state_ : nullptr),
      published_(clock != nullptr ? clock->published_ : nullptr),
      copies_(copies.begin(), copies.end()) {
  for (size_t i = 0; i < node_count(copies.size()); ++i) {
    cudaGraphNode_t node = nullptr;
    with_parameters(i, [&](const cudaKernelNodeParams& launch) {
      check(cudaGraphAddKernelNode(&node, graph, i == 0 ? nullptr : &nodes_.back(), i == 0 ? 0 : 1,
                                   &launch),
            "add a transfer node");
    });
    nodes_.push_back(node);
  }
}

void Transfer::point(cudaGraphExec_t exec, std::span<const Copy> copies) {
  const bool current = std::exchange(current_, false);
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const auto wanted = share_of(copies, i);
    if (current && std::ranges::equal(wanted, share_of(copies_, i))) continue;
    std::ranges::copy(wanted, copies_.data() + i * kManyCopies);
    with_parameters(i, [&](const cudaKernelNodeParams& launch) {
      check(cudaGraphExecKernelNodeSetParams(exec, nodes_[i], &launch),
            "point a graph at this call's tensors");
    });
  }
  current_ = true;
}

}  // namespace cudagraph_ext::detail
