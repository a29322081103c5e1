// Turns the text below a file's header into numbers, a buffer at a time, in constant memory.
#pragma once

#include <cstdint>
#include <string_view>

#include "number.h"

namespace mpicoll::text {

// A token is begun only with this much text in view, or at the end of the file.
constexpr std::size_t kLookahead = 2 * kLongestNumber;

struct Dialect {
    bool decimal_comma = false;
    bool comma_separates = true;
    bool comma_table = false;  // a line that holds just "1,5" is known to be two numbers
    bool tab_table = false;    // two tabs enclose an empty cell
    bool doubt = true;         // refuse separators that could be part of a number
};

// Values are stored in 8 bytes: as doubles, or as integers in two's complement.
struct Range {
    bool integer = false;
    double overflow = 0;  // the least finite magnitude that is refused
    std::uint64_t most_negative = 0, most_positive = 0;
};

// Of every `period` values, the `take` that follow the `first` are converted, the rest counted.
struct Share {
    std::uint64_t first = 0, take = 1, period = 1;
};

struct Fault {
    const char* kind = nullptr;
    std::uint64_t line = 0;
    std::uint64_t sound = 0;  // how many values come before it
    std::string_view text;    // points into the buffer
};

class Parser {
  public:
    // `columns` is the number of values in a full row of the table, or 0 if that is not known.
    Parser(Dialect dialect, Range range, Share share, std::uint64_t line, std::uint64_t columns);

    // Stores this share's values at `out`, until `until` values have gone by in all, or text is
    // lacking, or there is a fault. Gives the number of bytes that it is done with.
    std::size_t parse(std::string_view text, bool final, std::uint64_t until, char* out);

    // How many of the file's first `values` belong to this share.
    std::uint64_t owned(std::uint64_t values) const;

    std::uint64_t count() const { return count_; }
    std::uint64_t last_line() const { return last_line_; }
    const Fault& fault() const { return fault_; }

  private:
    struct Line {
        std::uint64_t number = 0;
        std::uint64_t values = 0;
        std::uint64_t marks = 0;    // separators that end a cell
        std::uint64_t pending = 0;  // those since the last value
        std::uint64_t runs = 0;     // stretches of values with nothing but commas between them
        bool tabbed = false;
        bool doubtful_comma = false;
        bool doubtful_space = false;
    };

    const char* value(const char* at, const char* end, char*& out);
    const char* token_end(const char* at, const char* end) const;
    const char* convert(const char* at, const char* end, char* out);
    bool begin_run(const char* at, const char* end);
    bool end_line();
    bool fits(double real) const;
    bool fits(Integer integer) const;
    std::nullptr_t fail(const char* kind, std::string_view text = {});
    bool fail_line(const char* kind, std::uint64_t line, std::uint64_t sound);

    Dialect dialect_;
    Range range_;
    Share share_;
    unsigned char kinds_[256] = {};

    std::uint64_t count_ = 0;
    std::uint64_t phase_ = 0;  // count_ % share_.period
    std::uint64_t last_line_ = 0;
    Line line_, above_;
    bool in_comment_ = false;
    bool in_run_ = false;
    Fault fault_;
};

}  // namespace mpicoll::text
