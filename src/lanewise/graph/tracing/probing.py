"""Runs a call on one blank lane, so that torch itself says what the result is like.

Meta and fake tensors would do the same, but their first use costs a second of imports.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lanewise.core.errors import Untraceable
from lanewise.core.scope import outside_any_scope
from lanewise.core.strides import dense_strides
from lanewise.core.torch_private import no_torch_function, shares_storage, write_count
from lanewise.core.trees import arguments_in
from lanewise.graph.calls import Call
from lanewise.graph.tracing.symbols import Symbol


class Outcome(NamedTuple):
    """``results`` are the tensors in ``returned``."""

    operands: list[torch.Tensor]
    returned: Any
    results: list[torch.Tensor]
    has_written: bool

    def base_of(self, result: torch.Tensor) -> int | None:
        """The operand whose memory the result has."""
        with no_torch_function():
            return next((k for k, x in enumerate(self.operands) if shares_storage(x, result)), None)


def _blank(like: Symbol, fill: Callable[[torch.Tensor], Any], *, tiny: bool) -> torch.Tensor:
    shape, strides = like.shape, like.strides
    if tiny:
        shape, strides = torch.Size([1] * like.ndim), (1,) * like.ndim
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.zeros(span if shape.numel() else 0, dtype=like.dtype, device=like.device)
    blank = memory.as_strided(shape, strides)
    fill(blank[tuple(slice(None, None if stride else 1) for stride in strides)])
    return blank


def _identity(blank: torch.Tensor) -> None:
    is_matrix = blank.ndim > 1 and blank.is_floating_point()
    (blank.diagonal(0, -2, -1) if is_matrix else blank).fill_(blank.is_floating_point())


# Zeros are in range as indices; divisors, weights and matrices to invert need the others.
_FILLS = (lambda blank: None, lambda blank: blank.fill_(1), _identity)


def is_dense(symbol: Symbol) -> bool:
    wanted = zip(symbol.shape, symbol.strides, dense_strides(symbol.shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in wanted)


def probe(call: Call, symbols: Sequence[Symbol], *, tiny: bool = False) -> Outcome:
    """With ``tiny``, each axis has one element. No exception reaches the user's handlers, since
    real values might not have raised it."""
    errors = []
    for fill in _FILLS:
        with outside_any_scope(), no_torch_function():
            operands = [_blank(symbol, fill, tiny=tiny) for symbol in symbols]
            args, kwargs = call.filled(tuple(operands))
            writes = list(map(write_count, operands))
            try:
                returned = call.func(*args, **kwargs)
            except Exception as error:
                errors.append(error)
                continue
            has_written = writes != list(map(write_count, operands))
        results = [item for item in arguments_in(returned) if isinstance(item, torch.Tensor)]
        return Outcome(operands, returned, results, has_written)
    raise Untraceable(f"{call.name} raises {type(errors[0]).__name__}: {errors[0]}")
