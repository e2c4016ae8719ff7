"""The interpreter that runs a program at once, on only the lanes that are live."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lanewise.control.joining import Arrival, join_arrivals, moved
from lanewise.core import calling
from lanewise.core.agreement import agreed_value, regroup
from lanewise.core.batched import Batched
from lanewise.core.dim import Dim
from lanewise.core.dispatch import entering
from lanewise.core.failures import mark_of_some_lanes
from lanewise.core.lanes import Lanes
from lanewise.core.reading import value_of
from lanewise.core.scope import ROOT, current_scope
from lanewise.core.torch_private import no_torch_function


class Eager:
    recording = False
    call = staticmethod(calling.call)

    def switch(self, index: torch.Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
        choice = value_of(index)
        if not choice.dims:
            return branches[int(index)]()
        with no_torch_function():
            sources, flat = _over_live_lanes(choice)
            groups = _rows_by_branch(flat, len(branches))
        if not flat.shape[0]:
            return _without_lanes(branches)
        if len(groups) < 2:
            return branches[next(iter(groups))]()
        parent, arrivals = current_scope().lanes, []
        # A bool index reads as if/else, so the true branch runs first.
        for branch in sorted(groups, reverse=choice.dtype == torch.bool):
            with no_torch_function():
                lanes = Lanes(parent, sources, groups[branch])
            arrivals.append(Arrival(lanes, _run_in(lanes, branches[branch])))
        return join_arrivals(arrivals)

    def while_loop(
        self, test: Callable[[list], Any], body: Callable[[list], list], state: list
    ) -> list:
        state, parting = _while_all_go_on(test, body, _taken(state), test_first=True)
        return state if parting is None else _compacting_loop(test, body, _taken(state), parting)

    def uniform(self, test: torch.Tensor) -> bool | None:
        data = value_of(test).data
        with no_torch_function():
            count = int(data.count_nonzero())
            return count > 0 if count in (0, data.numel()) else None

    def agreed(self, tensor: torch.Tensor) -> torch.Tensor:
        value = value_of(tensor)
        with no_torch_function():
            return agreed_value(value)

    def linearize(self, fn: Any, primals: Sequence[torch.Tensor]) -> None:
        return None

    def prepare(self, fn: Any) -> Any:
        return fn


EAGER = ROOT.interpreter = Eager()


def _without_lanes(branches: Sequence[Callable[[], Any]]) -> Any:
    """No lane decides, so the first branch that gets through shows the shapes."""
    for branch in branches[:-1]:
        with contextlib.suppress(Exception):
            return branch()
    return branches[-1]()


def _taken(state: list) -> list:
    """The contents of a list, which is left empty so that its owner keeps none of them alive."""
    contents = state.copy()
    state.clear()
    return contents


def _over_live_lanes(value: Batched) -> tuple[tuple[Dim, ...], torch.Tensor]:
    """The grid that a branch on this value divides, and the value flattened over it."""
    lanes = current_scope().lanes
    if lanes is not None and value.dims:
        value = value.leading([lanes.dim])
    return value.dims, value.data.reshape(-1)


def _rows_where(mask: torch.Tensor, count: int) -> torch.Tensor:
    # Given the count, a device need not be waited for.
    return (mask.nonzero() if mask.is_cpu else mask.nonzero_static(size=count))[:, 0]


def _rows_by_branch(choice: torch.Tensor, branches: int) -> dict[int, torch.Tensor]:
    """The rows that take each branch, for those that have any; one synchronisation."""
    total = choice.shape[0]
    if choice.dtype == torch.bool:
        taken = int(choice.count_nonzero())
        if taken in (0, total):
            return {int(taken > 0): choice}
        return {0: _rows_where(~choice, total - taken), 1: _rows_where(choice, taken)}
    counts = choice.new_zeros(branches).index_add_(0, choice, choice.new_ones(1).expand(total))
    groups = choice.argsort(stable=True).split(counts.tolist())
    return {branch: rows for branch, rows in enumerate(groups) if rows.shape[0]}


def _run_in(lanes: Lanes, code: Callable[[], Any]) -> Any:
    try:
        with entering(lanes=lanes):
            return code()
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


class _Parting:
    """A test that some lanes passed and others failed."""

    def __init__(self, sources: tuple[Dim, ...], going: torch.Tensor, count: int) -> None:
        self.sources = sources
        self.staying = _rows_where(going, count)
        self.leaving = _rows_where(~going, going.shape[0] - count)


def _while_all_go_on(
    test: Callable[[list], Any], body: Callable[[list], list], state: list, *, test_first: bool
) -> tuple[list, _Parting | None]:
    """Steps until no lane goes on, or until only some do."""
    if not test_first:
        state = body(_taken(state))
    while True:
        going = test(state)
        if isinstance(going, torch.Tensor):
            value = value_of(going)
            with no_torch_function():
                sources, flat = _over_live_lanes(value)
                count = int(flat.count_nonzero())
                if 0 < count < flat.shape[0]:
                    return state, _Parting(sources, flat, count)
            going = count > 0
        if not going:
            return state, None
        state = body(_taken(state))


def _compacting_loop(
    test: Callable[[list], Any], body: Callable[[list], list], state: list, first: _Parting
) -> list:
    """Goes on from the first parting, dropping lanes as they finish and joining them once."""
    parent = current_scope().lanes
    with no_torch_function():
        arrivals = [Arrival(Lanes(parent, first.sources, first.leaving), state.copy())]
        lanes = Lanes(parent, first.sources, first.staying)

    def advance() -> tuple[list, _Parting | None]:
        reached, parting = _while_all_go_on(test, body, _taken(state), test_first=False)
        if parting is not None and len(parting.sources) > 1:
            # The test has come to depend on a further dim.
            return _compacting_loop(test, body, reached, parting), None
        return reached, parting

    while True:
        state, parting = _run_in(lanes, advance)
        if parting is None:
            return join_arrivals([*arrivals, Arrival(lanes, state)])
        with no_torch_function():
            done, staying = lanes.subset(parting.leaving), lanes.subset(parting.staying)
            arrivals.append(Arrival(done, moved(state, lanes, done, parting.leaving)))
            state = moved(state, lanes, staying, parting.staying)
            lanes.hand_over(staying, parting.staying)
        lanes = staying
