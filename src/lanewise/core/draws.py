"""Random draws: which dims get their own, and how a second run sees the draws of the first.

Without the replay, a lane sent to a group by one draw would branch on a new one, and the result
would be biased.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from lanewise.core.agreement import refuse_batching
from lanewise.core.batched import Batched, as_batched, dims_of, same_dims
from lanewise.core.dim import Dim
from lanewise.core.lanes import roots_of, spread
from lanewise.core.reading import bare, narrowed
from lanewise.core.scope import Scope
from lanewise.core.torch_private import running_checkpoint


def refused_draw(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} draws random numbers inside a vmap with randomness='error'; pass "
        "randomness='different' for a draw in each lane, or 'same' for one that all share"
    )


def dims_drawn_along(scope: Scope, name: str) -> tuple[Dim, ...]:
    """The dims of the scope whose lanes each get a draw of their own."""
    if any(frame.randomness == "error" for frame in scope.frames):
        raise refused_draw(name)
    narrowed_dims = scope.lanes.roots if scope.lanes else ()
    mapped = sorted(scope.mapped, key=lambda dim: dim._serial)
    every = dict.fromkeys([*(frame.dim for frame in scope.frames), *narrowed_dims, *mapped])
    return scope.visible([d for d in every if not (d._frame and d._frame.randomness == "same")])


def check_repeatable(scope: Scope, dims: tuple[Dim, ...], operands: list[Any]) -> None:
    """``checkpoint`` draws again outside the vmap, where only operands say which dims to fill."""
    if not scope.frames or not running_checkpoint():
        return
    if any(frame.replay for frame in scope.frames) or not same_dims(dims, dims_of(operands)):
        refuse_batching("checkpoint could not repeat this draw; draw outside it, or with rand_like")


def remembered(draw: Any, scope: Scope) -> Any:
    """The draw that these lanes made at this point of an earlier run, or else this one."""
    if not isinstance(draw, Batched | torch.Tensor):
        return draw
    value = as_batched(draw)
    # An inner vmap's earlier run has already told the outer ones of the draws that it replays.
    listeners = scope.frames
    for depth, frame in reversed(list(enumerate(scope.frames))):
        if frame.replay:
            value = _recalled(frame.replay.pop(), value, scope)
            listeners = scope.frames[depth:]
            break
    record = Draw(Batched(value.data.clone(), value.dims), scope)
    for frame in listeners:
        frame.draws.append(record)
    return bare(value)


def _oldest_first(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """An order that is the same in each run, although each run makes its own dims."""
    return tuple(sorted(roots_of(dims), key=lambda dim: dim._serial))


def _recalled(earlier: torch.Tensor, fresh: Batched, scope: Scope) -> Batched:
    dims = _oldest_first(fresh.dims)
    if earlier.shape != (*(dim.size for dim in dims), *fresh.shape) or earlier.dtype != fresh.dtype:
        raise RuntimeError(
            "vmap ran this function again for a group of lanes, and it drew other random numbers "
            "than before; make it independent of state that it changes, or use @lw.structured"
        )
    return narrowed(Batched(earlier.clone(), dims), scope.lanes)


class Draw(NamedTuple):
    value: Batched
    scope: Scope

    def of_group(self, dim: Dim, rows: torch.Tensor) -> torch.Tensor | None:
        """What the lanes at ``rows`` of ``dim`` drew; None if they were all in another branch."""
        lanes = self.scope.lanes
        if lanes and dim in lanes.hidden and not torch.isin(rows, lanes.positions(dim).cpu()).any():
            return None
        dims = _oldest_first(self.value.dims)
        data = spread(self.value).aligned(dims)
        for axis, other in enumerate(dims):
            if other is dim:
                return data.index_select(axis, rows.to(data.device))
        return data
