// Vector loops that sum a block of doubles of similar size without error.
//
// Adding the constant 1.5 * 2^(u+52) to a value of at most 2^(u+51) rounds the value to a multiple
// of the unit 2^u, and leaves that multiple, as an integer, in the low bits of the result. Those
// integers are summed. What rounding left over is a double again, at most half a unit, and goes to
// the next level, whose unit is 2^52 times smaller. The block's exponents tell beforehand how many
// levels it takes until nothing is left: two, for most data. A product is first made two doubles,
// its rounded value and its error, by a fused multiply-add.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace mpicoll::exact {

// Elements. Two blocks stay in the level 1 cache between their scan and their split.
constexpr std::size_t kBlock = 1024;
static_assert(kBlock <= 2048, "a level's total must fit in 63 bits");
// Counts are multiples of this: one cache line, and the widest vector.
constexpr std::size_t kStep = 8;
constexpr int kMostLevels = 8;

// Bounds on exponent fields: from above on all, from below on those of values that are not zero.
struct Exponents {
    int least, greatest;

    bool all_zero() const { return least > greatest; }
};

// Sets totals[level] to the wrapping sum of the bits of value + constants[level]. For products,
// the levels of the errors follow those of the rounded values. `y` is null for plain terms.
using Split = void (*)(const double* x, const double* y, std::size_t count, int levels,
                       const double* constants, std::uint64_t* totals);

// The number high + low.
struct Expansion {
    double high, low;
};

// The rounded sum and its error, which is NaN after an overflow (Knuth).
inline __attribute__((always_inline)) Expansion two_sum(double a, double b) {
    const double sum = a + b, of_b = sum - a;
    return {sum, (a - (sum - of_b)) + (b - of_b)};
}

// At most a + b, and equal to it if that is a double. The last term is NaN after an overflow.
inline __attribute__((always_inline)) double sum_below(double a, double b) {
    const Expansion sum = two_sum(a, b);
    return sum.high - __builtin_fabs(sum.high) * (sum.low < 0 ? 0x1p-52 : 0.0) + sum.low * 0;
}

// Sums side by side, as bounds.h tells. Each is within about `lost` of high + low.
struct Lanes {
    double *high, *low, *lost;
};

// Adds x[i], or sign * x[i] * y[i], to lane i.
using AddRow = void (*)(Lanes sums, const double* x, const double* y, double sign,
                        std::size_t count);

struct Kernels {
    const char* name;
    Exponents (*scan)(const double* x, std::size_t count);
    Split split_terms;
    Split split_products;  // null without a fused multiply-add
    int most_levels;       // past this, adding terms one by one is faster
    AddRow add_row, add_row_of_products;
    // Of lower bounds on two numbers, one on their sum, which may take the place of either.
    void (*add_below)(const Expansion* a, const Expansion* b, Expansion* sum, std::size_t count);
    // Lower bounds on the lanes' sums times `sign`, written to every `step`-th place.
    void (*bound)(Lanes sums, double sign, Expansion* out, std::size_t step, std::size_t count);
};

// Those that this processor can run, fastest first.
const std::vector<Kernels>& supported_kernels();

}  // namespace mpicoll::exact
