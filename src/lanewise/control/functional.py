"""``cond``, ``switch`` and ``while_loop``: control flow as functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from lanewise.control.merge import Mismatch, describe, merge
from lanewise.control.numbers import Number
from lanewise.control.side_effects import SideEffects, refuse
from lanewise.core.agreement import refuse_batching
from lanewise.core.dim import Dim
from lanewise.core.dispatch import entering
from lanewise.core.reading import released
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import StandIn
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import jit_is_tracing
from lanewise.core.trees import leaves, map_leaves
from lanewise.ops.promotion import is_inexact


def truth(predicate: Any, role: str = "the predicate") -> bool | torch.Tensor:
    """A Python bool, or a 0-d bool tensor that may differ by lane."""
    if isinstance(predicate, bool | int | float | torch.SymBool | np.bool_ | np.number):
        return bool(predicate)
    value = _one_element(predicate, role)
    return value if value.dtype == torch.bool else value != 0


def _one_element(value: Any, role: str) -> torch.Tensor:
    if isinstance(value, StandIn):
        value = value.as_tensor()
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        raise RuntimeError(
            f"{role} must be a number or a tensor of one element, not {describe(value)}; "
            "reduce a larger tensor with any() or all()"
        )
    refuse_jit_trace()
    return value.reshape(()) if value.ndim else value


def refuse_jit_trace() -> None:
    if jit_is_tracing():
        raise RuntimeError(
            "torch.jit.trace would record only the path that this input takes; "
            "use lw.trace(fn)(*args).to_fx() instead"
        )


def checked_callable(fn: Any, role: str) -> Callable[..., Any]:
    if not callable(fn):
        raise RuntimeError(f"{role} must be callable, not {describe(fn)}")
    return current_scope().interpreter.prepare(fn)


def _check_sequence(values: Any, role: str) -> None:
    if not isinstance(values, tuple | list):
        raise RuntimeError(
            f"{role} must be a tuple or list, not {describe(values)}; write (x,) for just one"
        )


def cond(
    pred: Any,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    """``true_fn(*operands) if pred else false_fn(*operands)``, in each lane.

    Each branch runs on just the lanes that take it.
    """
    _check_sequence(operands, "the operands of cond")
    branches = checked_callable(false_fn, "false_fn"), checked_callable(true_fn, "true_fn")
    test = truth(pred)
    if isinstance(test, bool):
        return branches[test](*operands)
    return _branch(test, branches, operands)


def switch(index: Any, branches: Sequence[Callable[..., Any]], operands: Sequence[Any] = ()) -> Any:
    """``branches[index](*operands)``, in each lane. A negative index counts from the end."""
    _check_sequence(operands, "the operands of switch")
    cases = [checked_callable(branch, f"branch {k}") for k, branch in enumerate(branches)]
    count = len(cases)
    if not count:
        raise ValueError("switch needs at least one branch")

    def out_of_range(*_: Any) -> Any:
        raise IndexError(f"the index of switch is out of range for its {count} branches")

    if isinstance(index, int | np.integer):
        return (cases[index] if -count <= index < count else out_of_range)(*operands)
    choice = _one_element(index, "the index of switch")
    if is_inexact(choice.dtype):
        raise TypeError(f"the index of switch must be an integer, not {choice.dtype}")
    choice = choice.to(torch.int64)
    in_range = (choice >= -count) & (choice < count)
    return _branch(torch.where(in_range, choice % count, count), [*cases, out_of_range], operands)


def _branch(index: torch.Tensor, branches: Sequence[Callable[..., Any]], operands: Any) -> Any:
    def side(branch: Callable[..., Any], effects: SideEffects) -> Any:
        effects.watch()
        try:
            # Containers are rebuilt, so that one branch does not see what another put in them.
            result = branch(*map_leaves(lambda leaf: leaf, operands))
        finally:
            reason = effects.undo()
        return refuse(reason) if reason else result

    def run() -> Any:
        effects = SideEffects([*branches, *leaves(operands)])
        sides = [partial(side, branch, effects) for branch in branches]
        return current_scope().interpreter.switch(index, sides)

    return _in_each_lane([index], run)


def _in_each_lane(deciding: Any, code: Callable[[], Any]) -> Any:
    """Lanes of dims draw for themselves, also while they happen to agree on their path."""
    scope, dims = current_scope(), dims_among(leaves(deciding))
    if dims <= scope.mapped:
        return code()
    with entering(mapped=scope.mapped | dims):
        result = code()
    return map_leaves(released, result, reuse=True)


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]
) -> Any:
    """``while cond_fn(*carry): carry = body_fn(*carry)``, in each lane; returns the last carry.

    Lanes drop out as they finish, and gradients need no bound on the number of steps.
    """
    _check_sequence(carried_inputs, "the carried inputs of while_loop")
    test_fn, step_fn = checked_callable(cond_fn, "cond_fn"), checked_callable(body_fn, "body_fn")
    count = len(carried_inputs)

    def test(carry: list) -> bool | torch.Tensor:
        return truth(test_fn(*carry), "the result of cond_fn")

    def step(carry: list) -> list:
        result = step_fn(*map_leaves(lambda leaf: leaf, carry))
        if not isinstance(result, tuple | list) and count == 1:
            result = [result]
        following = list(result) if isinstance(result, tuple | list) else result
        check_same_type(carry, following, "body_fn")
        return following

    run = partial(loop_without_effects, test, step, list(carried_inputs), [test_fn, step_fn])
    return tuple(_in_each_lane(carried_inputs, run))


def loop_without_effects(
    test: Callable[[list], Any], step: Callable[[list], list], carry: list, code: list[Any]
) -> list:
    """Lanes that go on have all taken the same steps, so one look at the end is enough."""
    effects = SideEffects([*code, *(x for x in leaves(carry) if not torch.is_tensor(x))])

    def watched_step(carry: list) -> list:
        effects.watch()
        return step(carry)

    try:
        last = current_scope().interpreter.while_loop(test, watched_step, carry)
    finally:
        reason = effects.undo()
    return refuse_batching(reason) if reason else last


def check_same_type(before: Any, after: Any, role: str) -> None:
    try:
        merge([before, after], lambda options, _: options[0], any_order=True)
    except Mismatch as mismatch:
        old, new = mismatch.descriptions
        raise RuntimeError(
            f"{role} turns carry{mismatch.path} from {old} into {new}; "
            "a carried value must keep its structure, dtype and shape"
        ) from None


def dims_among(leaves: list[Any]) -> frozenset[Dim]:
    """A dim that is itself passed is the function's to index with and to reduce."""
    carried = (dim for x in leaves if isinstance(x, Tensor | Number) for dim in x.dims)
    return frozenset(carried).difference(x for x in leaves if isinstance(x, Dim))
