#pragma once

#include <span>
#include <string>
#include <vector>

#include "../compat/extent.h"

namespace cudagraph_ext::detail {

/// A guard on host memory that native code keeps, by its bytes.
class WatchedMemory {
 public:
  /// As they are now.
  void add(std::span<const Extent> extents);
  /// Takes over what another still finds unchanged, in words of four bytes.
  void add_unchanged(const WatchedMemory& other);

  /// Reads the extents in the order of their adding, up to the first that differs.
  [[nodiscard]] bool holds() const;

 private:
  void keep(uintptr_t begin, const char* bytes, size_t count);

  std::vector<Extent> extents_;
  std::string bytes_;  ///< Of one extent after the other.
};

}  // namespace cudagraph_ext::detail
