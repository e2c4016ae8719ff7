"""Nested operators on nothing but names and numbers, run as one step.

Such an expression runs no code of the user's. So all that ``temporaries`` decides for each operator
is decided here once for each form of the operands, and the plan is a tree of plain torch calls.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from lanewise.control.structured.temporaries import FUNCTIONS, as_float32
from lanewise.core.batched import Batched, same_dims
from lanewise.core.scope import current_scope
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import (
    any_autocast_is_on,
    count_dispatch_modes,
    count_function_modes,
    forward_mode_is_on,
    no_torch_function,
    transforms_are_running,
)
from lanewise.ops.shortcuts import FAILURES, UNARY, value_at_hand

_ARITHMETIC = {
    "__add__": torch.add,
    "__sub__": torch.sub,
    "__mul__": torch.mul,
    "__truediv__": torch.div,
}
_COMPARISONS = {"__lt__": torch.lt, "__le__": torch.le, "__gt__": torch.gt, "__ge__": torch.ge}
_REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}

_Run = Callable[[list], Any]  # takes the data of the operands


def formula(text: str, *operands: Any) -> Batched | None:
    """None leaves the expression to be run one operator at a time, which also words its errors.

    The text is in postfix: the position of an operand, the special method of an operator,
    ``.name`` for a method, or ``name`` for a function of the operand before its argument.
    """
    if Tensor not in map(type, operands):
        return None
    scope = current_scope()
    if scope.interpreter.recording or count_function_modes() > scope.catching:
        return None
    if transforms_are_running() or count_dispatch_modes() or any_autocast_is_on():
        return None
    dims: Any = None
    data, forms = [], []
    is_dense, is_tracked = True, forward_mode_is_on()
    with no_torch_function():
        for operand in operands:
            form: Any = type(operand)
            if form is Tensor:
                value = value_at_hand(operand, scope)
                if type(value) is not Batched:
                    return None
                if dims is None:
                    dims = value.dims
                elif value.dims is not dims and not same_dims(dims, value.dims):
                    return None
                form, operand = operand._form, value.data
                is_dense = is_dense and operand.is_contiguous()
                is_tracked = is_tracked or operand.requires_grad
            elif form is torch.Tensor or form is torch.nn.Parameter:
                if operand.layout is not torch.strided or operand.is_nested:
                    return None
                form = operand.shape, operand.dtype, operand.device, operand.is_contiguous()
                is_tracked = is_tracked or operand.requires_grad
            elif operand is torch:
                form = torch
            elif form is not float and form is not int:
                return None
            data.append(operand)
            forms.append(form)
        run = _plan(text, len(dims), is_dense, is_tracked, *forms)
        try:
            return run and Batched(run(data), dims)
        except (*FAILURES, ArithmeticError, _Unplanned):
            return None


class _Unplanned(Exception):
    pass


class _Term(NamedTuple):
    run: _Run
    shape: tuple[int, ...] | None = None  # of one lane; None for a Python number
    has_lanes: bool = False
    is_dense: bool = True
    is_spare: bool = False  # nothing else holds its memory


@lru_cache(maxsize=1024)
def _plan(text: str, dims: int, is_dense: bool, is_tracked: bool, *forms: Any) -> _Run | None:
    kinds = {form[1:3] for form in forms if type(form) is tuple}
    dtype, device = kinds.pop()
    # With one floating type there is no promotion, whose rules differ for a lane with no axes.
    if kinds or not dtype.is_floating_point:
        return None
    planner = _Planner(dims, is_tracked, dtype is torch.float32 and device.type == "cpu")
    tokens, stack = text.split(), []
    try:
        for count, token in enumerate(tokens, 1):
            if token.isdigit():
                stack.append(_operand(int(token), forms[int(token)], is_dense))
            elif token.startswith("__"):
                right, left = _checked(stack.pop()), _checked(stack.pop())
                if token in _COMPARISONS and count < len(tokens):
                    return None
                stack.append(planner.binary(token, left, right))
            else:
                term = planner.unary(token.lstrip("."), _checked(stack.pop()))
                if not token.startswith("."):
                    term = _as_function(token, stack.pop(), term)
                stack.append(term)
    except _Unplanned:
        return None
    return stack[0].run


def _operand(position: int, form: Any, is_dense: bool) -> Any:
    if form is torch:
        return torch
    run = operator.itemgetter(position)
    if type(form) is not tuple:
        return _Term(run)
    has_lanes = len(form) == 3
    return _Term(run, tuple(form[0]), has_lanes, is_dense if has_lanes else form[3])


def _checked(term: Any) -> _Term:
    if type(term) is not _Term:
        raise _Unplanned
    return term


def _as_function(name: str, owner: Any, term: _Term) -> _Term:
    if owner is not torch:
        raise _Unplanned
    namespace, original, inner = vars(torch), FUNCTIONS[name], term.run

    def run(data: list) -> Any:
        if namespace[name] is not original:  # patched
            raise _Unplanned
        return inner(data)

    return term._replace(run=run)


class _Planner:
    def __init__(self, dims: int, is_tracked: bool, is_float32_on_cpu: bool) -> None:
        self._dims, self._is_tracked = dims, is_tracked
        self._is_float32_on_cpu = is_float32_on_cpu

    def _made(self, run: _Run, shape: tuple[int, ...], *sources: _Term) -> _Term:
        is_dense = all(term.is_dense for term in sources)
        return _Term(run, shape, True, is_dense, is_dense and not self._is_tracked)

    def unary(self, name: str, term: _Term) -> _Term:
        if term.shape is None or not term.has_lanes:
            raise _Unplanned
        if name in _REDUCTIONS:
            if not term.shape or (self._is_tracked and name != "sum"):
                raise _Unplanned
            axes = -1 if len(term.shape) == 1 else tuple(range(-len(term.shape), 0))
            return self._made(_with_constant(_REDUCTIONS[name], term.run, axes), (), term)
        call = _over_itself if term.is_spare and name in UNARY else _of_one
        return self._made(call(FUNCTIONS[name], term.run), term.shape, term)

    def binary(self, name: str, left: _Term, right: _Term) -> _Term:
        if name == "__matmul__":
            return self._product(left, right)
        if left.shape is None and right.shape is None and name in _ARITHMETIC:
            return _Term(_of_two(getattr(operator, name), left.run, right.run))
        if not (left.has_lanes or right.has_lanes):
            raise _Unplanned
        try:
            shape = np.broadcast_shapes(left.shape or (), right.shape or ())
        except ValueError:
            raise _Unplanned from None
        if left.shape is None and name in ("__add__", "__mul__"):
            left, right = right, left
        first, second = self._aligned(left, shape), self._aligned(right, shape)
        is_dense = left.is_dense and right.is_dense
        if left.shape is None:
            run = _of_two(getattr(operator, name), first, second)
        elif name in _COMPARISONS:
            if right.shape is None and self._is_float32_on_cpu:
                second = _of_one(_bound, second)
            run = _of_two(_COMPARISONS[name], first, second)
        elif is_dense and left.is_spare and left.shape == shape:
            run = _over_first(_ARITHMETIC[name], first, second)
        elif is_dense and right.is_spare and right.shape == shape:
            run = _over_second(_ARITHMETIC[name], first, second)
        else:
            run = _of_two(_ARITHMETIC[name], first, second)
        return self._made(run, shape, left, right)

    def _aligned(self, term: _Term, shape: tuple[int, ...]) -> _Run:
        run = term.run
        for _ in range(len(shape) - len(term.shape or ()) if term.has_lanes else 0):
            run = _with_constant(torch.unsqueeze, run, self._dims)
        return run

    def _product(self, left: _Term, right: _Term) -> _Term:
        vectors, matrix = (left, right) if left.has_lanes else (right, left)
        if matrix.has_lanes or not vectors.has_lanes or vectors.shape is None:
            raise _Unplanned
        if len(vectors.shape) != 1 or matrix.shape is None or len(matrix.shape) != 2:
            raise _Unplanned
        product = torch.mm if self._dims == 1 else torch.matmul
        columns = matrix.run if left.has_lanes else _of_one(torch.t, matrix.run)
        shape = matrix.shape[1:] if left.has_lanes else matrix.shape[:1]
        return self._made(_of_two(product, vectors.run, columns), shape, vectors)


def _bound(number: float) -> Any:
    return as_float32(number) if type(number) is float else number


def _of_one(func: Any, operand: _Run) -> _Run:
    return lambda data: func(operand(data))


def _of_two(func: Any, first: _Run, second: _Run) -> _Run:
    return lambda data: func(first(data), second(data))


def _with_constant(func: Any, operand: _Run, constant: Any) -> _Run:
    return lambda data: func(operand(data), constant)


def _over_itself(func: Any, operand: _Run) -> _Run:
    return lambda data: func(spare := operand(data), out=spare)


def _over_first(func: Any, first: _Run, second: _Run) -> _Run:
    return lambda data: func(spare := first(data), second(data), out=spare)


def _over_second(func: Any, first: _Run, second: _Run) -> _Run:
    return lambda data: func(first(data), spare := second(data), out=spare)
