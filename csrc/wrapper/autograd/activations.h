#pragma once

#include <cstdint>

#include "../../trace/tracer.h"

namespace cudagraph_ext::detail {

/// The blocks that a tape holds. A backward pass that does not retain the graph is the last to
/// read them, so its capture may reuse each once it is past the operator that made it. The tape
/// keeps the addresses, which every forward replay fills again.
class Activations {
 public:
  Activations() = default;
  explicit Activations(Births births) : births_(std::move(births)) {}

  /// Gives the pool back the blocks that no node with this sequence number, or a lower one, needs.
  void release_after(uint64_t sequence_number);
  void release_all();
  /// From then on another capture in the pool could overwrite what the tape has yet to read.
  [[nodiscard]] bool released() const { return released_; }

 private:
  void release_last();

  Births births_;
  bool released_ = false;
};

}  // namespace cudagraph_ext::detail
