#pragma once

#include <cstdint>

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

  bool operator==(const Access&) const = default;
};

}  // namespace cudagraph_ext::detail
