#include "sizes.h"

#include <algorithm>
#include <bit>

namespace cudagraph_ext::detail {
namespace {

/// Among eager code, whose data fills the caches, a replay costs as much as two operators.
constexpr size_t kFewestOperators = 3;
/// Copying this much takes the GPU about as long as launching a kernel takes the host.
constexpr size_t kCopiedBytesPerOperator = size_t{3} << 20;
/// What overlap may add to a graph's memory.
constexpr int64_t kOverlapBytes = int64_t{128} << 20;

}  // namespace

FallbackKind weigh_segment(const CallSize& size) {
  // One operator may be many kernels, as an RNN is; then it allocates a lot.
  const size_t operators = std::max(size.launches, size.allocations / 3);
  if (operators < kFewestOperators) return FallbackKind::TooSmall;
  return size.copied_bytes <= operators * kCopiedBytesPerOperator ? FallbackKind::None
                                                                  : FallbackKind::Eager;
}

bool has_room_for_overlap(int64_t room) { return room >= kOverlapBytes; }

bool must_empty_cache(int64_t growth, int64_t free) { return free < 2 * growth + kOverlapBytes; }

int64_t executable_bytes(size_t nodes) {
  constexpr int64_t kFixedBytes = 64 << 10;
  constexpr int64_t kBytesPerNode = 16 << 10;
  return kFixedBytes + static_cast<int64_t>(nodes) * kBytesPerNode;
}

size_t spare_segment(size_t total, size_t segment) { return std::max(total / 5, 3 * segment); }

std::optional<int64_t> padded_size(int64_t size, std::span<const int64_t> sizes) {
  if (!sizes.empty()) {
    const auto next = std::ranges::lower_bound(sizes, size);
    return next == sizes.end() ? std::nullopt : std::optional(*next);
  }
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  if (size == octave) return size;
  // Among small sizes, fewer rungs waste no more than a quarter.
  if (octave >= 16 && size <= octave / 4 * 5) return octave / 4 * 5;
  if (octave >= 4 && size <= octave / 2 * 3) return octave / 2 * 3;
  return 2 * octave;
}

}  // namespace cudagraph_ext::detail
