#pragma once

#include <cstdlib>
#include <string_view>

namespace cudagraph_ext::detail {

/// Whether an environment variable is 1.
inline bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace cudagraph_ext::detail
