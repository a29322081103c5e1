// The kernels for one instruction set. kernels.cpp includes this once for each, in a namespace that
// has kLanes, kFused and product_error, with TARGET defined as the functions' attribute.

using Reals = Vectors<kLanes>::Reals;
using Words = Vectors<kLanes>::Words;
using Halves = Vectors<kLanes>::Halves;

TARGET inline Reals load(const double* at) {
  Reals values;
  std::memcpy(&values, at, sizeof values);
  return values;
}

TARGET Exponents scan(const double* x, std::size_t count) {
  // Exponents lie in the upper halves, and only AVX-512 has a minimum of whole words.
  Halves greatest = {}, least = ~Halves{};
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Words magnitudes = Words(load(x + i)) << 1;
    // Zero wraps round to the top, out of the minimum's way.
    const Halves above = Halves(magnitudes), below = Halves(magnitudes - 1);
    greatest = above > greatest ? above : greatest;
    least = below < least ? below : least;
  }
  // They are named because GCC 11 miscompiles a reference to a lane of a cast.
  const Words lows = Words(least), highs = Words(greatest);
  std::uint64_t low = ~0ULL, high = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    low = std::min<std::uint64_t>(low, lows[lane]);
    high = std::max<std::uint64_t>(high, highs[lane]);
  }
  return {static_cast<int>(low >> 53), static_cast<int>(high >> 53)};
}

template <int Levels>
TARGET inline void deposit(Reals rest, const Reals* constants, Words* totals) {
#pragma GCC unroll 8
  for (int level = 0; level < Levels; ++level) {
    const Reals shifted = rest + constants[level];
    totals[level] += Words(shifted);
    rest -= shifted - constants[level];
  }
}

template <bool Products, int Levels = 2>
TARGET void split(const double* x, const double* y, std::size_t count, int levels,
                  const double* constants, std::uint64_t* totals) {
  if constexpr (Levels < kMostLevels) {
    if (levels > Levels) return split<Products, Levels + 1>(x, y, count, levels, constants, totals);
  }
  constexpr int kTotals = Products ? 2 * Levels : Levels;
  Reals spread[kTotals];
  Words sums[kTotals] = {};
  for (int i = 0; i < kTotals; ++i) spread[i] = constants[i] - Reals{};

  for (std::size_t line = 0; line < count; line += kStep) {
    prefetch_next_block(x + line);
    if constexpr (Products) prefetch_next_block(y + line);
    for (std::size_t lane = 0; lane < kStep; lane += kLanes) {
      const Reals a = load(x + line + lane);
      if constexpr (Products) {
        const Reals b = load(y + line + lane), product = a * b;
        deposit<Levels>(product, spread, sums);
        deposit<Levels>(product_error(a, b, product), spread + Levels, sums + Levels);
      } else {
        deposit<Levels>(a, spread, sums);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kTotals; ++i) {
    std::uint64_t total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sums[i][lane];
    totals[i] = total;
  }
}

template <bool Products>
TARGET void add_row(Lanes sums, const double* __restrict x, const double* __restrict y, double sign,
                    std::size_t count) {
  double *__restrict high = sums.high, *__restrict low = sums.low, *__restrict lost = sums.lost;
#pragma GCC ivdep
  for (std::size_t i = 0; i < count; ++i) {
    const double term = Products ? sign * x[i] * y[i] : x[i];
    const Expansion sum = two_sum(high[i], term);
    Expansion errors = two_sum(low[i], sum.low);
    double dropped = std::fabs(errors.low);
    if constexpr (Products) {
      errors = two_sum(errors.high, std::fma(sign * x[i], y[i], -term));
      // The error of a product this small may itself be rounded.
      const bool tiny = (std::fabs(term) < 0x1p-960) & (x[i] != 0) & (y[i] != 0);
      dropped += std::fabs(errors.low) + (tiny ? 0x1p-1022 : 0.0);
    }
    high[i] = sum.high, low[i] = errors.high, lost[i] += dropped;
  }
}

TARGET void add_below(const Expansion* a, const Expansion* b, Expansion* out, std::size_t count) {
#pragma GCC ivdep
  for (std::size_t i = 0; i < count; ++i) {
    const Expansion sum = two_sum(a[i].high, b[i].high);
    const double low = sum_below(sum_below(a[i].low, b[i].low), sum.low);
    out[i].high = sum.high, out[i].low = low;
  }
}

TARGET void bound(Lanes sums, double sign, Expansion* out, std::size_t step, std::size_t count) {
#pragma GCC ivdep
  for (std::size_t i = 0; i < count; ++i) {
    out[i * step].high = sign * sums.high[i];
    // What was lost counts twice, since its own sum was rounded too.
    out[i * step].low = sum_below(sign * sums.low[i], -2 * sums.lost[i]);
  }
}

constexpr Kernels kernels(const char* name, int most_levels) {
  const Split products = kFused ? Split{split<true>} : nullptr;
  return {name, scan, split<false>, products, most_levels,
          add_row<false>, add_row<true>, add_below, bound};
}
