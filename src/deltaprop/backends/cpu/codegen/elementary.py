"""Vectorised elementary functions, accurate to a few ULP.

LLVM's intrinsics would call libm once per lane. The coefficients are Taylor series or fitted approximations.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial.chebyshev import Chebyshev, cheb2poly

from deltaprop.backends.cpu.codegen.values import I32, Float, Int

# Cody-Waite constants: the leading parts have few significant bits, so their integer multiples are exact.
_LN2 = (355 / 512, -2.1219444005469057e-4)
_PI = (201 / 2**6, 32 / 2**15, -598 / 2**26, 1.984187159361081e-09)
# erf(x) = x P(x²) / Q(x²), a minimax fit with a relative error of 2e-8. Beyond the limit, erf rounds to 1 in float32.
_ERF_LIMIT = 3.92
_ERF_P = 1.12837915, 0.190404708, 0.0527484944, 0.00376554171, 0.000284881055, 2.05010158e-06
_ERF_Q = 1.0, 0.502074521, 0.114108388, 0.0149690672, 0.00116251723, 3.80917748e-05


def _get_finfo(x: Float) -> "np.finfo[np.floating]":
    return np.finfo(np.float32 if x.itemsize == 4 else np.float64)


def _get_terms(x: Float, float32_count: int, float64_count: int) -> range:
    return range(float32_count if x.itemsize == 4 else float64_count)


def _evaluate_polynomial(x: Float, coefficients: Sequence[float]) -> Float:
    total = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _round_to_integer(x: Float) -> tuple[Float, Int]:
    """Round to the nearest integer by adding 1.5 * 2^mantissa_bits. Return it as a float and as an integer."""
    magic = x.coerce(1.5 * 2.0 ** _get_finfo(x).nmant)
    shifted = x + magic
    return shifted - magic, shifted.bits - magic.bits


def _reduce_argument(x: Float, n: Float, parts: Sequence[float]) -> Float:
    for part in parts:
        x = n * -part + x
    return x


def _decompose_exp(x: Float) -> tuple[Float, Float]:
    """Return (h, p) such that exp(x) = 2h (1 + p). h = 2^(n-1) is finite whenever exp(x) is."""
    info = _get_finfo(x)
    x = x.clamp_min(info.minexp * math.log(2)).clamp_max(float(info.maxexp + 0.25) * math.log(2))
    n, n_integer = _round_to_integer(x * (1 / math.log(2)))
    r = _reduce_argument(x, n, _LN2)
    half_scale = x.from_bits((n_integer + (info.maxexp - 2)) << info.nmant)
    return half_scale, r * r * _evaluate_polynomial(r, [1 / math.factorial(k + 2) for k in _get_terms(x, 6, 12)]) + r


def exp(x: Float) -> Float:
    half_scale, p = _decompose_exp(x)
    return x.wrap(((p * 2 + 2) * half_scale).ir)


def expm1(x: Float) -> Float:
    half_scale, p = _decompose_exp(x)
    return (half_scale * p + (half_scale - 0.5)) * 2


def tanh(x: Float) -> Float:
    t = expm1(abs(x) * -2)
    return (t / (t + 2)).apply_intrinsic("copysign", x.ir)


def log(x: Float) -> Float:
    """With x = 2^n m and m within √2 of 1, ln m = 2 atanh s for s = (m - 1) / (m + 1)."""
    mantissa_bits = _get_finfo(x).nmant
    n = (x.bits - x.coerce(math.sqrt(0.5)).bits) >> mantissa_bits
    m = x.from_bits(x.bits - (n << mantissa_bits))
    s = (m - 1) / (m + 1)
    series = s * _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in _get_terms(x, 5, 11)])
    result = n.cast("trunc", I32).to_float(x.itemsize) * math.log(2) + series
    non_positive_result = x.coerce(-math.inf).where(x.equals(0), math.nan)
    return result.where(x < math.inf, x).where(x > 0, non_positive_result)


def log1p(x: Float) -> Float:
    x = x.wrap(x.ir)
    u = x + 1
    # The second term compensates for the rounding error of 1 + x.
    return log(u) + ((x - (u - 1)) / u).where((u > 0) & (u < math.inf), 0)


def _compute_sine(x: Float, quarter_turns: int) -> Float:
    """sin(x + quarter_turns π/2) = ± sin r, with |r| ≤ π/2."""
    n, n_integer = _round_to_integer(x * (1 / math.pi) + quarter_turns / 2)
    r = _reduce_argument(x, n - quarter_turns / 2, _PI).clamp_min(-2).clamp_max(2)
    sine = r * _evaluate_polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in _get_terms(x, 7, 11)])
    return x.from_bits(sine.bits ^ (n_integer << (8 * x.itemsize - 1)))


def sin(x: Float) -> Float:
    return _compute_sine(x, 0)


def cos(x: Float) -> Float:
    return _compute_sine(x, 1)


def _interpolate(function: Callable[[float], float], x: Float, domain: tuple[float, float], terms: range) -> Float:
    interpolant = Chebyshev.interpolate(np.vectorize(function), len(terms) - 1, domain=list(domain))
    offset, scale = interpolant.mapparms()
    return _evaluate_polynomial(x * float(scale) + float(offset), cheb2poly(interpolant.coef).tolist())


def erf(x: Float) -> Float:
    if x.itemsize == 4:
        square = x * x
        ratio = x * _evaluate_polynomial(square, _ERF_P) / _evaluate_polynomial(square, _ERF_Q)
        return (
            x.coerce(1)
            .apply_intrinsic("copysign", x.ir)
            .where(square > _ERF_LIMIT**2, ratio.clamp_min(-1).clamp_max(1))
        )
    abs_x = abs(x).clamp_max(6)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(18)]
    taylor_sum = abs_x * _evaluate_polynomial(abs_x * abs_x, series)
    # The domain extends beyond 1 because the interpolant's rounding error is largest at its endpoints.
    erfcx = _interpolate(lambda t: math.erfc(1 / t) * math.exp(t**-2), 1 / abs_x, (1 / 6, 1.05), range(24))
    return taylor_sum.where(abs_x < 1, 1 - exp(-(abs_x * abs_x)) * erfcx).apply_intrinsic("copysign", x.ir)
