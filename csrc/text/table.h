// Text with columns: each line is a row, and every row has the same number of cells.
#pragma once

#include <vector>

#include "parser.h"

namespace mpicoll::text {

class TableParser final : public Parser {
  public:
    // A `separator` of ' ' stands for any run of blanks. `columns` are distinct and below `width`,
    // and are those to read, in the order wanted.
    TableParser(const Setup& setup, std::size_t width, char separator,
                const std::vector<std::size_t>& columns);

    // It takes whole lines only.
    std::size_t parse(std::string_view text, bool final, std::uint64_t until, char* out) override;
    bool has_backlog() const override { return given_ < row_.size(); }

  private:
    enum class Found { kRow, kNothing, kFault };

    Found read_line(const char* at, const char* end, const char* limit);
    bool read_cells(const char* at, const char* end, const char* limit);
    bool could_be_row(const char* at, const char* end) const;
    const char* skip_blanks(const char* at, const char* end) const;
    const char* cell_end(const char* at, const char* end, bool may_end_in_comment) const;

    static constexpr std::size_t kUnused = -1;

    const char separator_;
    std::vector<std::size_t> slots_;  // by column, its place in `row_`
    std::vector<std::uint64_t> row_;
    std::size_t given_;  // of `row_`
};

}  // namespace mpicoll::text
