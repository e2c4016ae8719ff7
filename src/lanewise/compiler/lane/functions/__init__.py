"""The pure ops beyond ``ARITHMETIC``, named as in torch, and their expansions into it."""

from lanewise.compiler.lane.functions import (  # noqa: F401  (they fill the table)
    activations,
    exact,
    exponential,
    power,
    special,
    trigonometric,
)
from lanewise.compiler.lane.functions.table import FUNCTIONS, Function, expand

__all__ = ["FUNCTIONS", "Function", "expand"]
