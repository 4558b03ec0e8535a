#pragma once

#include <ATen/core/Generator.h>
#include <ATen/cuda/CUDAGraph.h>

#include <vector>

#include "versions.h"

namespace cudagraph_ext::detail::compat {

/// Whether all graphs read a generator's seed and offset from the same two words on the device.
/// Later releases keep a state for each capture.
constexpr bool kGraphsShareGeneratorState = CUDAGRAPH_EXT_TORCH < 212;

/// Torch's graph, which is never instantiated. It routes allocations to a pool during a capture,
/// and owns the generators' words.
class TorchGraph : public at::cuda::CUDAGraph {
 public:
  /// The most that a capture may draw from. Torch 2.16 has the same limit.
  static constexpr size_t kMostGenerators = 8;

  TorchGraph() : CUDAGraph(true) {}

  /// `capture_end`, without its warning of an empty graph.
  void end_quietly();

  /// Where graphs share a generator's state, this lets a capture that has yet to begin draw from
  /// it.
  void register_generator(const at::Generator& generator);

  // These serve where each capture has its own.

  /// Call it on the caller's stream, before the capture begins.
  void reserve_generator_states();
  /// Gives a generator its state for this capture, unless it has one. The current stream must be
  /// capturing. Torch may dispatch operators for this, and allocate outside the pool.
  void admit(const at::Generator& generator);
  /// How many generators have a state, whether they were admitted or torch gave them one.
  [[nodiscard]] size_t generator_count() const;

 private:
  std::vector<at::Tensor> spare_words_;
};

}  // namespace cudagraph_ext::detail::compat
