"""Dims among the arguments of a torch call: they name axes, or else stand for their positions."""

from collections.abc import Callable
from typing import Any

import torch

from lanewise.core import primitives, stand_in
from lanewise.core.dim import Dim
from lanewise.core.dim_list import DimList
from lanewise.core.registry import Op
from lanewise.core.stand_in import TensorLike
from lanewise.core.trees import arguments_in, map_arguments
from lanewise.ops import dim_functions
from lanewise.ops.dim_functions import as_tensor, checked_axes, dims_in
from lanewise.ops.dim_indexing import bound
from lanewise.ops.layout import lane_axis
from lanewise.ops.reductions import ALONG_ONE, ALONG_SEVERAL
from lanewise.ops.shapes import listed
from lanewise.ops.signatures import AXIS_KEYWORDS, keeps_axes, signature_of

# These are about where axes are, and a dim has no place.
_PLACING = frozenset(
    """transpose swapaxes swapdims permute movedim moveaxis unsqueeze unflatten stack
    diag_embed""".split()
)
# These broadcast two tensors. True where a plain vector of positions lies along the axis instead.
_BROADCASTING = {
    **dict.fromkeys(("linalg_vecdot", "cosine_similarity"), False),
    **dict.fromkeys(("trapezoid", "trapz", "cumulative_trapezoid"), True),
}


def _get(tensor: Any, index: Any) -> Any:
    view, rest = bound(as_tensor(tensor), index)
    return view[rest] if rest else view


def _set(tensor: Any, index: Any, value: Any) -> None:
    view, rest = bound(tensor, index)
    view[rest] = value.as_tensor(tensor.device) if isinstance(value, TensorLike) else value


def _expand(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    sizes = [x for entry in listed(args, kwargs) for x in _members(entry)]
    dims, rest = ([x for x in sizes if (type(x) is Dim) == wanted] for wanted in (True, False))
    tensor = as_tensor(tensor)
    return dim_functions.expand(tensor.expand(rest) if rest else tensor, dims)


def _split(tensor: Any, sections: Any = None, dim: Any = 0, **kwargs: Any) -> Any:
    return dim_functions.split(tensor, next(iter(kwargs.values()), sections), dim)


def _size(tensor: Any, dim: Any) -> int:
    (axis,) = checked_axes(tensor, [dim])
    return axis.size if isinstance(axis, Dim) else tensor.shape[axis]


_SPECIAL: dict[str, Callable[..., Any]] = {
    "__getitem__": _get,
    "__setitem__": _set,
    "expand": _expand,
    "split": _split,
    "split_with_sizes": _split,
    "size": _size,
}


def _members(entry: Any) -> list:
    if isinstance(entry, DimList | tuple | list):
        return [member for part in entry for member in _members(part)]
    return [entry]


def lower_dims(op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if special := _SPECIAL.get(op.name):
        return special(*args, **kwargs)
    if op.name == "flip" and len(args) > 1:
        args = (args[0], _members(args[1:]))
    positions = signature_of(func).axis_positions
    places = [*(k for k in positions if k < len(args)), *(k for k in kwargs if k in AXIS_KEYWORDS)]
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    axes: dict[Any, Any] = {place: given.pop(place) for place in places}
    device = next((x.device for x in arguments_in(given) if isinstance(x, torch.Tensor)), None)
    given = map_arguments(lambda arg: _as_value(arg, op, device), given)
    if any(isinstance(axis, Dim | DimList) for axis in arguments_in(axes)):
        if keeps_axes(func, args, kwargs):
            raise ValueError(f"{op.name} cannot keep a Dim with size 1; leave keepdim out")
        return _along_dims(op, func, given, axes)
    return _called(func, {**given, **axes})


def _as_value(arg: Any, op: Op, device: torch.device | None) -> Any:
    if isinstance(arg, DimList):
        raise TypeError(f"{op.name} cannot take the list of dims {arg} in this place")
    return arg.as_tensor(device) if isinstance(arg, TensorLike) else arg


def _called(func: Any, given: dict[int | str, Any]) -> Any:
    args = [given[position] for position in sorted(k for k in given if isinstance(k, int))]
    return func(*args, **{key: arg for key, arg in given.items() if isinstance(key, str)})


def _of_one_rank(given: dict[int | str, Any], *, with_dims_only: bool) -> dict[int | str, Any]:
    """So that the axes which the dims become line up, though torch aligns shapes at their ends."""
    operands = {
        place: x
        for place, x in given.items()
        if isinstance(x, torch.Tensor) and (dims_in(x) or not with_dims_only)
    }
    rank = max((x.ndim for x in operands.values()), default=0)
    return given | {p: x[(None,) * (rank - x.ndim)] for p, x in operands.items() if x.ndim < rank}


def _along_dims(op: Op, func: Any, given: dict[int | str, Any], axes: dict[int | str, Any]) -> Any:
    """Makes the dims the leading axes, calls the function there, and binds those that remain."""
    if op.name in _PLACING:
        raise TypeError(f"{op.name} takes positional axes; arrange dims with order() or index()")
    if op.name in _BROADCASTING:
        given = _of_one_rank(given, with_dims_only=_BROADCASTING[op.name])
    first = next(iter(given))
    subject = next(x for x in arguments_in(given[first]) if isinstance(x, torch.Tensor))
    named = checked_axes(subject, _members(list(axes.values())))
    if not named:
        return subject.clone()
    bare = not any(arg is not None for place, arg in given.items() if place != first)
    if bare and (op.name in ALONG_SEVERAL or (op.name in ALONG_ONE and len(named) == 1)):
        if any(type(axis) is Dim for axis in named) and (subject.ndim or 0 not in set(named)):
            return primitives.along(op.name, subject, named)
    dims = [axis for axis in named if isinstance(axis, Dim)]
    place_of = {dim: position for position, dim in enumerate(dims)}

    def numbered(axis: Any) -> Any:
        if isinstance(axis, DimList | tuple | list):
            return [numbered(member) for member in _members(axis)]
        return place_of[axis] if type(axis) is Dim else len(dims) + lane_axis(axis, subject.ndim)

    def ordered(arg: Any) -> Any:
        return arg if set(dims_in(arg)).isdisjoint(dims) else primitives.order(arg, dims)

    numbers = {place: numbered(axis) for place, axis in axes.items()}
    if op.name == "flip":
        numbers = {place: _members(axis) for place, axis in numbers.items()}
    result = _called(func, {**map_arguments(ordered, given), **numbers})
    if op.writes:
        return subject
    if signature_of(func).reduces:
        return result
    # The values and indices of a sort go together; the pieces of a chunk do not.
    shared: dict[tuple[Dim, int], Dim] | None = None if type(result) in (tuple, list) else {}

    def rebound(item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or item.ndim < subject.ndim + len(dims):
            return item
        made = {} if shared is None else shared
        kept = [
            dim if size == dim.size else made.setdefault((dim, size), Dim(f"{dim}'", size))
            for dim, size in zip(dims, item.shape, strict=False)
        ]
        return primitives.bind(item, range(len(dims)), kept)

    return map_arguments(rebound, result)


stand_in.lowerings.append(((TensorLike, DimList), lower_dims))
