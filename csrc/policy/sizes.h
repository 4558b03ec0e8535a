#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "cache_policy.h"

namespace cudagraph_ext::detail {

// What a call's size means for its graph.

struct CallSize {
  size_t launches = 0;  ///< Operators that did work on the GPU.
  size_t allocations = 0;
  size_t copied_bytes = 0;  ///< Of its inputs and results.
};

/// `None` if a graph would pay for a segment of this size.
FallbackKind weigh_segment(const CallSize& size);

/// Whether a graph may save so many bytes at each launch, to put them back if a check fails.
inline bool is_cheap_to_undo(size_t bytes) { return bytes <= size_t{4} << 20; }

/// Whether a capture may spend memory on overlap, if `max_memory` leaves `room` beyond its needs.
bool has_room_for_overlap(int64_t room);

/// A capture cannot use the blocks that torch has cached, nor free them. Whether they must go first
/// if the pool is to grow by `growth`, with `free` bytes left on the device.
bool must_empty_cache(int64_t growth, int64_t free);

/// What a graph of so many nodes takes beside its pool, on the GPU and on the host. Torch counts
/// neither.
int64_t executable_bytes(size_t nodes);

/// Torch never joins a pool's segments, so those that small shapes leave are of no use to larger
/// ones. When a pool of `total` bytes has had to grow by `segment` for a new shape, this is the
/// size of one more segment, from which that shape's other tensors are cut, and those of the next.
size_t spare_segment(size_t total, size_t segment);

/// The size that `size` is padded to: the next of `sizes`, which ascend, or else of a ladder with
/// three rungs to the octave. Nothing if it is above the last.
std::optional<int64_t> padded_size(int64_t size, std::span<const int64_t> sizes);

}  // namespace cudagraph_ext::detail
