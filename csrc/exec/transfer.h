#pragma once

#include <span>
#include <vector>

#include "../driver/copy.h"
#include "clock.h"

namespace cudagraph_ext::detail {

/// The hidden kernel nodes at one end of a graph. They make a list of copies, which can be pointed
/// elsewhere for each launch, and stamp a clock.
class Transfer {
 public:
  enum class End : uint8_t { Head, Tail };

  /// Adds a chain of nodes to `graph`; the caller joins `first()` and `last()` to the rest.
  /// `clock` may be null.
  Transfer(cudaGraph_t graph, End end, std::span<const Copy> copies, const Clock* clock);

  [[nodiscard]] cudaGraphNode_t first() const { return nodes_.front(); }
  [[nodiscard]] cudaGraphNode_t last() const { return nodes_.back(); }
  [[nodiscard]] const std::vector<cudaGraphNode_t>& nodes() const { return nodes_; }

  /// The number of its copies.
  [[nodiscard]] size_t size() const { return copies_.size(); }

  /// Sets the copies of the next launches of `exec`, which was instantiated from this graph. Their
  /// number is that given at first. Does nothing for copies that did not change.
  void point(cudaGraphExec_t exec, std::span<const Copy> copies);

  /// Makes the next `point` set every node, as it must after an update.
  void forget() { current_ = false; }

 private:
  template <class Apply>
  void with_parameters(size_t node, Apply apply) const;

  End end_;
  ClockState* state_;
  ClockReading* published_;
  std::vector<Copy> copies_;
  std::vector<cudaGraphNode_t> nodes_;
  bool current_ = true;
};

}  // namespace cudagraph_ext::detail
