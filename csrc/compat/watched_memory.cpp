#include "watched_memory.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace cudagraph_ext::detail {

void WatchedMemory::keep(uintptr_t begin, const char* bytes, size_t count) {
  if (extents_.empty() || extents_.back().end != begin) extents_.push_back({begin, begin});
  extents_.back().end += count;
  bytes_.append(bytes, count);
}

void WatchedMemory::add(std::span<const Extent> extents) {
  for (const Extent extent : extents) {
    keep(extent.begin, static_cast<const char*>(pointer(extent.begin)), extent.bytes());
  }
}

void WatchedMemory::forget_changed() {
  constexpr size_t kWord = 4;
  const WatchedMemory before = std::exchange(*this, {});
  const char* saved = before.bytes_.data();
  for (const Extent extent : before.extents_) {
    for (uintptr_t at = extent.begin; at < extent.end;) {
      const size_t count = std::min(kWord - at % kWord, extent.end - at);
      if (std::memcmp(pointer(at), saved, count) == 0) keep(at, saved, count);
      at += count;
      saved += count;
    }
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
