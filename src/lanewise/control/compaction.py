"""Runs code on some of the live lanes, and loops that drop their lanes as they finish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from lanewise.control.departures import Departures
from lanewise.control.joining import Arrival, join_arrivals, moved
from lanewise.control.side_effects import refuse
from lanewise.core.agreement import regroup
from lanewise.core.batched import Batched
from lanewise.core.dim import Dim
from lanewise.core.dispatch import entering
from lanewise.core.failures import mark_of_some_lanes
from lanewise.core.lanes import Lanes
from lanewise.core.scope import current_scope
from lanewise.core.switches import LEFT_SWITCHED, switch_back, switches
from lanewise.core.torch_private import is_in_host_memory, no_torch_function

# Python counts this many marks sooner than torch does.
_MOST_LISTED = 128


def run_in(lanes: Lanes, code: Callable[[], Any]) -> Any:
    before = switches()
    try:
        with entering(lanes=lanes):
            result = code()
        return refuse(LEFT_SWITCHED) if switch_back(before) else result
    except Exception as error:
        if not isinstance(error, Warning):
            # A handler further out must not take in the lanes that did not raise.
            with no_torch_function():
                regroup(lanes.membership(), "a branch raises in some lanes")
                mark_of_some_lanes(error)
                error.add_note(
                    f"Raised in a branch or loop whose first lane is {lanes.describe_first()}."
                )
        raise


def over_live_lanes(value: Batched) -> tuple[tuple[Dim, ...], torch.Tensor]:
    """The grid that a branch on this value divides, and the value flattened over it."""
    lanes, dims = current_scope().lanes, value.dims
    if lanes is not None and dims and dims[0] is not lanes.dim:
        value = value.leading([lanes.dim])
    return value.dims, value.data if value.data.ndim == 1 else value.data.reshape(-1)


def rows_where(mask: torch.Tensor, count: int) -> torch.Tensor:
    # Given the count, a device need not be waited for.
    return (mask.nonzero() if mask.is_cpu else mask.nonzero_static(size=count)).view(-1)


class Split(NamedTuple):
    """The rows of the grid of ``sources`` that go on with a loop, and those that do not."""

    sources: tuple[Dim, ...]
    staying: torch.Tensor
    leaving: torch.Tensor


def who_stays(test: Batched, leaves_if: bool = False) -> bool | Split:
    """All live lanes, none, or only some; one synchronisation."""
    with no_torch_function():
        sources, flat = over_live_lanes(test)
        total = flat.numel()
        if total <= _MOST_LISTED and is_in_host_memory(flat):
            passed = flat.tolist().count(True)
        else:
            passed = int(flat.count_nonzero())
        if not 0 < passed < total:
            return total > 0 and (passed > 0) != leaves_if
        sides = rows_where(flat, passed), rows_where(~flat, total - passed)
        return Split(sources, *(sides[::-1] if leaves_if else sides))


def taken(state: list) -> list:
    """The contents of a list, which is left empty so that its owner keeps none of them alive."""
    contents = state.copy()
    state.clear()
    return contents


@dataclass(slots=True)
class Parting:
    """Some lanes end the loop with ``left``. The others resume it with ``carried``, or with what
    that gives if it is the rest of their turn. They run up to the next parting, or to their end."""

    split: Split
    left: list
    carried: list | Callable[[], list]
    resume: Callable[[list], list | Parting]


def compacting_loop(parting: Parting, in_full: Callable[[list], list] = lambda tree: tree) -> list:
    """Goes on from the first parting, and joins all lanes once, at the end. ``in_full`` gives
    their trees one structure for that."""
    parent, (sources, staying, leaving) = current_scope().lanes, parting.split
    with no_torch_function():
        departures = Departures(Arrival(Lanes(parent, sources, leaving), taken(parting.left)))
        lanes = Lanes(parent, sources, staying)
    while type(outcome := run_in(lanes, partial(_advance, parting, in_full))) is Parting:
        parting = outcome
        with no_torch_function():
            departures.add(taken(parting.left), lanes, parting.split.leaving)
        lanes = _compacted(lanes, parting)
    with no_torch_function():
        arrivals = [*departures.arrivals(), Arrival(lanes, outcome)]
    return join_arrivals([Arrival(some, in_full(tree)) for some, tree in arrivals])


def _advance(parting: Parting, in_full: Callable[[list], list]) -> list | Parting:
    carried = parting.carried
    outcome = parting.resume(carried() if callable(carried) else taken(carried))
    if isinstance(outcome, Parting) and len(outcome.split.sources) > 1:
        return compacting_loop(outcome, in_full)  # the test has come to depend on a further dim
    return outcome


def _compacted(lanes: Lanes, parting: Parting) -> Lanes:
    """The lanes that stay, to which what they carry is moved."""
    sources, staying, _ = parting.split
    origin = lanes
    kept: torch.Tensor | None = staying
    if callable(parting.carried):
        # As a branch, so that all that the turn has made so far can still be read.
        with no_torch_function():
            origin, kept = Lanes(lanes, sources, staying), None
        parting.carried = run_in(origin, parting.carried)
    with no_torch_function():
        heir = lanes.subset(staying)
        parting.carried = moved(parting.carried, origin, heir, kept)
        origin.hand_over(heir, kept)
    return heir
