// Many sums at once, each held between two close bounds instead of in a wide accumulator.
//
// A sum is kept as two doubles, the rounded total and the total of its rounding errors, with a
// bound on what the second has lost. Where the lower and the upper bound round to the same double,
// that is the correctly rounded sum. Only the others, which have cancelled to almost nothing or
// left the range of doubles, need the accumulator. All of this needs the default floating-point
// environment.
#pragma once

#include <vector>

#include "blocks.h"

namespace mpicoll::exact {

// Ranks exchange lower bounds on a sum and on its negative. This gives the double nearest to the
// sum, or NaN if they do not tell.
double round_between(Expansion lower, Expansion negated);

// Sums along the middle axis of elements that come in the C order of (any, length, columns).
class ColumnSums {
  public:
    // Each sum has `parts` bounds in `lower` and in `negated`: one, or two if it is complex.
    ColumnSums(const Kernels& kernels, std::size_t length, std::size_t columns, int parts,
               Expansion* lower, Expansion* negated);

    // `y` is null for plain terms.
    void add(Run x, const Run* y, std::size_t count, bool conjugate);

  private:
    Lanes lanes_of(int part, std::size_t lane);
    void deposit(int part, const double* x, const double* y, bool negate, std::size_t count);
    void clear();
    void write();

    const Kernels& kernels_;
    const std::size_t columns_, elements_;  // The second counts those of one matrix.
    const std::size_t lanes_;  // A few short rows lie side by side, so that vectors are full.
    const int parts_;
    Expansion *lower_, *negated_;
    std::size_t done_ = 0;  // Elements of the current matrix.
    std::vector<double> state_;
};

}  // namespace mpicoll::exact
