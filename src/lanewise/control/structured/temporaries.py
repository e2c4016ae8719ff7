"""Operators and simple calls nested in an expression, as rewritten code calls them.

No user code can see what one of these passes to the next. So that is a bare ``Batched``, which
spares making a Tensor, and the next may overwrite it, which spares memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from lanewise.control.structured.branches import finished
from lanewise.control.structured.callees import callee
from lanewise.control.structured.expressions import SIMPLE_CALLS
from lanewise.core.batched import Batched
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import python_operator
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import (
    any_autocast_is_on,
    count_dispatch_modes,
    count_function_modes,
    forward_mode_is_on,
    is_in_host_memory,
    no_torch_function,
    transforms_are_running,
)
from lanewise.ops.products import Product
from lanewise.ops.shortcuts import ABSENT, COMPUTATIONS, FAILURES, UNARY, value_at_hand

# With fewer elements, new memory costs less than finding out whether the old will do.
_LEAST_OVERWRITTEN = 1 << 14
_WITH_LANES = frozenset({Tensor, Batched, Product})
_NUMBERS = frozenset({int, float})
_COMPARISONS = frozenset({"__lt__", "__le__", "__gt__", "__ge__"})
_ARITHMETIC = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "truediv": torch.div}
# The function that takes ``out``, for those whose result on floats has the operands' type.
_WITH_OUT: dict[Any, Any] = {
    **{getattr(torch.Tensor, f"__{name}__"): func for name, func in _ARITHMETIC.items()},
    **{getattr(owner, n): getattr(torch, n) for n in UNARY for owner in (torch, torch.Tensor)},
}


def _computed(name: str, func: Any, left: Any, right: Any = ABSENT) -> Batched | None:
    scope = current_scope()
    if scope.interpreter.recording or transforms_are_running():
        return None
    if count_function_modes() > scope.catching:  # any but ours must see the call
        return None
    with no_torch_function():
        if func in _WITH_OUT:
            if type(left) is Batched and left.data.numel() >= _LEAST_OVERWRITTEN:
                func = partial(_overwriting, func, left.data)
            elif type(right) is Batched and right.data.numel() >= _LEAST_OVERWRITTEN:
                func = partial(_overwriting, func, right.data)
        if type(left) is Tensor:
            left = value_at_hand(left, scope)
        if type(right) is Tensor:
            right = value_at_hand(right, scope)
        elif type(right) is float and name in _COMPARISONS and type(left) is Batched:
            if left.data.dtype is torch.float32 and is_in_host_memory(left.data):
                return Batched(func(left.data, _as_float32(right)), left.dims)
        try:
            return COMPUTATIONS[name](func, left, right)
        except FAILURES:
            return None


@lru_cache(maxsize=64)
def _as_float32(bound: float) -> torch.Tensor:
    """Torch would convert it in each call, which takes longer than comparing a few lanes."""
    return torch.tensor(bound, dtype=torch.float32, device="cpu")


def _overwriting(func: Any, spare: torch.Tensor, *operands: Any) -> torch.Tensor:
    is_watched = any_autocast_is_on() or count_dispatch_modes() or forward_mode_is_on()
    if is_watched or not spare.is_floating_point():
        return func(*operands)
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            if operand.requires_grad or not operand.is_contiguous():
                return func(*operands)
            if operand is not spare and not _broadcasts_to(operand.shape, spare.shape):
                return func(*operands)
    return _WITH_OUT[func](*operands, out=spare)


def _broadcasts_to(shape: torch.Size, room: torch.Size) -> bool:
    if shape == room or len(shape) != len(room):
        return shape == room
    return all(size in (1, most) for size, most in zip(shape, room, strict=True))


def operator(name: str, left: Any, right: Any) -> Any:
    """``left <name> right``, where the name is that of the special method."""
    if type(left) in _WITH_LANES or type(right) in _WITH_LANES:
        if type(left) in _NUMBERS and name in ("__add__", "__mul__"):
            result = _computed(name, _METHODS[name], right, left)
        else:
            result = _computed(name, _METHODS[name], left, right)
        if result is not None:
            return result
    return _OPERATORS[name](finished(left), finished(right))


def method(name: str, receiver: Any) -> Any:
    """``receiver.<name>()``."""
    if type(receiver) in _WITH_LANES:
        if (result := _computed(name, _METHODS[name], receiver)) is not None:
            return result
    return callee(getattr(finished(receiver), name))()


def function(name: str, func: Any, operand: Any) -> Any:
    """``func(operand)``, where the function is written like torch's of this name."""
    if func is _FUNCTIONS[name] and type(operand) in _WITH_LANES:
        if (result := _computed(name, func, operand)) is not None:
            return result
    return callee(func)(finished(operand))


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    f"__{name}__": python_operator(name)
    for name in (*_ARITHMETIC, "matmul", "lt", "le", "gt", "ge")
}
_FUNCTIONS = {name: getattr(torch, name) for name in SIMPLE_CALLS}
_METHODS = {name: getattr(torch.Tensor, name) for name in (*_OPERATORS, *_FUNCTIONS)}
