"""``scan``: a loop over the slices of some tensors, which stacks what each step gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lanewise.control.functional import check_same_type, checked_callable, loop_without_effects
from lanewise.control.merge import Mismatch, describe, merge
from lanewise.control.numbers import Number
from lanewise.core.scope import current_scope
from lanewise.core.trees import leaves, leaves_with_paths, map_leaves, with_leaves

_LONGEST_UNROLLED_SCAN = 16
_Step = Callable[[Any, Any], tuple[Any, Any]]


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
    combine = checked_callable(combine_fn, "combine_fn")
    length, axis = _scan_axis(xs, dim)
    rows = map_leaves(lambda x: x.movedim(dim, 0), xs)

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = combine(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise RuntimeError(f"combine_fn must return (carry, y), not {describe(result)}")
        check_same_type(carry, result[0], "combine_fn")
        return result[0], map_leaves(_as_tensor, result[1])

    positions = range(length - 1, -1, -1) if reverse else range(length)
    rolled = current_scope().interpreter.recording and length > _LONGEST_UNROLLED_SCAN
    carry, ys = (_rolled_scan if rolled else _unrolled_scan)(step, init, rows, positions)
    return carry, _map_tensors(lambda y: y.movedim(0, axis) if axis < y.ndim else y, ys)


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
    if len(ys) == 1:
        return carry, _map_tensors(lambda y: y[None], ys[0])
    try:
        return carry, merge(ys, lambda options, _: torch.stack(list(options)), any_order=True)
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
        check_same_type(first, y, "combine_fn")
        for stacked, leaf in zip(leaves(ys), leaves(y), strict=True):
            if isinstance(stacked, torch.Tensor):
                stacked[position] = leaf
        return [position + positions.step, carry]

    start = torch.full((), positions[1], device=leaves(rows)[0].device)
    _, carry = loop_without_effects(
        lambda state: state[0] != positions.stop, advance, [start, carry], [step]
    )
    return carry, ys
