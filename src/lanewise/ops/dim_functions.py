"""The functions that turn dims into axes and axes into dims."""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import prod
from typing import Any

import torch

from lanewise.core import primitives
from lanewise.core.dim import Dim
from lanewise.core.dim_list import DimList
from lanewise.core.errors import DimensionBindError
from lanewise.core.stand_in import StandIn
from lanewise.core.tensor import Tensor
from lanewise.ops.layout import lane_axis

Axis = Dim | int


def as_tensor(value: Any) -> torch.Tensor:
    return value.as_tensor() if isinstance(value, StandIn) else value


def dims_in(tensor: Any) -> tuple[Dim, ...]:
    return tensor.dims if isinstance(tensor, Tensor) else ()


def checked_axes(tensor: torch.Tensor, axes: Iterable[Any]) -> list[Axis]:
    """Distinct dims that the tensor has, and non-negative positional axes."""
    present, found = set(dims_in(tensor)), []
    for entry in axes:
        for axis in entry if isinstance(entry, DimList) else [entry]:
            if type(axis) is Dim and axis not in present:
                sizes = ", ".join(f"{dim}={dim.size}" for dim in dims_in(tensor)) or "none"
                raise ValueError(
                    f"the tensor does not have dim {axis}; its dims are: {sizes}. "
                    f"Index it with {axis} first, or use expand({axis})"
                )
            if not isinstance(axis, Dim | int):
                raise TypeError(f"an axis must be a Dim or an int, not {axis!r}")
            found.append(axis if isinstance(axis, Dim) else lane_axis(axis, tensor.ndim))
    if len(set(found)) < len(found):
        raise ValueError(f"the axes {tuple(found)} name one more than once; list each just once")
    return found


def with_leading(tensor: torch.Tensor, axes: Sequence[Axis]) -> torch.Tensor:
    """A view whose first positional axes are these checked ones."""
    dims = [axis for axis in axes if type(axis) is Dim]
    view = primitives.order(tensor, dims) if dims else tensor
    if len(dims) == len(axes):
        return view
    leading = iter(range(len(dims)))
    sources = [next(leading) if isinstance(axis, Dim) else axis + len(dims) for axis in axes]
    return view.movedim(sources, list(range(len(axes))))


def order(tensor: torch.Tensor, *dims: Any) -> torch.Tensor:
    """Makes the dims the leading positional axes. A tuple or list of them becomes one axis."""
    groups = [
        group
        for entry in dims
        for group in ([[dim] for dim in entry] if isinstance(entry, DimList) else [entry])
    ]
    members = [checked_axes(tensor, g if isinstance(g, tuple | list) else [g]) for g in groups]
    axes = members[0] if len(members) == 1 else checked_axes(tensor, chain(*members))
    view = with_leading(tensor, axes)
    if all(len(group) == 1 for group in members):
        return view
    sizes = iter(view.shape)
    return view.reshape([*[prod(next(sizes) for _ in group) for group in members], *sizes])


def index(tensor: Any, dims: Any, indices: Any) -> torch.Tensor:
    """Indexes the axes named by ``dims``, each a Dim or an int, with ``indices``.

    Two lists pair up. Several dims with one index are flattened first, and one dim with several
    is split.
    """
    if isinstance(dims, tuple | list) and isinstance(indices, tuple | list):
        if len(dims) != len(indices):
            raise TypeError(f"index got {len(dims)} dims, {dims}, but {len(indices)} indices")
    else:
        dims, indices = [dims], [indices]
    return order(as_tensor(tensor), *dims)[tuple(indices)]


def expand(tensor: torch.Tensor, dims: Sequence[Dim]) -> torch.Tensor:
    present = set(dims_in(tensor))
    for dim in dims:
        if dim in present:
            raise DimensionBindError(f"cannot expand along dim {dim}: the tensor has it already")
        present.add(dim)
    view = tensor.expand(*(dim.size for dim in dims), *tensor.shape)
    return primitives.bind(view, range(len(dims)), dims)


def stack(tensors: Sequence[Any], new_dim: Dim, dim: Axis = 0) -> torch.Tensor:
    """Lines the tensors up along ``new_dim``. Dims that only some of them have are broadcast."""
    if not tensors:
        raise ValueError("stack needs at least one tensor")
    pieces = [as_tensor(tensor) for tensor in tensors]
    if type(dim) is Dim and not any(dim in set(dims_in(piece)) for piece in pieces):
        raise TypeError(f"none of the tensors to stack has dim {dim}")
    return primitives.bind(torch.stack(pieces), [0], [new_dim])


def cat(tensors: Sequence[Any], dim: Axis | Sequence[Axis], new_dim: Dim) -> torch.Tensor:
    """Joins the tensors along ``dim``, or along one dim for each, which becomes ``new_dim``."""
    if not tensors:
        raise ValueError("cat needs at least one tensor")
    axes = dim if isinstance(dim, tuple | list) else [dim] * len(tensors)
    pieces = [order(as_tensor(x), axis) for x, axis in zip(tensors, axes, strict=True)]
    return primitives.bind(torch.cat(pieces), [0], [new_dim])


def split(tensor: Any, split_size_or_sections: Any, dim: Axis = 0) -> tuple[torch.Tensor, ...]:
    """Cuts ``dim`` into a piece for each Dim given. Those without a size share what is left.

    With integer sizes it is ``torch.split``.
    """
    tensor, sections = as_tensor(tensor), split_size_or_sections
    parts = list(sections) if isinstance(sections, Iterable) else [sections]
    if not any(type(part) is Dim for part in parts):
        if isinstance(dim, Dim):
            raise TypeError(f"splitting along dim {dim} needs a Dim for each piece, not {sections}")
        return tuple(torch.split(tensor, sections, dim))
    if not all(type(part) is Dim for part in parts):
        raise TypeError(f"split needs all ints or all Dims, not {sections}")
    whole = order(tensor, dim)
    sizes = _section_sizes(parts, whole.shape[0])
    pieces = zip(whole.split_with_sizes(sizes), parts, strict=True)
    return tuple(primitives.bind(piece, [0], [part]) for piece, part in pieces)


def _section_sizes(parts: list[Dim], total: int) -> list[int]:
    left = total - sum(part.size for part in parts if part.is_bound)
    unknown = sum(not part.is_bound for part in parts)
    if left < 0 or (left and not unknown):
        known = ", ".join(f"{part}={part.size}" for part in parts if part.is_bound)
        raise TypeError(f"the sizes {known} do not add up to the {total} that is split")
    share, sizes = -(-left // max(unknown, 1)), []
    for part in parts:
        sizes.append(part.size if part.is_bound else min(share, left))
        left -= 0 if part.is_bound else sizes[-1]
    return sizes


def softmax(input: Any, dim: Axis, dtype: torch.dtype | None = None) -> torch.Tensor:
    """``torch.softmax``, along a Dim or a positional axis."""
    return torch.softmax(as_tensor(input), dim, dtype)  # type: ignore[arg-type]
