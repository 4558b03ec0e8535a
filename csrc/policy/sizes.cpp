#include "sizes.h"

#include <algorithm>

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

}  // namespace cudagraph_ext::detail
