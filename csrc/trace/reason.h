#pragma once

#include <string>
#include <utility>

namespace cudagraph_ext {

/// Why a call, or a part of it, is not replayed.
struct Reason {
  std::string module;    ///< Empty for the wrapped target itself.
  std::string cause;     ///< Continues "the call ...", as in "reads a value from the GPU".
  std::string location;  ///< The user's "file:line", where it is known.
  std::string remedy;
  double seconds = 0;  ///< In a report: the time of the eager code that it has led to.

  bool operator==(const Reason&) const = default;
};

namespace detail {

/// A reason whose module and line are left for whoever receives it to fill in.
inline Reason because(std::string cause, std::string remedy) {
  return {"", std::move(cause), "", std::move(remedy)};
}

}  // namespace detail
}  // namespace cudagraph_ext
