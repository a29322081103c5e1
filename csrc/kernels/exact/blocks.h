// Adds runs of elements to a sum, a block at a time, each by the fastest way that is exact.
#pragma once

#include <algorithm>
#include <cmath>

#include "accumulator.h"
#include "kernels.h"

namespace mpicoll::exact {

// Every narrower type converts to one of these without loss.
enum class Element { kReal, kComplex, kSigned, kUnsigned };

// Contiguous, aligned elements whose components have 8 bytes.
struct Run {
    Element element;
    const void* data;
};

// Doubles that make up a block, alone or with one other part.
struct Part {
    const double* values;
    bool imaginary;
    Exponents exponents;

    // Magnitudes are below 2^top, and if not zero are multiples of 2^bottom.
    int top() const { return exponents.greatest - kBias + 1; }
    int bottom() const { return exponents.least - kBias - kFractionBits; }
    bool is_finite() const { return exponents.greatest != kNotFinite; }
};

// A block of any kind of element as one or two parts, padded with zeros to whole steps.
class Block {
  public:
    Block(Run run, std::size_t start, std::size_t count)
        : count(count), padded((count + kStep - 1) / kStep * kStep) {
        const double* values[2] = {scratch_[0], scratch_[1]};
        switch (run.element) {
            case Element::kReal:
                values[0] = static_cast<const double*>(run.data) + start;
                if (padded != count) values[0] = std::copy_n(values[0], count, scratch_[0]) - count;
                break;
            case Element::kComplex:
                take_complex(static_cast<const double*>(run.data) + 2 * start);
                break;
            case Element::kSigned:
                take_integers(static_cast<const std::int64_t*>(run.data) + start);
                break;
            case Element::kUnsigned:
                take_integers(static_cast<const std::uint64_t*>(run.data) + start);
                break;
        }
        for (int i = 0; i < size_; ++i) {
            std::fill(scratch_[i] + count, scratch_[i] + padded, 0.0);
            const bool imaginary = i == 1 && run.element == Element::kComplex;
            parts_[i] = {values[i], imaginary, {}};
        }
    }
    Block(const Block&) = delete;

    // Finds the parts' exponents.
    void scan(const Kernels& kernels) {
        for (int i = 0; i < size_; ++i)
            parts_[i].exponents = kernels.scan(parts_[i].values, padded);
    }

    const Part* begin() const { return parts_; }
    const Part* end() const { return parts_ + size_; }

    const std::size_t count, padded;

  private:
    void take_complex(const double* __restrict pairs) {
        size_ = 2;
        for (std::size_t i = 0, n = count; i < n; ++i) {
            scratch_[0][i] = pairs[2 * i];
            scratch_[1][i] = pairs[2 * i + 1];
        }
    }

    template <typename Integer>
    void take_integers(const Integer* integers) {
        constexpr double kAllExactBelow = 0x1p53;
        bool exact = true;
        for (std::size_t i = 0; i < count; ++i) {
            scratch_[0][i] = static_cast<double>(integers[i]);
            exact &= std::fabs(scratch_[0][i]) < kAllExactBelow;
        }
        if (exact) return;
        // Both parts have the integer's sign and are zero only if it is: infinity may multiply
        // them.
        size_ = 2;
        for (std::size_t i = 0; i < count; ++i) {
            const double near = scratch_[0][i];
            if (std::fabs(near) < kAllExactBelow) {
                scratch_[0][i] = scratch_[1][i] = near / 2;
                continue;
            }
            const std::uint64_t bits = integers[i], magnitude = near < 0 ? 0 - bits : bits;
            const std::uint64_t high = (magnitude - 1) & ~0x7FFULL;
            scratch_[0][i] = std::copysign(static_cast<double>(high), near);
            scratch_[1][i] = std::copysign(static_cast<double>(magnitude - high), near);
        }
    }

    Part parts_[2];
    int size_ = 1;
    alignas(64) double scratch_[2][kBlock];
};

struct Sum {
    Accumulator real, imaginary;
};

// Both need the default floating-point environment.
void add_terms(Sum& sum, const Kernels& kernels, Run x, std::size_t count);
void add_products(Sum& sum, const Kernels& kernels, Run x, Run y, std::size_t count,
                  bool conjugate);

}  // namespace mpicoll::exact
