"""An exception from a batched op belongs to the lanes that would have raised it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lanewise.core.agreement import go_lane_by_lane, regroup, running_frames
from lanewise.core.batched import Batched, dims_of
from lanewise.core.dim import Dim
from lanewise.core.lanes import roots_of
from lanewise.core.trees import arguments_in, map_arguments

MAX_PROBES = 256
_FINE, _FAILS, _UNKNOWN = 0, 1, 2


def mark_of_some_lanes(error: Exception) -> None:
    """Notes that not all lanes may have raised it, and that no vmap could set those apart."""
    error.__dict__["_of_some_lanes"] = True


def is_of_some_lanes(error: BaseException) -> bool:
    return "_of_some_lanes" in error.__dict__


def separate_failing_lanes(
    error: Exception, run: Callable[..., Any], args: Any, kwargs: Any
) -> None:
    """Regroups, unless every lane fails; ``run(args, kwargs)`` must leave its arguments alone."""
    dims = dims_of(arguments_in((args, kwargs)))
    mapped = [dim for dim in dims if running_frames([dim])]
    if any(dim._frame is None for dim in roots_of(dims)):
        mark_of_some_lanes(error)
    if isinstance(error, Warning) or not mapped:
        return
    for dim in mapped:
        verdicts = _bisect(dim, lambda part: run(*map_arguments(part, (args, kwargs))))
        if not bool((verdicts == _FINE).all()):
            regroup(Batched(verdicts, (dim,)), "an op raises in some lanes")
        elif len(roots_of(dims)) == 1:
            go_lane_by_lane(
                [dim],
                f"an op fails on the whole batch but on no part of it ({error}); try chunk_size",
            )
    if len(mapped) > 1:  # every slice has a lane that fails, but that need not be every lane
        outer = running_frames(mapped)[0].dim
        regroup(Batched(torch.arange(outer.size), (outer,)), "an op raises in some lanes")


def _bisect(dim: Dim, attempt: Callable[[Callable[[Any], Any]], Any]) -> torch.Tensor:
    verdicts = torch.full((dim.size,), _UNKNOWN)
    pending = [(0, dim.size)]
    for _ in range(MAX_PROBES):
        if not pending:
            break
        start, stop = pending.pop()
        try:
            attempt(_slicer(dim, start, stop))
        except Exception:
            middle = (start + stop) // 2
            if middle == start:
                verdicts[start] = _FAILS
            else:
                pending += [(middle, stop), (start, middle)]
        else:
            verdicts[start:stop] = _FINE
    return verdicts


def _slicer(dim: Dim, start: int, stop: int) -> Callable[[Any], Any]:
    piece = Dim(dim.name, stop - start)

    def part(arg: Any) -> Any:
        if arg is dim:
            return piece
        if not isinstance(arg, Batched) or dim not in set(arg.dims):
            return arg
        value = arg.leading([dim])
        return Batched(value.data[start:stop], (piece, *value.dims[1:]))

    return part
