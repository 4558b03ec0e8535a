#pragma once

#include <string>
#include <string_view>

#include "program.h"

namespace cudagraph_ext::detail {

/// The text form, which docs/contributing.md describes. `parse` gives the program back.
std::string to_text(const Program& program);

/// Throws `std::invalid_argument`, with the line and what was expected there.
Program parse(std::string_view text);

}  // namespace cudagraph_ext::detail
