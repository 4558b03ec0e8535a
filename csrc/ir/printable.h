#pragma once

#include <array>
#include <string>
#include <string_view>

namespace cudagraph_ext::detail {

/// A user's text with its control characters escaped, so that it stays on one line of a log.
std::string printable(std::string_view text);
/// `printable`, between single quotes.
std::string in_quotes(std::string_view text);

/// How a message about a wrapper names it.
inline std::string wrapper_called(std::string_view name) { return "wrapper " + in_quotes(name); }

/// Of an error's text: its own words, without the stack that may follow them.
inline std::string first_line(std::string_view text) {
  return std::string(text.substr(0, text.find('\n')));
}

/// "(2, 1, 1)"
template <class Number>
std::string spell(const std::array<Number, 3>& extent) {
  return "(" + std::to_string(extent[0]) + ", " + std::to_string(extent[1]) + ", " +
         std::to_string(extent[2]) + ")";
}

}  // namespace cudagraph_ext::detail
