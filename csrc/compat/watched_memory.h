#pragma once

#include <span>
#include <string>
#include <vector>

#include "extent.h"

namespace cudagraph_ext::detail {

/// A guard on host memory that native code keeps, by its bytes.
class WatchedMemory {
 public:
  /// As they are now.
  void add(std::span<const Extent> extents);

  /// Reads the extents in the order of their adding, up to the first that differs. With a `shift`,
  /// it reads that many bytes further on.
  [[nodiscard]] bool holds(uintptr_t shift = 0) const;

 private:
  std::vector<Extent> extents_;
  std::string bytes_;  ///< Of one extent after the other.
};

}  // namespace cudagraph_ext::detail
