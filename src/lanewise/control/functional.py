"""Control flow as functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lanewise.control.merge import Mismatch, describe, merge
from lanewise.control.numbers import Number
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import StandIn
from lanewise.core.torch_private import jit_is_tracing
from lanewise.core.trees import leaves, leaves_with_paths, map_leaves, with_leaves


def truth(predicate: Any, role: str = "the predicate") -> bool | torch.Tensor:
    """A Python bool, or a 0-d bool tensor that may differ by lane."""
    if isinstance(predicate, bool | int | float | torch.SymBool):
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


def _prepared(fn: Any, role: str) -> Callable[..., Any]:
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
    branches = _prepared(false_fn, "false_fn"), _prepared(true_fn, "true_fn")
    test = truth(pred)
    if isinstance(test, bool):
        return branches[test](*operands)
    return _branch(test, branches, operands)


def switch(index: Any, branches: Sequence[Callable[..., Any]], operands: Sequence[Any] = ()) -> Any:
    """``branches[index](*operands)``, in each lane. A negative index counts from the end."""
    _check_sequence(operands, "the operands of switch")
    cases = [_prepared(branch, f"branch {k}") for k, branch in enumerate(branches)]
    count = len(cases)
    if not count:
        raise ValueError("switch needs at least one branch")

    def out_of_range(*_: Any) -> Any:
        raise IndexError(f"the index of switch is out of range for its {count} branches")

    if isinstance(index, int):
        return (cases[index] if -count <= index < count else out_of_range)(*operands)
    choice = _one_element(index, "the index of switch")
    if choice.dtype.is_floating_point or choice.dtype.is_complex:
        raise TypeError(f"the index of switch must be an integer, not {choice.dtype}")
    choice = choice.to(torch.int64)
    in_range = (choice >= -count) & (choice < count)
    return _branch(torch.where(in_range, choice % count, count), [*cases, out_of_range], operands)


def _branch(index: torch.Tensor, branches: Sequence[Callable[..., Any]], operands: Any) -> Any:
    def applied(branch: Callable[..., Any]) -> Callable[[], Any]:
        # Containers are rebuilt, so that one branch does not see what another put in them.
        return lambda: branch(*map_leaves(lambda leaf: leaf, operands))

    return current_scope().interpreter.switch(index, [applied(branch) for branch in branches])


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]
) -> Any:
    """``while cond_fn(*carry): carry = body_fn(*carry)``, in each lane; returns the last carry.

    Lanes drop out as they finish, and gradients need no bound on the number of steps.
    """
    _check_sequence(carried_inputs, "the carried inputs of while_loop")
    test_fn, step_fn = _prepared(cond_fn, "cond_fn"), _prepared(body_fn, "body_fn")
    count = len(carried_inputs)

    def test(carry: list) -> bool | torch.Tensor:
        return truth(test_fn(*carry), "the result of cond_fn")

    def step(carry: list) -> list:
        result = step_fn(*map_leaves(lambda leaf: leaf, carry))
        if not isinstance(result, tuple | list) and count == 1:
            result = [result]
        following = list(result) if isinstance(result, tuple | list) else result
        _check_same_type(carry, following, "body_fn")
        return following

    return tuple(current_scope().interpreter.while_loop(test, step, list(carried_inputs)))


def _check_same_type(before: Any, after: Any, role: str) -> None:
    try:
        merge([before, after], lambda options, _: options[0])
    except Mismatch as mismatch:
        old, new = mismatch.descriptions
        raise RuntimeError(
            f"{role} turns carry{mismatch.path} from {old} into {new}; "
            "a carried value must keep its structure, dtype and shape"
        ) from None


def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs ``carry, y = combine_fn(carry, x)`` for each slice x of ``xs`` along ``dim``.

    Returns the last carry and the ys, stacked along ``dim`` in the order of ``xs``.
    """
    combine = _prepared(combine_fn, "combine_fn")
    length, axis = _scan_axis(xs, dim)
    rows = map_leaves(lambda x: x.movedim(dim, 0), xs)

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = combine(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise RuntimeError(f"combine_fn must return (carry, y), not {describe(result)}")
        _check_same_type(carry, result[0], "combine_fn")
        return result[0], map_leaves(_as_tensor, result[1])

    positions = range(length - 1, -1, -1) if reverse else range(length)
    rolled = current_scope().interpreter.recording and length > _LONGEST_UNROLLED_SCAN
    carry, ys = (_rolled_scan if rolled else _unrolled_scan)(step, init, rows, positions)
    return carry, _map_tensors(lambda y: y.movedim(0, axis) if axis < y.ndim else y, ys)


_LONGEST_UNROLLED_SCAN = 16

_Step = Callable[[Any, Any], tuple[Any, Any]]


def _as_tensor(leaf: Any) -> Any:
    return torch.as_tensor(leaf) if isinstance(leaf, bool | int | float | Number) else leaf


def _map_tensors(fn: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def _scan_axis(xs: Any, dim: int) -> tuple[int, int]:
    lengths = {}
    for path, leaf in leaves_with_paths(xs, "xs"):
        if not isinstance(leaf, torch.Tensor) or not -leaf.ndim <= dim < leaf.ndim:
            raise RuntimeError(
                f"scan needs tensors with an axis {dim}, but {path} is {describe(leaf)}"
            )
        lengths[path] = leaf.shape[dim]
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise RuntimeError(
            f"scan needs xs of one length, at least 1, along axis {dim}; got {lengths}"
        )
    return next(iter(lengths.values())), dim % leaves(xs)[0].ndim


def _unrolled_scan(step: _Step, carry: Any, rows: Any, positions: range) -> tuple[Any, Any]:
    slices = [leaf.unbind(0) for leaf in leaves(rows)]
    ys: list[Any] = [None] * len(positions)
    for position in positions:
        carry, y = step(carry, with_leaves(rows, [leaf[position] for leaf in slices]))
        # The next step may write to a carry that is also this y.
        ys[position] = _map_tensors(torch.clone, y)
    try:
        return carry, merge(ys, lambda options, _: torch.stack(list(options))) if ys[1:] else (
            _map_tensors(lambda y: y[None], ys[0])
        )
    except Mismatch as mismatch:
        one, other = mismatch.descriptions
        raise RuntimeError(
            f"y{mismatch.path} is {one} at step {mismatch.first} of scan but {other} at step "
            f"{mismatch.second}; every step must give the same structure, dtypes and shapes"
        ) from None


def _rolled_scan(step: _Step, carry: Any, rows: Any, positions: range) -> tuple[Any, Any]:
    """The form for a graph, whose size must not grow with the length."""
    carry, first = step(carry, map_leaves(lambda x: x[positions[0]], rows))
    ys = _map_tensors(lambda y: y.expand(len(positions), *y.shape).clone(), first)

    def advance(state: list) -> list:
        position, carry = state
        carry, y = step(carry, map_leaves(lambda x: x[position], rows))
        _check_same_type(first, y, "combine_fn")
        for stacked, leaf in zip(leaves(ys), leaves(y), strict=True):
            if isinstance(stacked, torch.Tensor):
                stacked[position] = leaf
        return [position + positions.step, carry]

    start = torch.full((), positions[1], device=leaves(rows)[0].device)
    _, carry = current_scope().interpreter.while_loop(
        lambda state: state[0] != positions.stop, advance, [start, carry]
    )
    return carry, ys
