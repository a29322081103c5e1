// One number, as programs and people spell it. Nothing here depends on the locale.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace mpicoll::text {

// In bytes. The exact decimal form of any double is shorter.
constexpr std::size_t kLongestNumber = 2048;

enum class Verdict { kGood, kNotANumber, kNotWhole, kOutOfRange };

struct Integer {
  std::uint64_t magnitude = 0;
  bool negative = false;
};

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Correctly rounded. Besides C's forms it takes quotes, Fortran's 1.0D+00 and 1.0+100, and
// Unicode's minus sign. What is too small becomes zero; what is too large is out of range.
Verdict read_real(std::string_view token, bool decimal_comma, double& value);

// The same spellings, evaluated exactly: 1.20e+01 is 12, and 1.5 is not whole.
Verdict read_integer(std::string_view token, bool decimal_comma, Integer& value);

// Whether text with commas in it reads as 1,5 or 1,234.5 or 1.234,5 do: as one number.
bool could_be_one_number(std::string_view text);

}  // namespace mpicoll::text
