#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/SmallVector.h>

#include <shared_mutex>
#include <span>
#include <vector>

#include "../../driver/copy.h"

namespace at {
struct CUDAGeneratorImpl;
}

namespace cudagraph_ext::detail {

/// How a graph draws from one generator: its kernels read a seed and an offset from two words of
/// the graph's own, so graphs on different streams never share them.
struct RngState {
  at::Generator generator;
  int64_t* seed = nullptr;
  int64_t* offset = nullptr;
  uint64_t increment = 0;
  uint64_t drawn = 0;  ///< By the graph's earlier launch steps, from which its kernels count on.
};

using RngStates = std::vector<RngState>;

at::CUDAGeneratorImpl& impl_of(const at::Generator& generator);

/// Appends the two stores for each RNG state that a head Transfer must make, with zeros for values.
void append_placeholders(const RngStates& rng_states, std::vector<Copy>& copies);

/// Appends those stores for one launch, and advances the generators as the eager call would.
void append_positions(const RngStates& rng_states, c10::SmallVectorImpl<Copy>& copies);

/// Undoes that, but for a generator from which another thread has drawn since. `stores` are those
/// that were appended.
void take_back_positions(const RngStates& rng_states, std::span<const Copy> stores);

/// What is drawn between two moments of one capture.
RngStates drawn_between(const RngStates& earlier, RngStates later);

/// Whether cuDNN's RNNs would reseed their dropout on the next eager call, as after `manual_seed`.
bool rnn_dropout_needs_reseeding(c10::DeviceIndex device);

/// Where a generator's sequence stands.
struct Position {
  uint64_t seed = 0;
  uint64_t offset = 0;

  bool operator==(const Position&) const = default;

  static Position of(const at::Generator& generator);
  void restore(const at::Generator& generator) const;
};

/// Held while the capturing thread has lent a generator a state of the graph's; held shared by
/// any other thread that draws.
std::shared_mutex& generator_gate();

}  // namespace cudagraph_ext::detail
