#include "spelling.h"

#include <algorithm>
#include <cctype>
#include <stdexcept>

namespace cudagraph_ext::detail {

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
