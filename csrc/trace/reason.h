#pragma once

#include <string>

namespace cudagraph_ext {

/// Why a call, or a part of it, is not replayed.
struct Reason {
  std::string module;    ///< Empty for the wrapped target itself.
  std::string cause;     ///< Continues "the call ...", as in "reads a value from the GPU".
  std::string location;  ///< The user's "file:line", where it is known.
  std::string remedy;

  bool operator==(const Reason&) const = default;
};

}  // namespace cudagraph_ext
