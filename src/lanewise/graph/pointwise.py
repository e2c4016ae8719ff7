"""The pointwise ops of the IR, and the torch function that computes each."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Pointwise(NamedTuple):
    """Of its ``arity`` operands, the last ``settings`` are constants: torch wants numbers there."""

    function: Callable[..., Any]
    arity: int
    settings: int = 0


def _named(module: Any, names: str, arity: int, settings: int = 0) -> dict[str, Pointwise]:
    return {name: Pointwise(getattr(module, name), arity, settings) for name in names.split()}


COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})

DIVISIONS = frozenset({"floor_divide", "trunc_divide", "remainder", "fmod"})
# The ops whose result is bool whatever their operands are.
PREDICATES = COMPARISONS | {
    *("isnan", "isinf", "isfinite", "signbit"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
}

POINTWISE: dict[str, Pointwise] = {
    **_named(
        torch,
        """neg abs sign signbit square sqrt rsqrt reciprocal floor ceil trunc round frac
        exp exp2 expm1 log log2 log10 log1p sigmoid logit sin cos tan asin acos atan sinc
        sinh cosh tanh asinh acosh atanh deg2rad rad2deg erf erfc erfinv lgamma digamma i0
        isnan isinf isfinite logical_not bitwise_not relu selu""",
        1,
    ),
    **_named(torch.special, "erfcx ndtr log_ndtr ndtri entr i0e i1 i1e", 1),
    **_named(F, "relu6 logsigmoid silu mish gelu hardsigmoid hardswish softsign tanhshrink", 1),
    **_named(
        torch,
        """add sub mul div floor_divide remainder fmod pow minimum maximum fmin fmax
        clamp_min clamp_max copysign heaviside hypot atan2 logaddexp logaddexp2 xlogy
        eq ne lt le gt ge logical_and logical_or logical_xor
        bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift""",
        2,
    ),
    **_named(torch.special, "xlog1py", 2),
    **_named(torch, "where clamp lerp", 3),
    **_named(F, "leaky_relu elu celu hardshrink softshrink", 2, settings=1),
    **_named(F, "hardtanh softplus", 3, settings=2),
    "nan_to_num": Pointwise(torch.nan_to_num, 4, settings=3),
    "trunc_divide": Pointwise(partial(torch.div, rounding_mode="trunc"), 2),
    "gelu_tanh": Pointwise(partial(F.gelu, approximate="tanh"), 1),
}
