"""Python values out of lanes: the lanes agree, or a vmap regroups them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import torch

from lanewise.core.batched import Batched
from lanewise.core.dim import Dim
from lanewise.core.errors import Untraceable
from lanewise.core.frame import Frame
from lanewise.core.lanes import roots_of, spread
from lanewise.core.scope import current_scope

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def agreed_value(value: Batched) -> torch.Tensor:
    """One lane's value, once all live lanes have the same."""
    count = len(value.dims)
    if not count:
        return value.data
    if own := [dim for dim in roots_of(value.dims) if dim._frame is None]:
        raise RuntimeError(
            f"a tensor with dims {tuple(own)} has no single Python value; reduce or order them "
            "first, or use vmap. lw.cond and @lw.structured can branch on it, but not hand it to "
            "libraries, generators or comprehensions"
        )
    if not all(dim.size for dim in value.dims):
        # No lane is there to care, but the code must go on to show the shapes of its results.
        frames = [dim._frame for dim in roots_of(value.dims) if dim._frame]
        guesses = next((frame.guesses for frame in frames if frame.guesses), None)
        return value.data.new_full(value.shape, guesses is not None and guesses.next())
    bits = _bits(value.data.detach())
    if not bool((bits == bits[(0,) * count]).all()):
        regroup(Batched(bits, value.dims), "lanes need different Python values")
        raise RuntimeError(
            "lanes need different Python values here, but the vmap that made them has returned or "
            "is in another thread; branch with lw.cond or @lw.structured, or return the tensor "
            "from the vmap"
        )
    return value.data[(0,) * count]


def _bits(data: torch.Tensor) -> torch.Tensor:
    """Equal exactly where Python could not tell the values apart: NaN is NaN, and -0 is not 0."""
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    return data.resolve_neg().view(_INTEGER_OF_WIDTH[data.element_size()])


def running_frames(dims: Sequence[Dim]) -> list[Frame]:
    """The vmaps, outermost first, that could regroup lanes along these dims."""
    roots = set(roots_of(dims))
    frames = current_scope().frames
    return [f for f in frames if f.running and f.dim in roots and f.dim.size > 1]


def regroup(marks: Batched, reason: str) -> None:
    """Has a vmap run again with lanes apart whose integer marks differ. Returns if none can.

    The outermost goes first, while its draws can still be replayed in order.
    """
    frames = running_frames(marks.dims)
    if not frames:
        return
    live = spread(Batched(marks.data.new_ones(marks.data.shape, dtype=torch.bool), marks.dims))
    marks = spread(marks)
    for by_liveness in (False, True):
        for frame in frames:
            rows, present = (
                part.leading([frame.dim]).data.reshape(frame.dim.size, -1) for part in (marks, live)
            )
            if by_liveness:
                rows = present.to(torch.uint8)
            else:
                # A lane that is not live takes the side of one that is.
                first_live = present.to(torch.uint8).argmax(0, keepdim=True)
                rows = rows.where(present, rows.gather(0, first_live))
            if (labels := _classes(rows)) and frame.is_split_by(labels[0]):
                frame.diverge(labels[0], reason)


def _classes(rows: torch.Tensor) -> list[torch.Tensor]:
    if bool((rows == rows[0]).all()):
        return []
    flat = rows.shape[1] == 1
    labels = rows[:, 0] if flat else rows.unique(dim=0, return_inverse=True)[1]
    return [labels.cpu()]


def refuse_batching(reason: str, dims: Sequence[Dim] | None = None) -> NoReturn:
    """Leaves the code to whoever can run it unbatched: the caller of a trace, or a vmap over
    ``dims``, by default any that is running. Failing both, it is an error."""
    scope = current_scope()
    if scope.interpreter.recording:
        raise Untraceable(reason)
    go_lane_by_lane(scope.lane_dims() if dims is None else dims, reason)
    raise RuntimeError(reason)


def go_lane_by_lane(dims: Sequence[Dim], reason: str) -> None:
    """Has the vmaps of these dims run plain Python loops instead. Returns if there are none.

    ``reason`` gives the cause and the remedy, for the warning.
    """
    roots = set(roots_of(dims))
    for frame in current_scope().frames:
        size = frame.dim.size
        if frame.running and frame.dim in roots and size and not (size == 1 and frame.draws):
            frame.diverge(None, reason)
