#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace cudagraph_ext::detail {

using Words = std::initializer_list<std::string_view>;

inline bool is_one_of(std::string_view name, Words words) {
  return std::ranges::find(words, name) != words.end();
}

inline bool has_one_of(std::string_view name, Words parts) {
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

inline bool starts_with_one_of(std::string_view name, Words prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

}  // namespace cudagraph_ext::detail
