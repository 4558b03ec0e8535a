#include "watched_memory.h"

#include <cstring>

namespace cudagraph_ext::detail {

void WatchedMemory::add(std::span<const Extent> extents) {
  for (const Extent extent : extents) {
    if (extents_.empty() || extents_.back().end != extent.begin) {
      extents_.push_back(extent);
    } else {
      extents_.back().end = extent.end;
    }
    bytes_.append(static_cast<const char*>(pointer(extent.begin)), extent.bytes());
  }
}

bool WatchedMemory::holds(uintptr_t shift) const {
  const char* saved = bytes_.data();
  for (const Extent extent : extents_) {
    if (std::memcmp(pointer(extent.begin + shift), saved, extent.bytes()) != 0) return false;
    saved += extent.bytes();
  }
  return true;
}

}  // namespace cudagraph_ext::detail
