"""Random draws that depend only on a seed, a lane's number and the number of its draw.

The generator is Philox4x32-10, from Salmon and others,
"Parallel random numbers: as easy as 1, 2, 3".
"""

import torch

from lanewise.compiler.lane.builder import Scalar
from lanewise.compiler.lane.functions.floats import fma, sqrt
from lanewise.compiler.lane.functions.trigonometric import half_turns

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(seed: Scalar, lane: Scalar, draw: Scalar) -> list[Scalar]:
    """Four int32 words, from a key and the two halves of a counter, all int64."""
    b = seed.builder
    key, words = _halves(seed), [*_halves(draw), *_halves(lane)]
    for _ in range(10):
        words = [
            b.apply("mul_high", words[2], _MULTIPLIERS[1]) ^ words[1] ^ key[0],
            words[2] * _MULTIPLIERS[1],
            b.apply("mul_high", words[0], _MULTIPLIERS[0]) ^ words[3] ^ key[1],
            words[0] * _MULTIPLIERS[0],
        ]
        key = [half + step for half, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def uniform(seed: Scalar, lane: Scalar, draw: Scalar, dtype: torch.dtype) -> Scalar:
    """A draw from [0, 1)."""
    return _fraction(philox(seed, lane, draw)[:2], dtype)


def normal(seed: Scalar, lane: Scalar, draw: Scalar, dtype: torch.dtype) -> Scalar:
    """A draw from the standard normal distribution, by Box and Muller's method."""
    words = philox(seed, lane, draw)
    radius = sqrt(seed.builder.apply("log", 1 - _fraction(words[:2], dtype)) * -2)
    # The sine of a uniform angle has the same distribution over half a turn as over a whole one.
    half_step = torch.finfo(dtype).eps / 4
    return radius * half_turns(_fraction(words[2:], dtype) - 0.5 + half_step)[0]


def _halves(word: Scalar) -> list[Scalar]:
    return [word.cast(torch.int32), (word >> 32).cast(torch.int32)]


def _fraction(words: list[Scalar], dtype: torch.dtype) -> Scalar:
    def top(word: Scalar, count: int) -> Scalar:
        return word.builder.apply("shift_right_unsigned", word, 32 - count).cast(dtype)

    if dtype == torch.float32:
        return top(words[0], 24) * 2.0**-24
    return fma(top(words[0], 26), 2.0**27, top(words[1], 27)) * 2.0**-53
