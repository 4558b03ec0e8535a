#include "pad.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "../../ir/printable.h"

namespace cudagraph_ext {

std::string Pad::Argument::str() const {
  return name ? detail::in_quotes(*name) : std::to_string(position);
}

void Pad::validate() const {
  if (arguments.empty()) throw std::invalid_argument("a Pad needs at least one argument to pad.");
  for (const Argument& argument : arguments) {
    if (argument.position >= 0) continue;
    throw std::invalid_argument("a Pad counts arguments from 0, and found " + argument.str() + ".");
  }
  if (!sizes.empty() && sizes[0] < 1) {
    throw std::invalid_argument("a Pad's sizes must be at least 1, not " +
                                std::to_string(sizes[0]) + ".");
  }
  const auto fall = std::ranges::adjacent_find(sizes, std::greater_equal());
  if (fall == sizes.end()) return;
  throw std::invalid_argument("a Pad's sizes must be in ascending order, but " +
                              std::to_string(fall[1]) + " follows " + std::to_string(fall[0]) +
                              ".");
}

}  // namespace cudagraph_ext
