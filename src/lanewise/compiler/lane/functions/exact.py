"""Functions that need no approximation: signs, tests, bounds and divisions."""

import functools
import math

import torch

from lanewise.compiler.lane.builder import Scalar
from lanewise.compiler.lane.functions.floats import (
    LAYOUTS,
    at_least,
    bits,
    by_width,
    flip_sign,
    fma,
    like,
    sqrt,
    trunc,
    where,
)
from lanewise.compiler.lane.functions.table import of_floats, of_numbers


@of_numbers
def isnan(x: Scalar) -> Scalar:
    return x.ne(x)


@of_numbers
def isinf(x: Scalar) -> Scalar:
    return abs(x).eq(math.inf) if x.dtype.is_floating_point else x.builder.const(False, torch.bool)


@of_numbers
def isfinite(x: Scalar) -> Scalar:
    return abs(x) < math.inf if x.dtype.is_floating_point else x.builder.const(True, torch.bool)


@of_numbers
def signbit(x: Scalar) -> Scalar:
    return (bits(x) if x.dtype.is_floating_point else x) < 0


@of_numbers
def sign(x: Scalar) -> Scalar:
    return where(x > 0, 1, where(x < 0, -1, like(x, 0)))


@of_floats
def copysign(x: Scalar, y: Scalar) -> Scalar:
    return flip_sign(abs(x), bits(y))


@of_numbers
def heaviside(x: Scalar, at_zero: Scalar) -> Scalar:
    return where(x.eq(0), at_zero, (x > 0).cast(x.dtype))


@of_floats
def nan_to_num(x: Scalar, nan: Scalar, posinf: Scalar, neginf: Scalar) -> Scalar:
    return where(isnan(x), nan, where(x.eq(math.inf), posinf, where(x.eq(-math.inf), neginf, x)))


@of_floats
def frac(x: Scalar) -> Scalar:
    return x - trunc(x)


@of_numbers
def square(x: Scalar) -> Scalar:
    return x * x


@of_floats
def reciprocal(x: Scalar) -> Scalar:
    return 1 / x


@of_floats
def rsqrt(x: Scalar) -> Scalar:
    return 1 / sqrt(x)


@of_floats
def deg2rad(x: Scalar) -> Scalar:
    return x * (math.pi / 180)


@of_floats
def rad2deg(x: Scalar) -> Scalar:
    return x * (180 / math.pi)


@of_floats
def lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    """Measured from the nearer end, so that both ends are exact."""
    near = abs(weight) < 0.5
    return fma(where(near, weight, weight - 1), end - start, where(near, start, end))


@of_numbers
def clamp_min(x: Scalar, low: Scalar) -> Scalar:
    return where((x < low) | isnan(low), low, x)


@of_numbers
def clamp_max(x: Scalar, high: Scalar) -> Scalar:
    return where((high < x) | isnan(high), high, x)


@of_numbers
def clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return clamp_max(clamp_min(x, low), high)


@of_numbers
def fmin(x: Scalar, y: Scalar) -> Scalar:
    return where((y < x) | isnan(x), y, x)


@of_numbers
def fmax(x: Scalar, y: Scalar) -> Scalar:
    return where((x < y) | isnan(x), y, x)


@of_numbers
def amax(*elements: Scalar) -> Scalar:
    """Unlike a chain of ``maximum``, it splits its gradient evenly among ties."""
    return functools.reduce(functools.partial(elements[0].builder.apply, "maximum"), elements)


@of_numbers
def amin(*elements: Scalar) -> Scalar:
    return functools.reduce(functools.partial(elements[0].builder.apply, "minimum"), elements)


@of_floats
def norm(*elements: Scalar) -> Scalar:
    """Unlike the root of a sum of squares, it has a gradient of zero at the origin."""
    first, *others = elements
    if not others:
        return abs(first)
    return sqrt(functools.reduce(lambda total, x: fma(x, x, total), others, first * first))


@of_floats
def hypot(x: Scalar, y: Scalar) -> Scalar:
    x, y = abs(x), abs(y)
    larger = at_least(x, y)
    limit, factor = by_width(x, 2.0**50, 2.0**450), by_width(x, 2.0**90, 2.0**600)
    huge, tiny = larger > limit, larger < 1 / limit
    scale = where(huge, 1 / factor, where(tiny, factor, like(x, 1)))
    length = norm(x * scale, y * scale) * where(huge, factor, where(tiny, 1 / factor, like(x, 1)))
    return where(x.eq(math.inf) | y.eq(math.inf), math.inf, length)


@of_numbers
def fmod(x: Scalar, y: Scalar) -> Scalar:
    """A rounded quotient leaves a remainder that ``fma`` gives exactly, so this is exact."""
    b = x.builder
    if not x.dtype.is_floating_point:
        return b.apply("remainder", x, y)
    dividend, divisor = abs(x), abs(y)
    quotient = trunc(dividend / divisor)

    def step(rest: Scalar) -> list[Scalar]:
        multiple = divisor
        for _ in range(2):
            overflows = abs(rest / multiple).eq(math.inf)
            multiple = where(overflows, multiple * by_width(x, 2.0**120, 2.0**1000), multiple)
        rest = fma(-trunc(rest / multiple), multiple, rest)
        return [abs(rest) >= divisor, rest]

    (rest,) = b.rarely(
        quotient >= 2.0 ** LAYOUTS[x.dtype].fraction_bits,
        lambda: b.loop([dividend], step),
        [where(dividend < divisor, dividend, fma(-quotient, divisor, dividend))],
    )
    return copysign(where(rest < 0, rest + divisor, rest), x)


def _opposes(rest: Scalar, divisor: Scalar) -> Scalar:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@of_numbers
def modulo(x: Scalar, y: Scalar) -> Scalar:
    """Python's ``%`` and ``torch.remainder``."""
    rest = fmod(x, y)
    return where(_opposes(rest, y), rest + y, rest)


@of_numbers
def floor_divide(x: Scalar, y: Scalar) -> Scalar:
    rest = fmod(x, y)
    borrow = _opposes(rest, y).cast(x.dtype)
    if not x.dtype.is_floating_point:
        return x.builder.apply("quotient", x, y) - borrow
    # The quotient of an exact multiple can still round to just beside an integer.
    multiple = (x - rest) / y - borrow
    below = x.builder.apply("floor", multiple)
    whole = where(multiple - below > 0.5, below + 1, below)
    return where(y.eq(0), x / y, where(multiple.eq(0), copysign(multiple, x / y), whole))
