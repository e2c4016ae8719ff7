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
_WITH_LANES = frozenset({Tensor, Product})
_NUMBERS = frozenset({int, float})
_COMPARISONS = frozenset({"__lt__", "__le__", "__gt__", "__ge__"})
_ARITHMETIC = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "truediv": torch.div}
# The function that takes ``out``, for those whose result on floats has the operands' type.
_WITH_OUT: dict[Any, Any] = {
    **{getattr(torch.Tensor, f"__{name}__"): func for name, func in _ARITHMETIC.items()},
    **{getattr(owner, n): getattr(torch, n) for n in UNARY for owner in (torch, torch.Tensor)},
}


def applied(name: str, left: Any, right: Any = ABSENT, called: Any = ABSENT) -> Any:
    """``left <name> right``, where the name is that of the special method; ``left.<name>()``; or
    ``called(left)``, which is torch's function of that name. One function, since it is hot."""
    first, second, scope = left, right, current_scope()
    # A temporary shows that this expression has been found unwatched.
    if type(left) is Batched or type(right) is Batched or _has_unwatched_lanes(left, right):
        if type(left) in _NUMBERS and name in ("__add__", "__mul__"):
            first, second = right, left
        func = _METHODS[name] if called is ABSENT else called
        with no_torch_function():
            if func in _WITH_OUT:
                if type(first) is Batched and first.data.numel() >= _LEAST_OVERWRITTEN:
                    func = partial(_overwriting, func, first.data)
                elif type(second) is Batched and second.data.numel() >= _LEAST_OVERWRITTEN:
                    func = partial(_overwriting, func, second.data)
            if type(first) is Tensor:
                first = value_at_hand(first, scope)
            if type(second) is Tensor:
                second = value_at_hand(second, scope)
            elif type(second) is float and name in _COMPARISONS and type(first) is Batched:
                if first.data.dtype is torch.float32 and is_in_host_memory(first.data):
                    return Batched(func(first.data, as_float32(second)), first.dims)
            try:
                if (result := COMPUTATIONS[name](func, first, second)) is not None:
                    return result
            except FAILURES:
                pass
    if right is not ABSENT:
        return _OPERATORS[name](finished(left), finished(right))
    if called is ABSENT:
        return callee(getattr(finished(left), name))()
    return callee(called)(finished(left))


def function(name: str, func: Any, operand: Any) -> Any:
    """``func(operand)``, where the function is written like torch's of this name."""
    if func is FUNCTIONS[name]:
        return applied(name, operand, ABSENT, func)
    return callee(func)(finished(operand))


def _has_unwatched_lanes(left: Any, right: Any) -> bool:
    if type(left) not in _WITH_LANES and type(right) not in _WITH_LANES:
        return False
    scope = current_scope()
    if scope.interpreter.recording or transforms_are_running():
        return False
    return count_function_modes() <= scope.catching  # any but ours must see the call


@lru_cache(maxsize=64)
def as_float32(bound: float) -> torch.Tensor:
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


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    f"__{name}__": python_operator(name)
    for name in (*_ARITHMETIC, "matmul", "lt", "le", "gt", "ge")
}
FUNCTIONS = {name: getattr(torch, name) for name in SIMPLE_CALLS}
_METHODS = {name: getattr(torch.Tensor, name) for name in (*_OPERATORS, *FUNCTIONS)}
