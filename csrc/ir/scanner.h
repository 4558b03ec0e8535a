#pragma once

#include <charconv>
#include <string>
#include <string_view>

namespace cudagraph_ext::detail {

/// Reads one line of a program's text from left to right, passing over spaces.
class Scanner {
 public:
  Scanner(std::string_view line, size_t number) : rest_(line), number_(number) {}

  [[nodiscard]] bool at_end();
  /// Whether the next letter is one of these.
  [[nodiscard]] bool at(std::string_view letters);
  /// Takes this word or sign, if it is next.
  bool take(std::string_view token);
  void expect(std::string_view token);

  /// Letters, digits and any of `more`. It may be empty.
  std::string_view word(std::string_view more = "");
  /// A text in double quotes, with its escapes undone.
  std::string quoted();

  /// In decimal, or after "0x" in hexadecimal.
  template <class Integer>
  Integer integer() {
    const bool hexadecimal = at("0") && rest_.starts_with("0x");
    rest_.remove_prefix(hexadecimal ? 2 : 0);
    Integer value{};
    const auto [end, error] =
        std::from_chars(rest_.begin(), rest_.end(), value, hexadecimal ? 16 : 10);
    if (error != std::errc()) fail("a whole number");
    rest_ = {end, rest_.end()};
    return value;
  }

  /// Whether the next number is a whole one.
  [[nodiscard]] bool at_integer();
  double real();

  /// Throws `std::invalid_argument`.
  [[noreturn]] void fail(std::string_view expected) const;

 private:
  std::string_view rest_;
  size_t number_;
};

}  // namespace cudagraph_ext::detail
