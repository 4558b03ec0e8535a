#pragma once

#include <optional>
#include <string_view>

#include "native_calls.h"

namespace cudagraph_ext::detail {

/// The role of a native function with this dotted name, if it is listed.
std::optional<NativeRole> listed_role(std::string_view name);

}  // namespace cudagraph_ext::detail
