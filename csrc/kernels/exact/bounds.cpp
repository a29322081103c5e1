#include "bounds.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace mpicoll::exact {
namespace {

std::size_t rows_side_by_side(std::size_t length, std::size_t columns) {
    constexpr std::size_t kLanesWanted = 256, kLeastTermsInLane = 32;
    return std::max<std::size_t>(std::min(kLanesWanted / columns, length / kLeastTermsInLane), 1);
}

}  // namespace

double round_between(Expansion lower, Expansion negated) {
    const double least = lower.high + lower.low, most = -(negated.high + negated.low);
    // A total of -0 has had no other terms, and perhaps none at all.
    const bool sure = least == most && std::isfinite(least) && to_bits(lower.high) != kSignBit;
    return sure ? least + 0.0 : std::numeric_limits<double>::quiet_NaN();
}

ColumnSums::ColumnSums(const Kernels& kernels, std::size_t length, std::size_t columns, int parts,
                       Expansion* lower, Expansion* negated)
    : kernels_(kernels),
      columns_(columns),
      elements_(length * columns),
      lanes_(columns * rows_side_by_side(length, columns)),
      parts_(parts),
      lower_(lower),
      negated_(negated),
      state_(3 * parts * lanes_) {
    clear();
}

void ColumnSums::add(Run x, const Run* y, std::size_t count, bool conjugate) {
    for (std::size_t start = 0, step; start < count; start += step) {
        step = std::min({kBlock, count - start, elements_ - done_});
        const Block left(x, start, step);
        if (y) {
            const Block right(*y, start, step);
            for (const Part& a : left)
                for (const Part& b : right)
                    deposit(a.imaginary != b.imaginary, a.values, b.values,
                            a.imaginary && b.imaginary != conjugate, step);
        } else {
            for (const Part& a : left) deposit(a.imaginary, a.values, nullptr, false, step);
        }
        if ((done_ += step) == elements_) write(), clear();
    }
}

Lanes ColumnSums::lanes_of(int part, std::size_t lane) {
    double* first = state_.data() + 3 * part * lanes_ + lane;
    return {first, first + lanes_, first + 2 * lanes_};
}

void ColumnSums::deposit(int part, const double* x, const double* y, bool negate,
                         std::size_t count) {
    const AddRow add_row = y ? kernels_.add_row_of_products : kernels_.add_row;
    for (std::size_t at = 0, lane = done_ % lanes_, step; at < count; at += step, lane = 0) {
        step = std::min(count - at, lanes_ - lane);
        add_row(lanes_of(part, lane), x + at, y ? y + at : nullptr, negate ? -1 : 1, step);
    }
}

void ColumnSums::clear() {
    std::fill(state_.begin(), state_.end(), -0.0);
    done_ = 0;
}

void ColumnSums::write() {
    for (int part = 0; part < parts_; ++part) {
        const auto [high, low, lost] = lanes_of(part, 0);
        for (std::size_t lane = lanes_; lane-- > columns_;) {
            const std::size_t into = lane - columns_;
            const Expansion sum = two_sum(high[into], high[lane]);
            const Expansion lows = two_sum(low[into], low[lane]), all = two_sum(lows.high, sum.low);
            high[into] = sum.high, low[into] = all.high;
            lost[into] += lost[lane] + std::fabs(lows.low) + std::fabs(all.low);
        }
        kernels_.bound(lanes_of(part, 0), 1, lower_ + part, parts_, columns_);
        kernels_.bound(lanes_of(part, 0), -1, negated_ + part, parts_, columns_);
    }
    lower_ += columns_ * parts_, negated_ += columns_ * parts_;
}

}  // namespace mpicoll::exact
