"""The calls that are ours, not torch's. Every use of a dim is lowered to these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.dim import Dim
from lanewise.core.registry import op_of, rule
from lanewise.core.scope import current_scope

Value = Batched | torch.Tensor


def _call(primitive: Callable[..., Any], *args: Any) -> Any:
    return current_scope().interpreter.call(op_of(primitive), primitive, args, {})


def bind(tensor: torch.Tensor, axes: Sequence[int], dims: Sequence[Dim]) -> torch.Tensor:
    """A view in which non-negative positional ``axes`` have become ``dims``, and give them their
    sizes. A dim that is repeated, or that the tensor already has, takes the diagonal."""
    shape = tensor.shape
    unsized = [dim for dim in dims if not dim.is_bound]
    try:
        for axis, dim in zip(axes, dims, strict=True):
            dim.size = shape[axis]
    except Exception:
        for dim in unsized:
            dim._size = None
        raise
    return _call(bind, tensor, tuple(axes), tuple(dims))


def order(tensor: torch.Tensor, dims: Sequence[Dim]) -> torch.Tensor:
    """A view in which distinct ``dims`` lead the positional axes, by broadcast if they are absent."""
    return _call(order, tensor, tuple(dims))


def arange(dim: Dim, device: torch.device | None = None) -> torch.Tensor:
    """The int64 position along a dim."""
    return _call(arange, dim, device)


def pick(tensor: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
    """``tensor[indices]`` for 0-d int64 indices, which one lane would see as a view."""
    return _call(pick, tensor, *(index.clone() for index in indices))


def agreed(tensor: torch.Tensor) -> torch.Tensor:
    """The plain value that a tensor has in all live lanes. Use it with torch functions disabled."""
    return current_scope().interpreter.agreed(tensor)


@rule(bind, primitive=True)
def _bind(_: Any, source: Value, axes: tuple[int, ...], dims: tuple[Dim, ...]) -> Batched:
    value = as_batched(source)
    data, count = value.data, len(value.dims)
    if axes != tuple(range(len(axes))):
        data = data.movedim([count + axis for axis in axes], list(range(count, count + len(axes))))
    labels = [*value.dims, *dims]
    while len(set(labels)) < len(labels):
        first_axis: dict[Dim, int] = {}
        second = next(a for a, dim in enumerate(labels) if first_axis.setdefault(dim, a) != a)
        first = first_axis[labels.pop(second)]
        data = data.diagonal(0, first, second).movedim(-1, first)
    return Batched(data, tuple(labels))


@rule(order, primitive=True)
def _order(_: Any, source: Value, dims: tuple[Dim, ...]) -> Batched:
    lanes = current_scope().lanes
    if lanes is not None and (hidden := [dim for dim in dims if dim in lanes.hidden]):
        raise RuntimeError(
            f"dim {hidden[0]} cannot be ordered or reduced in a branch or loop that only some of its "
            "lanes entered; do that before or after"
        )
    value, leaving = as_batched(source), set(dims)
    staying = tuple(dim for dim in value.dims if dim not in leaving)
    return Batched(value.expanded((*staying, *dims)), staying)


@rule(arange, primitive=True)
def _arange(_: Any, dim: Dim, device: torch.device | None) -> Batched:
    return Batched(torch.arange(dim.size, device=device), (dim,))


def _picking(
    base: Batched, indices: Sequence[Value]
) -> tuple[tuple[Dim, ...], torch.Tensor, tuple]:
    """The dims of the result, and the data and index that give it."""
    picked = dims_of(indices)
    in_both = [dim for dim in picked if dim in set(base.dims)]
    others = [dim for dim in base.dims if dim not in set(picked)]
    data = base.aligned((*in_both, *others))
    if others:
        start, count = len(in_both) + len(others), len(indices)
        data = data.movedim(
            list(range(start, start + count)), list(range(len(in_both), len(in_both) + count))
        )
    own = [Batched(torch.arange(dim.size, device=base.device), (dim,)) for dim in in_both]
    index = tuple(as_batched(i).aligned(picked).to(base.device) for i in (*own, *indices))
    return (*picked, *others), data, index


@rule(pick, primitive=True)
def _pick(_: Any, source: Value, *indices: Value) -> Batched:
    base = as_batched(source)
    if base.device.type != "cpu":
        # A device would answer with an assertion that takes its context down.
        for axis, (index, size) in enumerate(zip(indices, base.shape, strict=False)):
            positions = as_batched(index).data
            if bool(((positions < -size) | (positions >= size)).any()):
                raise IndexError(f"index out of range for dimension {axis} with size {size}")
    dims, data, index = _picking(base, indices)
    return Batched(data[index], dims)


def _put_back(changed: Batched, source: Value, *indices: Value) -> None:
    dims, data, index = _picking(as_batched(source), indices)
    data[index] = changed.aligned(dims).clone()


op_of(pick).write_back = _put_back
