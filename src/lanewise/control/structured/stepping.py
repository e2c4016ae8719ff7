"""Runs a rewritten loop eagerly. Its state is looked at only when some lanes leave."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from types import CellType
from typing import Any

from lanewise.control.compaction import Parting, Split, compacting_loop, who_stays
from lanewise.control.numbers import Number
from lanewise.control.structured.branches import branch, truth
from lanewise.control.structured.state import Cells, State, Unsure
from lanewise.core.agreement import regroup
from lanewise.core.batched import Batched
from lanewise.core.holders import contents_of, refill
from lanewise.core.reading import value_of
from lanewise.core.scope import current_scope
from lanewise.core.torch_private import no_torch_function

Test = bool | Number
Verdict = Test | Batched  # the last only while nothing is recorded
# The name under which a loop over a range carries its position.
COUNTER = "the loop's counter"


@dataclass(slots=True)
class Exit:
    """A branch that ends a turn, and of which one side does nothing but leave the loop.

    A turn gives it to its loop, since the sides need not be joined only to part again.
    """

    leaves_if: bool
    unneeded: Collection[str]  # variables that the lanes which leave will not read
    stay_only_names: bool  # the other side, too, computes nothing
    test: Number | Batched
    then: Any
    otherwise: Any
    variables: tuple  # the other arguments of ``branch``


def exit_branch(
    leaves_if: bool,
    unneeded: tuple,
    stay_only_names: bool,
    test: Verdict,
    then: Any,
    otherwise: Any,
    *variables: Any,
) -> Exit | None:
    if type(test) is not Batched:
        if not isinstance(test, Number):
            return then() if test else otherwise()
        if current_scope().interpreter.recording:
            return branch(test, then, otherwise, *variables)
    return Exit(leaves_if, unneeded, stay_only_names, test, then, otherwise, variables)


def _marks(test: Number | Batched) -> Batched:
    return test if isinstance(test, Batched) else value_of(test.tensor)


def regroup_by(test: Number | Batched, reason: str) -> None:
    marks = _marks(test)
    with no_torch_function():
        regroup(marks, reason)


def settle(pending: Exit | None) -> None:
    """Takes the exit as any other branch."""
    if pending is not None:
        then, otherwise, test = pending.then, pending.otherwise, truth(pending.test)
        branch(test, lambda: settle(then()), lambda: settle(otherwise()), *pending.variables)


def _ran_in_all_lanes(side: Any, cells: Collection[CellType], before: list) -> bool:
    """Runs a side that only names values, unless some lanes have not bound one of those."""
    if Unsure in map(type, contents_of(side.__closure__ or ())):
        return False
    try:
        side()
    except NameError:
        refill(cells, before)
        return False
    return True


class Loop:
    """``while test(): body()``. ``code`` are the functions of the user's that these two call."""

    def __init__(
        self,
        test: Callable[[], Any],
        body: Callable[[], Exit | None],
        cells: Cells,
        carried: Cells,
        code: list[Any],
    ) -> None:
        self._test, self._body = test, body
        self._cells, self._carried, self._code = cells, carried, code


class SteppedLoop(Loop):
    _state: Any = None  # until lanes first part, they may do as they like

    def run(self) -> None:
        if isinstance(outcome := self._step(self._test()), Parting):
            with self._state.joining():
                last = compacting_loop(outcome, self._state.in_full)
            self._state.set(last)

    def _resume(self, is_tested: bool, carried: list) -> list | Parting:
        self._state.put_back(carried)
        carried.clear()
        return self._step(is_tested or self._test())

    def _step(self, going: Verdict) -> list | Parting:
        while True:
            stays = going if isinstance(going, bool) else who_stays(_marks(going))
            if isinstance(stays, Split):
                self._begin_parting(going)
                reached = self._reached(self._carried)
                return Parting(stays, reached.copy(), reached, partial(self._resume, True))
            if not stays:
                return self._reached(self._carried)
            pending = self._body()
            while pending is not None:
                leave, stay = pending.then, pending.otherwise
                if not pending.leaves_if:
                    leave, stay = stay, leave
                stays = who_stays(_marks(pending.test), pending.leaves_if)
                if stays is False:
                    leave()
                    return self._reached(self._needed_after(pending))
                if stays is True:
                    pending = stay()
                elif parting := self._parting_at(pending, stays, leave, stay):
                    return parting
                else:
                    pending = settle(pending)  # type: ignore[func-returns-value]
            going = self._test()

    def _begin_parting(self, test: Any) -> None:
        if self._state is None:
            self._state = State(self._cells, self._code)
            self._state.let_go()
            if self._state.irreversible:
                regroup_by(test, "a loop can reach an iterator or the like")

    def _reached(self, needed: Cells) -> list:
        if self._state is None:
            return []
        return self._state.take_briefly(needed)

    def _needed_after(self, taken: Exit) -> Cells:
        needed = self._carried.copy()
        for name in (*taken.unneeded, COUNTER):
            needed.pop(name, None)
        return needed

    def _parting_at(self, taken: Exit, split: Split, leave: Any, stay: Any) -> Parting | None:
        """None if the side that leaves cannot be run for all lanes."""
        cells, earlier = self._cells.values(), self._state
        self._begin_parting(taken.test)
        before = contents_of(cells)
        if not _ran_in_all_lanes(leave, cells, before):
            self._state = earlier
            return None
        left = self._state.set_aside(self._needed_after(taken))
        refill(cells, before)
        carried: Any = partial(self._finish_turn, stay)
        if taken.stay_only_names and _ran_in_all_lanes(stay, cells, before):
            carried = self._state.take_briefly(self._carried, only_renamed=True)
        return Parting(split, left, carried, partial(self._resume, False))

    def _finish_turn(self, stay: Any) -> list:
        settle(stay())
        return self._reached(self._carried)
