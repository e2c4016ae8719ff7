"""``if`` and the expressions that branch, as rewritten code calls them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lanewise.control.choices import Choice
from lanewise.control.functional import refuse_jit_trace
from lanewise.control.numbers import Number
from lanewise.control.structured.state import Cells, State, cells_of
from lanewise.core.batched import Batched
from lanewise.core.failures import is_of_some_lanes
from lanewise.core.reading import tensor_of, value_of
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import TensorLike
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import no_torch_function

_Block = Callable[[], Any]


def may_differ(value: Any) -> bool:
    """Whether this is a tensor whose value Python cannot simply be told."""
    if isinstance(value, Tensor):
        return current_scope().interpreter.recording or bool(
            value._value.dims or value._cell.value.dims
        )
    return isinstance(value, torch.Tensor) and current_scope().interpreter.recording


def as_bool(value: Any) -> bool | Number:
    if type(value) is bool:
        return value
    if isinstance(value, Number):
        if value.kind is bool:
            return value
        value = value.tensor
    elif isinstance(value, TensorLike) or (isinstance(value, Choice) and hasattr(value, "ndim")):
        value = value.as_tensor()
    if not may_differ(value) or value.numel() != 1:
        if isinstance(value, torch.Tensor):
            refuse_jit_trace()
        return bool(value)
    value = value.reshape(()) if value.ndim else value
    # A copy, since a Python bool does not change when its tensor is written to.
    return Number(value.clone() if value.dtype == torch.bool else value != 0)


def finished(value: Any) -> Any:
    return tensor_of(value) if isinstance(value, Batched) else value


def truth(value: Any) -> bool | Number:
    """``as_bool``, which need not copy a temporary."""
    tensor = finished(value)
    if tensor is not value and tensor.dtype is torch.bool and not tensor.ndim:
        return Number(tensor)
    return as_bool(tensor)


def verdict(value: Any) -> bool | Number | Batched:
    """``truth``, or the temporary itself if it is one bool in each lane."""
    if type(value) is Batched:
        with no_torch_function():
            if value.data.dtype is torch.bool and value.data.ndim == len(value.dims):
                return value
    return truth(value)


def negated(test: bool | Number) -> bool | Number:
    return Number(~test.tensor) if isinstance(test, Number) else not test


def branch(
    test: bool | Number,
    then: _Block,
    otherwise: _Block,
    bound: Any = None,
    then_needs: Any = None,
    otherwise_needs: Any = None,
) -> Any:
    """The last three are functions that close over: the variables that either side binds, and
    those of them that the lanes of each side may read later."""
    if not isinstance(test, Number):
        return then() if test else otherwise()
    sides = [(otherwise, cells_of(otherwise_needs)), (then, cells_of(then_needs))]
    return fork(test, sides, cells_of(bound), [then, otherwise])


def fork(test: Number, sides: list[tuple[_Block, Cells]], cells: Cells, code: list[Any]) -> Any:
    """Runs the first side where the test is false and the second where it is true."""
    outer = current_scope()
    if not outer.interpreter.recording and test.tensor.device.type == "cpu":  # so asking is free
        known = outer.interpreter.uniform(test.tensor)
        if known or (known is False and all(dim.size for dim in value_of(test.tensor).dims)):
            return sides[known][0]()
    state = State(cells, code)

    def side(block: _Block, needed: Cells) -> _Block:
        def run() -> Any:
            if current_scope() is outer:  # all lanes go this way
                state.let_go()
                return (block(),)
            try:
                return state.get_with(needed, block())
            finally:
                state.reset()

        return run

    with state.joining():
        merged = outer.interpreter.switch(test.tensor, [side(*pair) for pair in sides])
    return state.set_with(merged) if isinstance(merged, list) else merged[0]


def both(left: Any, right: _Block) -> Any:
    test = as_bool(left)
    return branch(test, right, lambda: False if test is left else left)


def either(left: Any, right: _Block) -> Any:
    test = as_bool(left)
    return branch(test, lambda: True if test is left else left, right)


def compare(left: Any, link: tuple[Callable[[Any, Any], Any], _Block], *rest: Any) -> Any:
    """``left < middle < ...``; a link is a comparison and its right operand."""
    comparison, operand = link
    middle = operand()
    outcome = comparison(left, middle)
    return both(outcome, lambda: compare(middle, *rest)) if rest else outcome


def check_handler() -> None:
    """Starts each ``except`` block. Only a vmap can send some lanes there and not others."""
    _raise_if_of_some_lanes(sys.exception())


@contextmanager
def managed(manager: Any) -> Iterator[Any]:
    """Stands for each context manager, which may swallow an exception as a handler does."""
    swallowed = []
    with manager as value:
        try:
            yield value
        except Exception as error:
            swallowed += [error] if is_of_some_lanes(error) else []
            raise
    _raise_if_of_some_lanes(swallowed.pop() if swallowed else None)


def _raise_if_of_some_lanes(error: BaseException | None) -> None:
    if error is not None and is_of_some_lanes(error):
        error.add_note("Lanes of dims cannot take an except block apart; test first, or use vmap.")
        raise error
