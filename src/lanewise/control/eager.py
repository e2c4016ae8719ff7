"""The interpreter that runs a program at once, on only the lanes that are live."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lanewise.control.compaction import (
    Parting,
    Split,
    compacting_loop,
    over_live_lanes,
    rows_where,
    run_in,
    taken,
    who_stays,
)
from lanewise.control.joining import Arrival, join_arrivals
from lanewise.core import calling
from lanewise.core.agreement import agreed_value
from lanewise.core.dim import Dim
from lanewise.core.guesses import Answers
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
            sources, flat = over_live_lanes(choice)
            groups = _rows_by_branch(flat, len(branches))
        if not flat.shape[0]:
            return _without_lanes(sources, branches)
        if len(groups) < 2:
            return branches[next(iter(groups))]()
        parent, arrivals = current_scope().lanes, []
        # A bool index reads as if/else, so the true branch runs first.
        for branch in sorted(groups, reverse=choice.dtype == torch.bool):
            with no_torch_function():
                lanes = Lanes(parent, sources, groups[branch])
            arrivals.append(Arrival(lanes, run_in(lanes, branches[branch])))
        return join_arrivals(arrivals)

    def while_loop(
        self, test: Callable[[list], Any], body: Callable[[list], list], state: list
    ) -> list:
        def step(state: list, is_tested: bool = True) -> list | Parting:
            if is_tested:
                state = body(taken(state))
            while True:
                going = test(state)
                if isinstance(going, torch.Tensor):
                    going = who_stays(value_of(going))
                if isinstance(going, Split):
                    return Parting(going, state.copy(), state, step)
                if not going:
                    return state
                state = body(taken(state))

        outcome = step(taken(state), is_tested=False)
        return compacting_loop(outcome) if isinstance(outcome, Parting) else outcome

    def uniform(self, test: torch.Tensor) -> bool | None:
        data = value_of(test).data
        with no_torch_function():
            count = int(data.count_nonzero())
            return count > 0 if count in (0, data.numel()) else None

    def is_local(self, tensor: Any) -> bool:
        return tensor._lanes is current_scope().lanes

    def agreed(self, tensor: torch.Tensor) -> torch.Tensor:
        value = value_of(tensor)
        with no_torch_function():
            return agreed_value(value)

    def linearize(self, fn: Any, primals: Sequence[torch.Tensor]) -> None:
        return None

    def prepare(self, fn: Any) -> Any:
        return fn


ROOT.interpreter = Eager()


_answers: WeakKeyDictionary[Dim, Answers] = WeakKeyDictionary()  # for each dim of size 0


def _without_lanes(dims: Sequence[Dim], branches: Sequence[Callable[[], Any]]) -> Any:
    """No lane decides, so any branch that gets through shows the shapes."""
    empty = next(dim for dim in dims if not dim.size)
    first = _answers.setdefault(empty, Answers()).among(len(branches))
    *others, last = *branches[first:], *branches[:first]
    for branch in others:
        with contextlib.suppress(Exception):
            return branch()
    return last()


def _rows_by_branch(choice: torch.Tensor, branches: int) -> dict[int, torch.Tensor]:
    """The rows that take each branch, for those that have any; one synchronisation."""
    total = choice.shape[0]
    if choice.dtype == torch.bool:
        passed = int(choice.count_nonzero())
        if passed in (0, total):
            return {int(passed > 0): choice}
        return {0: rows_where(~choice, total - passed), 1: rows_where(choice, passed)}
    counts = choice.new_zeros(branches).index_add_(0, choice, choice.new_ones(1).expand(total))
    groups = choice.argsort(stable=True).split(counts.tolist())
    return {branch: rows for branch, rows in enumerate(groups) if rows.shape[0]}
