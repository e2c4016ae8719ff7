"""Moves between one lane's axes and those of the data that holds all lanes."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched
from lanewise.core.dim import Dim
from lanewise.core.trees import arguments_in, map_arguments

Value = Batched | torch.Tensor


def lane_axis(axis: int, ndim: int) -> int:
    """The non-negative form of an axis. As in torch, a 0-d tensor has the axes -1 and 0."""
    rank = max(ndim, 1)
    if not -rank <= axis < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {axis})"
        )
    return axis % rank


def data_axis(value: Batched, axis: int, extra: int = 0) -> int:
    """Where a lane's axis is in the data. ``extra`` counts axes that the op is about to add."""
    return len(value.dims) + lane_axis(axis, value.ndim + extra)


def sizes_of(dims: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(dim.size for dim in dims)


def any_batched(*values: Any) -> bool:
    return any(isinstance(value, Batched) for value in arguments_in(values))


def labelled(result: Any, dims: tuple[Dim, ...]) -> Any:
    """The result of a call whose tensors all lead with these dims."""
    if isinstance(result, torch.Tensor):
        return Batched(result, dims)
    return map_arguments(lambda x: Batched(x, dims) if isinstance(x, torch.Tensor) else x, result)


def folded(value: Value, dims: tuple[Dim, ...], own_axes: int = 0) -> torch.Tensor:
    """The data with the dims, and the first ``own_axes`` of a lane, as one leading axis."""
    data, count = as_batched(value).expanded(dims), len(dims) + own_axes
    return data if count == 1 else data.reshape(prod(data.shape[:count]), *data.shape[count:])


def unfolded(data: torch.Tensor, dims: tuple[Dim, ...], own_sizes: Sequence[int] = ()) -> Batched:
    """Undoes ``folded``."""
    if len(dims) + len(own_sizes) > 1:
        data = data.unflatten(0, (*sizes_of(dims), *own_sizes))
    return Batched(data, dims)


def broadcast(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    """The first use of ``torch.broadcast_shapes`` costs a third of a second of imports."""
    result: tuple[int, ...] = ()
    for shape in shapes:
        if shape == result:
            continue
        rank = max(len(shape), len(result))
        pairs = list(
            zip(*((1,) * (rank - len(s)) + tuple(s) for s in (result, shape)), strict=True)
        )
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise RuntimeError(f"the shapes {result} and {tuple(shape)} do not broadcast")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result
