"""The reference for exact sums, and data that makes them hard."""

import math
from fractions import Fraction

import numpy as np


def spread(rng, shape, least, greatest):
    """Full significands of either sign, with exponents drawn from a range."""
    significands = rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)
    return np.ldexp(significands, rng.integers(least, greatest, shape, endpoint=True))


def parts(x, y=None, conjugate=False):
    """The real and the imaginary part of the sum of x, or of x * y, as fractions."""
    real = imaginary = Fraction(0)
    ys = [1] * x.size if y is None else y.ravel().tolist()
    for u, v in zip(x.ravel().tolist(), ys, strict=True):
        a, c = Fraction(u.real), Fraction(v.real)
        real += a * c
        if u.imag or v.imag:
            b, d = Fraction(-u.imag if conjugate else u.imag), Fraction(v.imag)
            real -= b * d
            imaginary += a * d + b * c
    return real, imaginary


def total(x, y=None, conjugate=False):
    real, imaginary = map(_nearest, parts(x, y, conjugate))
    return complex(real, imaginary) if np.iscomplexobj(x) or np.iscomplexobj(y) else real


def _nearest(fraction):
    try:
        return float(fraction)
    except OverflowError:
        return math.inf if fraction > 0 else -math.inf
