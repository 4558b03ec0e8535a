#include "spelling.h"

#include <algorithm>
#include <cctype>
#include <stdexcept>

namespace cudagraph_ext::detail {

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '\n') {
      result += "\\n";
    } else if (code < 0x20 || code == 0x7f) {
      result += {'\\', 'x', kDigits[code / 16], kDigits[code % 16]};
    } else {
      result += letter;
    }
  }
  return result;
}

std::string in_quotes(std::string_view text) { return "'" + printable(text) + "'"; }

size_t parse_choice(std::string_view subject, std::string_view text,
                    std::span<const std::string_view> choices) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::string listed;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (std::ranges::equal(text, choices[i], {}, lower, lower)) return i;
    listed += (i == 0 ? "" : ", ") + std::string(choices[i]);
  }
  throw std::invalid_argument(std::string(subject) + " must be one of " + listed + "; found " +
                              in_quotes(text));
}

}  // namespace cudagraph_ext::detail
