"""``tensor[index]`` and assignment to it, reduced to constant slicing, ``pick`` and ``take``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lanewise.core.batched import Batched, contiguous_in
from lanewise.core.primitives import common, pick, take
from lanewise.core.registry import lowering, rule
from lanewise.core.stand_in import StandIn
from lanewise.core.strides import indexed_order
from lanewise.core.tensor import Tensor
from lanewise.core.trees import arguments_in

_ALL = slice(None)
_CONSTANTS = (int, type(None), type(...))
_MASKS = (torch.bool, torch.uint8)


def entries_of(index: Any) -> list:
    """Torch reads a short list as a tuple if it holds anything but numbers."""
    if isinstance(index, tuple):
        return list(index)
    nested = (torch.Tensor, Sequence, slice, StandIn, type(None), type(...))
    if isinstance(index, list) and len(index) < 32 and any(isinstance(x, nested) for x in index):
        return index.copy()
    return [index]


def _is_constant(index: Any) -> bool:
    if type(index) is tuple:
        return all(map(_is_constant, index))
    if type(index) is slice:
        return all(type(x) in _CONSTANTS for x in (index.start, index.stop, index.step))
    return type(index) in _CONSTANTS


@rule("__getitem__")
def _slice(_: Any, value: Batched, index: Any) -> Batched:
    entries = index if type(index) is tuple else (index,)
    if sum(x is not None and x is not ... for x in entries) > value.ndim:
        raise IndexError(f"too many indices for tensor of dimension {value.ndim}")
    return Batched(value.data[(*[_ALL] * len(value.dims), *entries)], value.dims)


def as_index(entry: Any) -> Any:
    """A constant, a slice, or a tensor that is a mask or int64."""
    if type(entry) in _CONSTANTS or isinstance(entry, slice):
        return entry
    if not isinstance(entry, torch.Tensor):
        if (
            hasattr(entry, "__index__")
            and not isinstance(entry, bool)
            and not getattr(entry, "ndim", 0)
        ):
            return entry.__index__()
        empty = isinstance(entry, Sequence) and not entry
        entry = torch.tensor(entry, dtype=torch.int64 if empty else None)
    if entry.is_floating_point() or entry.is_complex():
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    return entry.bool() if entry.dtype in _MASKS else entry.long()


def axes_taken(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype == torch.bool:
        return entry.ndim
    return int(entry is not None and entry is not ...)


class _Selection:
    """What is left once everything that gives a view is done: tensors for some axes of ``view``."""

    def __init__(self, tensor: torch.Tensor, index: Any) -> None:
        entries = [as_index(entry) for entry in entries_of(index)]
        spare = tensor.ndim - sum(map(axes_taken, entries))
        if spare < 0:
            raise IndexError(f"too many indices for tensor of dimension {tensor.ndim}")
        constant: list[Any] = []
        varying: list[Any] = []  # for each axis that the constant part leaves
        for entry in entries:
            if entry is ...:
                constant, varying, spare = constant + [_ALL] * spare, varying + [None] * spare, 0
            elif _is_constant(entry):
                constant.append(entry)
                varying += [] if type(entry) is int else [None]
            elif not axes_taken(entry):  # a 0-d mask is one over a new axis
                constant.append(None)
                varying.append(entry.unsqueeze(0))
            else:
                constant += [_ALL] * axes_taken(entry)
                varying += [entry, *[None] * (axes_taken(entry) - 1)]
        whole = all(entry is _ALL or entry == _ALL for entry in constant)
        view = tensor if whole else tensor[tuple(constant)]
        for axis, entry in enumerate(varying):
            if isinstance(entry, slice):
                view, varying[axis] = _window(view, axis, entry), None
        scalars = {k: x for k, x in enumerate(varying) if x is not None and not x.ndim}
        if scalars:
            view = pick(_leading(view, list(scalars)), *scalars.values())
        rest = [entry for axis, entry in enumerate(varying) if axis not in scalars]
        self.view = view
        self.tensors = {axis: entry for axis, entry in enumerate(rest) if entry is not None}
        for axis, entry in self.tensors.items():
            if entry.dtype == torch.bool and entry.shape != view.shape[axis : axis + entry.ndim]:
                raise IndexError(
                    f"The shape of the mask {list(entry.shape)} does not match the shape of the "
                    f"indexed tensor {list(view.shape)} at index {axis}"
                )

    def lone_mask(self) -> torch.Tensor | None:
        """The only tensor, if it is a mask, shaped to broadcast against the view."""
        if len(self.tensors) != 1:
            return None
        ((axis, mask),) = self.tensors.items()
        if mask.dtype != torch.bool:
            return None
        return mask[(..., *[None] * (self.view.ndim - axis - mask.ndim))].to(self.view.device)

    def gathered(self, gather: Callable[..., torch.Tensor]) -> torch.Tensor:
        indices: dict[int, torch.Tensor] = {}
        for axis, entry in self.tensors.items():
            parts = entry.nonzero(as_tuple=True) if entry.dtype == torch.bool else [entry]
            indices.update(enumerate(parts, axis))
        if not indices:
            return self.view
        axes = list(indices)
        result = gather(_leading(self.view, axes), *indices.values())
        if not axes[0] or axes[-1] - axes[0] >= len(axes):
            return result
        # Indices that are side by side leave their axes in place.
        rank = max(index.ndim for index in indices.values())
        result = result.movedim([*range(rank)], [*range(axes[0], axes[0] + rank)])
        if gather is pick:
            return result
        kept = [stride for axis, stride in enumerate(self.view.stride()) if axis not in indices]
        return contiguous_in(result, indexed_order(result.shape, kept, axes[0]))


def _leading(tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
    front = list(range(len(axes)))
    return tensor if axes == front else tensor.movedim(axes, front)


def _window(tensor: torch.Tensor, axis: int, bounds: slice) -> torch.Tensor:
    """A slice whose start may differ by lane. Only its length has to be the same in all."""
    size, step = tensor.shape[axis], 1 if bounds.step is None else bounds.step.__index__()
    if step <= 0:
        raise ValueError("step must be greater than zero")

    def clamped(bound: Any, default: int) -> torch.Tensor:
        bound = torch.as_tensor(default if bound is None else bound)
        if bound.is_floating_point() or bound.numel() != 1:
            raise TypeError("slice indices must be integers or None")
        bound = bound.reshape(()).long()
        return torch.where(bound < 0, bound + size, bound).clamp(0, size)

    start, stop = clamped(bounds.start, 0), clamped(bounds.stop, size)
    length = common(((stop - start).clamp_min(0) + step - 1) // step)
    # The step comes last, so that the window has the strides of a slice.
    run = start + torch.arange(max((length - 1) * step + 1, 0), device=start.device)
    window = pick(_leading(tensor, [axis]), run)
    window = window if step == 1 else window[::step]
    return window.movedim(0, axis) if axis else window


def _all_plain(*args: Any) -> bool:
    return not any(isinstance(arg, Tensor) for arg in arguments_in(args))


@lowering("__getitem__")
def _get(_: Any, tensor: torch.Tensor, index: Any) -> Any:
    if _is_constant(index) or (tensor.layout is not torch.strided and _all_plain(index)):
        return NotImplemented
    return _Selection(tensor, index).gathered(take)


@lowering("__setitem__")
def _set(_: Any, tensor: torch.Tensor, index: Any, value: Any) -> None:
    selection = _Selection(tensor, index)
    if not isinstance(value, torch.Tensor):
        value = torch.as_tensor(value, dtype=tensor.dtype, device=tensor.device)
    mask = selection.lone_mask()
    if mask is not None and value.numel() == 1:
        selection.view.masked_fill_(mask, value.reshape(()))
    else:
        assign(selection.gathered(pick), value)
    if isinstance(tensor, Tensor):
        tensor._show_requires_grad()


def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    surplus = value.ndim - target.ndim
    if surplus > 0 and value.shape[:surplus].numel() == 1:
        value = value.reshape(value.shape[surplus:])
    target.copy_(value)


@lowering("narrow")
def _narrow(_: Any, input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
    if not isinstance(start, Tensor):
        return NotImplemented
    size, length = input.shape[dim], int(length)
    first = torch.where(start < 0, start + size, start)
    # An index past the end raises, and so must one before the start.
    positions = torch.where(first < 0, size, first) + torch.arange(length, device=start.device)
    return pick(input.movedim(dim, 0), positions).movedim(0, dim)


@lowering("select")
def _select(_: Any, input: torch.Tensor, dim: int, index: Any) -> Any:
    return input.movedim(dim, 0)[index] if isinstance(index, Tensor) else NotImplemented
