#include "table.h"

#include <algorithm>

namespace mpicoll::text {
namespace {

using std::string_view;

const char* find(const char* at, const char* end, char c) {
    const void* found = std::memchr(at, c, end - at);
    return found ? static_cast<const char*>(found) : end;
}

bool is_number(string_view cell) {
    double ignored;
    return read_real(cell, false, ignored) != Verdict::kNotANumber ||
           read_real(cell, true, ignored) != Verdict::kNotANumber;
}

}  // namespace

TableParser::TableParser(const Setup& setup, std::size_t width, char separator,
                         const std::vector<std::size_t>& columns)
    : Parser(setup),
      separator_(separator),
      slots_(width, kUnused),
      row_(columns.size()),
      given_(columns.size()) {
    kinds_['\t'] = kinds_[';'] = kBlank;  // Some programs end each row with a semicolon.
    if (separator != ' ') kinds_[static_cast<unsigned char>(separator)] = kMark;
    for (std::size_t slot = 0; slot < columns.size(); ++slot) slots_[columns[slot]] = slot;
}

std::size_t TableParser::parse(string_view text, bool final, std::uint64_t until, char* out) {
    const char* at = text.data();
    const char* const end = at + text.size();
    const char* line_feed = nullptr;  // the next one, so that a file with none is searched once
    while (true) {
        for (; given_ < row_.size() && count_ < until; ++given_, advance()) {
            if (!is_mine()) continue;
            std::memcpy(out, &row_[given_], sizeof row_[0]);
            out += sizeof row_[0];
        }
        if (count_ == until || at == end) break;

        if (!line_feed || line_feed < at) line_feed = find(at, end, '\n');
        const char* const stop = find(at, line_feed, '\r');
        if (!final && (stop == end || (stop + 1 == end && *stop == '\r'))) break;
        const Found found = read_line(at, stop, end);
        if (found == Found::kFault) return 0;
        if (found == Found::kRow) {
            given_ = 0;
            last_line_ = line_number_;
        }
        at = stop == end ? end : stop + 1 + (stop + 1 == line_feed && line_feed != end);
        ++line_number_;
    }
    return at - text.data();
}

// The text can be read up to `limit`, which lies beyond the line's `end`.
TableParser::Found TableParser::read_line(const char* at, const char* end, const char* limit) {
    at = skip_blanks(at, end);
    if (at == end) return Found::kNothing;
    if (*at == '#' && !is_error_value(between(at, end))) {
        if (!could_be_row(at, end)) return Found::kNothing;
        fail("hash", between(at, cell_end(at + 1, end, false)));
        return Found::kFault;
    }
    const char* filled = at;
    while (filled < end && (kind(*filled) == kMark || kind(*filled) == kBlank)) ++filled;
    if (filled == end) {
        if (!range_.missing) {
            note_empty_row();
            return Found::kNothing;
        }
        std::fill(row_.begin(), row_.end(), *range_.missing);
        return Found::kRow;
    }
    return check_no_empty_row() && read_cells(at, end, limit) ? Found::kRow : Found::kFault;
}

bool TableParser::read_cells(const char* at, const char* end, const char* limit) {
    const std::size_t width = slots_.size();
    const bool mine = owned(count_ + row_.size()) != owned(count_);
    std::size_t cells = 0;  // up to the last that is within the width or has something in it
    for (std::size_t column = 0;; ++column) {
        at = skip_blanks(at, end);
        const bool is_extra = column >= width;
        if (separator_ == ' ' || is_extra) {
            if (at == end || (*at == '#' && !is_error_value(between(at, end)))) break;
        }
        const std::size_t slot = is_extra ? kUnused : slots_[column];
        char* const out = slot == kUnused || !mine ? nullptr : reinterpret_cast<char*>(&row_[slot]);

        const char* next = out && at < end ? store_plain(at, limit, out) : nullptr;
        if (next && separator_ != ' ') next = skip_blanks(next, end);
        if (!next || (next < end && kind(*next) != kMark && kind(*next) != kBlank)) {
            next = cell_end(at, end, slot != kUnused || column + 1 >= width);
            if (!next) return fail("quote", between(at, end));
            const char* last = next;
            while (last > at && kind(last[-1]) == kBlank) --last;
            if (out && !store(between(at, last), out)) return false;
        }
        if (!is_extra || next > at) cells = column + 1;
        if (next == end || *next == '#') break;
        at = next + 1;
    }
    if (cells == width) return true;
    fail("cells");
    fault_.cells = cells;
    return false;
}

// Whether a line that begins with '#' is as likely a row with a word in its first cell. A blank
// after the '#' makes a comment, and so does a number in a column that is read.
bool TableParser::could_be_row(const char* at, const char* end) const {
    if (at + 1 == end || kind(at[1]) == kBlank) return false;
    const char* next = cell_end(at + 1, end, false);
    if (!next) return false;
    const string_view word = between(at + 1, next);
    if (slots_[0] != kUnused && is_number(word)) return false;
    if (slots_.size() == 1) {
        const auto is_prose = [](char c) { return c == ' ' || (c >= 'a' && c <= 'z'); };
        return next == end && (word.empty() || word.back() == '!' ||
                               std::none_of(word.begin(), word.end(), is_prose));
    }
    std::size_t cells = 1, numbers = 0;
    while (next && next < end && (at = skip_blanks(next + 1, end)) < end) {
        if (!(next = cell_end(at, end, false))) break;
        ++cells;
        numbers += is_number(between(at, next));
    }
    // Words and blanks are what comments are made of, so there all the rest must be numbers.
    return cells == slots_.size() && numbers >= (separator_ == ' ' ? cells - 1 : 1);
}

const char* TableParser::skip_blanks(const char* at, const char* end) const {
    while (at < end && kind(*at) == kBlank) ++at;
    return at;
}

// Null if a quote is not closed. A '#' that begins the cell is part of it.
const char* TableParser::cell_end(const char* at, const char* end, bool may_end_in_comment) const {
    const char* const first = at;
    while (at < end && *at == '"') {  // A quote within quotes is doubled.
        if ((at = find(at + 1, end, '"')) == end) return nullptr;
        ++at;
    }
    for (; at < end; ++at) {
        const unsigned char found = kind(*at);
        if (found == kMark || (found == kBlank && separator_ == ' ')) break;
        if (found == kHash && may_end_in_comment && *first != '#' && !is_in_number(at, end)) break;
    }
    return at;
}

}  // namespace mpicoll::text
