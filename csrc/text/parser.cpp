// Values that belong to other ranks are only counted. Where a token ends, and every check but that
// of its own spelling, is the same either way, so all ranks number a file's values alike.
#include "parser.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

namespace mpicoll::text {
namespace {

using std::string_view;

enum Kind : unsigned char { kToken, kBlank, kTab, kMark, kNewline, kHash };

// These stand for values, and would otherwise pass for comments.
constexpr string_view kErrorValues[] = {
    "#N/A",    "#DIV/0!", "#VALUE!", "#REF!", "#NUM!",  "#NAME?", "#NULL!",
    "#SPILL!", "#CALC!",  "#ERROR!", "#NV",   "#WERT!", "#ZAHL!", "#BEZUG!",
};
// What follows "1." where old Windows programs print infinity or NaN.
constexpr string_view kWindowsValues[] = {"#INF", "#IND", "#QNAN", "#SNAN", "#IO", "#J", "#QO"};

string_view between(const char* begin, const char* end) {
    return {begin, static_cast<std::size_t>(end - begin)};
}

template <std::size_t N>
string_view word_at(const char* at, const char* end, const string_view (&words)[N]) {
    const string_view text = between(at, end);
    for (const string_view word : words) {
        if (text.substr(0, word.size()) == word) return text.substr(0, word.size());
    }
    return {};
}

// As in 1 234,5: a short whole number, one space, and just three digits.
bool could_be_spaced_thousands(string_view token, const char* end) {
    const char* next = token.data() + token.size();
    if (token.size() > 4 || end - next < 4 || *next != ' ') return false;
    if (token[0] == '-' || token[0] == '+') token.remove_prefix(1);
    return token.size() <= 3 && std::all_of(token.begin(), token.end(), is_digit) &&
           std::all_of(next + 1, next + 4, is_digit) && (next + 4 == end || !is_digit(next[4]));
}

}  // namespace

Parser::Parser(Dialect dialect, Range range, Share share, std::uint64_t line, std::uint64_t columns)
    : dialect_(dialect), range_(range), share_(share) {
    for (const unsigned char c : {' ', '\f', '\v', '\x1a'}) kinds_[c] = kBlank;
    kinds_['\t'] = dialect.tab_table ? kMark : kTab;
    kinds_[';'] = kMark;
    kinds_[','] = dialect.comma_separates ? kMark : kToken;
    kinds_['\n'] = kinds_['\r'] = kNewline;
    kinds_['#'] = kHash;
    line_.number = line;
    above_.values = columns;
    above_.marks = columns ? columns - 1 : 0;
}

std::uint64_t Parser::owned(std::uint64_t values) const {
    const std::uint64_t rest = values % share_.period;
    return values / share_.period * share_.take +
           std::min(rest - std::min(rest, share_.first), share_.take);
}

std::size_t Parser::parse(string_view text, bool final, std::uint64_t until, char* out) {
    const char* at = text.data();
    const char* const end = at + text.size();
    const char* const stop = final ? end : end - std::min(text.size(), kLookahead);
    while (at < stop) {
        const auto kind = kinds_[static_cast<unsigned char>(*at)];
        if (in_comment_ && kind != kNewline) {
            ++at;
            continue;
        }
        switch (kind) {
            case kToken:
                // Stopping only here lets the checks at the end of the last value's line run first.
                if (count_ == until) return at - text.data();
                at = value(at, end, out);
                if (!at) return 0;
                continue;
            case kTab: line_.tabbed |= line_.values != 0; break;
            case kMark:
                ++line_.marks;
                ++line_.pending;
                break;
            case kNewline:
                if (*at == '\r' && at + 1 < end && at[1] == '\n') ++at;
                if (!end_line()) return 0;
                break;
            case kHash:
                if (const string_view word = word_at(at, end, kErrorValues); !word.empty()) {
                    fail("number", word);
                    return 0;
                }
                in_comment_ = true;
                break;
        }
        ++at;
    }
    if (final) end_line();
    return at - text.data();
}

// Gives the token's end, or null after a fault.
const char* Parser::value(const char* at, const char* end, char*& out) {
    if (line_.pending > (line_.values ? 1 : 0)) return fail("empty");
    if (!in_run_ && !begin_run(at, end)) return nullptr;

    const char* const reach = at + std::min<std::size_t>(end - at, kLongestNumber + 1);
    const bool mine = phase_ - share_.first < share_.take;
    const char* const next = mine ? convert(at, reach, out) : token_end(at, reach);
    if (!next) return nullptr;
    const string_view token = between(at, next);
    if (token.size() > kLongestNumber) return fail("number", token);
    if (next < end && *next == '#' && next[-1] == '.') {
        const string_view word = word_at(next, end, kWindowsValues);
        if (!word.empty()) return fail("number", between(at, next + word.size()));
    }
    line_.doubtful_space |= could_be_spaced_thousands(token, end);
    in_run_ =
        end - next > 1 && *next == ',' && kinds_[static_cast<unsigned char>(next[1])] == kToken;

    if (mine) out += sizeof(std::uint64_t);
    if (++phase_ == share_.period) phase_ = 0;
    ++count_;
    ++line_.values;
    line_.pending = 0;
    last_line_ = line_.number;
    return next;
}

// A run such as 1,5 is two numbers only if it is the whole of a line in a table of such lines.
bool Parser::begin_run(const char* at, const char* end) {
    ++line_.runs;
    if (!dialect_.doubt || !dialect_.comma_separates) return true;
    constexpr std::ptrdiff_t kLongestDoubt = 64;
    const char* const reach = at + std::min(end - at, kLongestDoubt);
    // Most numbers rule themselves out within a few bytes: a comma is missing where one would be.
    const char* next = at + 1;
    while (next < reach && is_digit(*next)) ++next;
    const bool grouped = reach - next > 4 && *next == '.' && (next[4] == '.' || next[4] == ',');
    string_view run;
    if (grouped || (next < reach && *next == ',')) {
        while (next < reach && (*next == ',' || !kinds_[static_cast<unsigned char>(*next)])) ++next;
        while (next[-1] == ',') --next;
        if (could_be_one_number(between(at, next))) run = between(at, next);
    }
    line_.doubtful_comma |= !run.empty();
    if (!line_.doubtful_comma || (dialect_.comma_table && line_.runs == 1)) return true;
    fail_line("comma", line_.number, count_ - line_.values);
    fault_.text = run;
    return false;
}

const char* Parser::token_end(const char* at, const char* end) const {
    if (*at == '"') {
        const char* closing = at + 1;
        while (closing < end && *closing != '"' && *closing != '\n' && *closing != '\r') ++closing;
        at = closing;
    }
    while (at < end && kinds_[static_cast<unsigned char>(*at)] == kToken) ++at;
    return at;
}

const char* Parser::convert(const char* at, const char* end, char* out) {
    const auto is_whole_token = [&](std::from_chars_result result) {
        return result.ec == std::errc() &&
               (result.ptr == end || kinds_[static_cast<unsigned char>(*result.ptr)] != kToken);
    };
    // Plain numbers take one pass, which finds their end too.
    double real = 0;
    Integer integer{0, *at == '-'};
    std::from_chars_result plain{at, std::errc::invalid_argument};
    if (range_.integer) {
        plain = std::from_chars(at + integer.negative, end, integer.magnitude);
    } else if (!dialect_.decimal_comma || !dialect_.comma_separates) {
        const char* const stop = read_short_real(at, end, dialect_.decimal_comma ? ',' : '.', real);
        if (stop) plain = {stop, std::errc()};
        if (!is_whole_token(plain) && !dialect_.decimal_comma)
            plain = std::from_chars(at, end, real);
    }
    const char* next = plain.ptr;
    Verdict verdict = Verdict::kGood;
    if (!is_whole_token(plain)) {
        next = token_end(at, end);
        verdict = range_.integer ? read_integer(between(at, next), dialect_.decimal_comma, integer)
                                 : read_real(between(at, next), dialect_.decimal_comma, real);
    }
    if (verdict == Verdict::kNotANumber) return fail("number", between(at, next));
    if (verdict == Verdict::kNotWhole) return fail("whole", between(at, next));
    if (verdict == Verdict::kOutOfRange || !(range_.integer ? fits(integer) : fits(real))) {
        return fail("range", between(at, next));
    }
    if (range_.integer) {
        const std::uint64_t bits = integer.negative ? 0 - integer.magnitude : integer.magnitude;
        std::memcpy(out, &bits, sizeof bits);
    } else {
        std::memcpy(out, &real, sizeof real);
    }
    return next;
}

bool Parser::fits(double real) const {
    return std::fabs(real) < range_.overflow || !std::isfinite(real);
}

bool Parser::fits(Integer integer) const {
    return integer.magnitude <= (integer.negative ? range_.most_negative : range_.most_positive);
}

bool Parser::end_line() {
    if (line_.values) {
        const std::uint64_t before = count_ - line_.values;
        const bool has_cells = line_.marks > line_.pending || line_.tabbed;
        if (dialect_.doubt && line_.doubtful_space && has_cells) {
            return fail_line("space", line_.number, before);
        }
        // Separators at the end of a line are harmless unless its neighbour has values there.
        if (line_.marks == above_.marks) {
            if (line_.pending && line_.values < above_.values) {
                return fail_line("empty", line_.number, before);
            }
            if (above_.pending && above_.values < line_.values) {
                return fail_line("empty", above_.number, before - above_.values);
            }
        }
        above_ = line_;
    }
    line_ = Line{line_.number + 1};
    in_comment_ = false;
    return true;
}

std::nullptr_t Parser::fail(const char* kind, string_view text) {
    fault_ = {kind, line_.number, count_, text};
    return nullptr;
}

bool Parser::fail_line(const char* kind, std::uint64_t line, std::uint64_t sound) {
    fault_ = {kind, line, sound, {}};
    return false;
}

}  // namespace mpicoll::text
