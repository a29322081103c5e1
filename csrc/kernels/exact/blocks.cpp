#include "blocks.h"

#include <algorithm>
#include <cmath>

namespace mpicoll::exact {
namespace {

static_assert(kBlock <= Accumulator::kMostAtOnce && kBlock % kStep == 0);

// Sums terms, or products if there is a `y`, in levels, as kernels.h tells. Gives false, and adds
// nothing, if that would be slower than the accumulator or would leave the normal range.
bool add_in_levels(Accumulator& sum, const Kernels& kernels, const Part& x, const Part* y,
                   std::size_t count, bool negate) {
    const Split split = y ? kernels.split_products : kernels.split_terms;
    if (!split || !x.is_finite() || (y && !y->is_finite())) return false;
    if (x.exponents.all_zero() || (y && y->exponents.all_zero())) return true;
    // A subnormal factor has fewer bits, so the rounded product would reach below these bounds.
    if (y && (!x.exponents.least || !y->exponents.least)) return false;

    // These bound the rounded products. Their errors lie within the same bounds, one level lower.
    const int top = x.top() + (y ? y->top() : 0);
    const int bottom = x.bottom() + (y ? y->bottom() + kFractionBits : 0);
    const int levels = (top - bottom) / kFractionBits + 1;
    const int totals_count = y ? 2 * levels : levels;
    const auto unit = [&](int i) {
        const int level = i < levels ? i : i - levels + 1;
        return top + 1 - kFractionBits * (level + 1);
    };
    if (levels > kernels.most_levels || top + 2 > kBias || unit(totals_count - 1) <= -kBias) {
        return false;
    }

    double constants[2 * kMostLevels];
    std::uint64_t totals[2 * kMostLevels];
    for (int i = 0; i < totals_count; ++i) {
        const std::uint64_t field = unit(i) + kFractionBits + kBias;
        constants[i] = from_bits(field << kFractionBits | 1ULL << (kFractionBits - 1));
    }
    split(x.values, y ? y->values : nullptr, count, levels, constants, totals);
    for (int i = 0; i < totals_count; ++i) {
        const std::int64_t units = totals[i] - count * to_bits(constants[i]);
        sum.add(negate ? -units : units, unit(i));
    }
    return true;
}

void add_part(Accumulator& sum, const Kernels& kernels, const Block& block, const Part& x) {
    for (std::size_t i = 0; i < block.count && sum.may_be_minus_zero(); ++i) {
        sum.note_term(to_bits(x.values[i]) == kSignBit);
    }
    if (!add_in_levels(sum, kernels, x, nullptr, block.padded, false)) {
        sum.add_terms(x.values, block.count);
    }
}

void add_parts(Accumulator& sum, const Kernels& kernels, const Block& block, const Part& x,
               const Part& y, bool negate) {
    for (std::size_t i = 0; i < block.count && sum.may_be_minus_zero(); ++i) {
        const double a = x.values[i], b = y.values[i];
        sum.note_term((a == 0 || b == 0) && (std::signbit(a) != std::signbit(b)) != negate);
    }
    if (!add_in_levels(sum, kernels, x, &y, block.padded, negate)) {
        sum.add_products(x.values, y.values, block.count, negate);
    }
}

}  // namespace

void add_terms(Sum& sum, const Kernels& kernels, Run x, std::size_t count) {
    for (std::size_t start = 0; start < count; start += kBlock) {
        Block block(x, start, std::min(kBlock, count - start));
        block.scan(kernels);
        for (const Part& part : block) {
            add_part(part.imaginary ? sum.imaginary : sum.real, kernels, block, part);
        }
    }
}

void add_products(Sum& sum, const Kernels& kernels, Run x, Run y, std::size_t count,
                  bool conjugate) {
    for (std::size_t start = 0; start < count; start += kBlock) {
        Block left(x, start, std::min(kBlock, count - start)), right(y, start, left.count);
        left.scan(kernels), right.scan(kernels);
        for (const Part& a : left) {
            for (const Part& b : right) {
                const bool negate = a.imaginary && b.imaginary != conjugate;
                add_parts(a.imaginary != b.imaginary ? sum.imaginary : sum.real, kernels, left, a,
                          b, negate);
            }
        }
    }
}

}  // namespace mpicoll::exact
