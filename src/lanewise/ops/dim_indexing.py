"""Indexing with dims: binding, splitting and diagonals."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from lanewise.core.dim import Dim
from lanewise.core.dim_list import DimList
from lanewise.core.errors import DimensionBindError
from lanewise.core.primitives import bind
from lanewise.core.stand_in import TensorLike
from lanewise.core.trees import map_arguments
from lanewise.ops.indexing import as_index, axes_taken, entries_of

_ALL = slice(None)


def is_group(entry: Any) -> bool:
    """Several dims that stand for one axis."""
    return isinstance(entry, tuple | list) and bool(entry) and all(type(x) is Dim for x in entry)


def bound(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, tuple]:
    """A view with the index's dims bound, and what is left of the index for its positional axes."""
    entries = entries_of(index)
    if len(entries) <= tensor.ndim and all(type(entry) is Dim for entry in entries):
        return bind(tensor, range(len(entries)), entries), ()
    entries = _spelled_out(tensor, entries)
    shape: list[int] = []
    axes: list[int] = []
    dims: list[Dim] = []
    sizes, rest = iter(tensor.shape), []
    for entry in entries:
        if type(entry) is Dim or is_group(entry):
            group = [entry] if type(entry) is Dim else entry
            axes += range(len(shape), len(shape) + len(group))
            shape += [next(sizes)] if type(entry) is Dim else _split_sizes(group, next(sizes))
            dims += group
        else:
            shape += [next(sizes) for _ in range(axes_taken(entry))]
            rest.append(entry)
    shape += sizes
    if len(shape) != tensor.ndim:
        tensor = tensor.reshape(shape)  # splitting an axis never copies
    view = bind(tensor, axes, dims) if dims else tensor
    # Only now, since the dims in expressions such as slices may just have got their sizes.
    return view, map_arguments(lambda x: x.as_tensor() if type(x) is Dim else x, tuple(rest))


def _spelled_out(tensor: torch.Tensor, entries: list) -> list:
    """The entries without lists of dims or ``...``."""
    open_ended = [x for x in entries if x is ... or (isinstance(x, DimList) and not x.is_bound)]
    if len(open_ended) > 1:
        raise DimensionBindError(
            f"an index can hold one ... or list of dims without a length, not {open_ended}; "
            "give a list its length with bind_len"
        )
    entries = list(map(_normal_form, entries))
    taken = sum(
        (len(x) if x.is_bound else 0) if isinstance(x, DimList) else axes_taken(x) for x in entries
    )
    spare = tensor.ndim - taken
    if spare < 0:
        raise ValueError(
            f"the index {tuple(entries)} needs {taken} positional axes, but the tensor has "
            f"{tensor.ndim}, of sizes {tuple(tensor.shape)}; dims that are bound take no index"
        )
    spelled: list = []
    for entry in entries:
        if isinstance(entry, DimList):
            if not entry.is_bound:
                entry.bind_len(spare)
            spelled += entry
        else:
            spelled += [_ALL] * spare if entry is ... else [entry]
    return spelled


def _normal_form(entry: Any) -> Any:
    if isinstance(entry, Dim | DimList) or is_group(entry):
        return entry
    if isinstance(entry, tuple | list) and any(isinstance(x, DimList) for x in entry):
        return [dim for x in entry for dim in (x if isinstance(x, DimList) else [x])]
    return as_index(entry.as_tensor() if isinstance(entry, TensorLike) else entry)


def _split_sizes(group: Sequence[Dim], size: int) -> list[int]:
    known = prod(dim.size for dim in group if dim.is_bound)
    unknown = [dim for dim in group if not dim.is_bound]
    described = ", ".join(f"{dim}={dim.size if dim.is_bound else '?'}" for dim in group)
    if len(unknown) > 1 or (unknown and not known):
        raise DimensionBindError(
            f"an axis of size {size} cannot be split into ({described}): only one size can be "
            "worked out, so set the others"
        )
    if size % known if unknown else size != known:
        raise DimensionBindError(
            f"an axis of size {size} cannot be split into ({described}): the sizes do not fit"
        )
    return [dim.size if dim.is_bound else size // known for dim in group]
