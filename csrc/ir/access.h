#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <vector>

namespace cudagraph_ext::detail {

enum class Use : uint8_t {
  Read,
  Write,     ///< An operator that changes a tensor in place has a Read beside its Write.
  Allocate,  ///< What the range held before is gone. An operator with nodes also writes it.
};

/// One use of the device addresses [begin, end).
struct Access {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  Use use = Use::Read;

  auto operator<=>(const Access&) const = default;
};

inline bool meet(const Access& one, const Access& other) {
  return one.begin < other.end && other.begin < one.end;
}

/// Sorts them, and drops repeats.
inline void tidy(std::vector<Access>& accesses) {
  std::ranges::sort(accesses);
  accesses.erase(std::ranges::unique(accesses).begin(), accesses.end());
}

}  // namespace cudagraph_ext::detail
