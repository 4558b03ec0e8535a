#include "scanner.h"

#include <algorithm>
#include <stdexcept>

#include "printable.h"

namespace cudagraph_ext::detail {
namespace {

bool is_in_word(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
         (letter >= '0' && letter <= '9') || letter == '_';
}

}  // namespace

bool Scanner::at_end() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r"), rest_.size()));
  return rest_.empty();
}

bool Scanner::at(std::string_view letters) {
  return !at_end() && letters.find(rest_[0]) != letters.npos;
}

bool Scanner::take(std::string_view token) {
  if (at_end() || !rest_.starts_with(token)) return false;
  const std::string_view after = rest_.substr(token.size());
  if (is_in_word(token.back()) && !after.empty() && is_in_word(after[0])) return false;
  rest_ = after;
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!take(token)) fail(in_quotes(token));
}

std::string_view Scanner::word(std::string_view more) {
  if (at_end()) return {};
  const auto* end = std::ranges::find_if_not(
      rest_, [&](char letter) { return is_in_word(letter) || more.find(letter) != more.npos; });
  const std::string_view found(rest_.begin(), end);
  rest_.remove_prefix(found.size());
  return found;
}

std::string Scanner::quoted() {
  expect("\"");
  const auto next = [&] {
    if (rest_.empty()) fail("a closing quote");
    const char letter = rest_[0];
    rest_.remove_prefix(1);
    return letter;
  };
  std::string text;
  for (char letter = next(); letter != '"'; letter = next()) {
    if (letter != '\\') {
      text += letter;
    } else if (letter = next(); letter == 'x') {
      const std::string digits{'0', 'x', next(), next()};
      text += static_cast<char>(Scanner(digits, number_).integer<uint8_t>());
    } else {
      text += letter == 'n' ? '\n' : letter;
    }
  }
  return text;
}

bool Scanner::at_integer() {
  const std::string_view number = Scanner(*this).word(".+-");
  return !number.empty() && number.find_first_not_of("-0123456789") == number.npos;
}

double Scanner::real() {
  double value = 0;
  if (at_end()) fail("a value");
  const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value);
  if (error != std::errc()) fail("a value");
  rest_ = {end, rest_.end()};
  return value;
}

void Scanner::fail(std::string_view expected) const {
  constexpr size_t kShown = 24;
  throw std::invalid_argument("line " + std::to_string(number_) + " of a program: expected " +
                              std::string(expected) + "; found " +
                              (rest_.empty() ? "its end" : in_quotes(rest_.substr(0, kShown))));
}

}  // namespace cudagraph_ext::detail
