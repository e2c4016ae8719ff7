"""Runs a rewritten loop eagerly. Its state is looked at only when some lanes leave."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from lanewise.control.compaction import Parting, Split, compacting_loop, who_stays
from lanewise.control.numbers import Number
from lanewise.control.structured.branches import branch
from lanewise.control.structured.state import Cells, State, Unsure
from lanewise.core.agreement import regroup
from lanewise.core.holders import content_of, fill
from lanewise.core.reading import value_of
from lanewise.core.scope import current_scope
from lanewise.core.torch_private import no_torch_function

Test = bool | Number
# The name under which a loop over a range carries its position.
COUNTER = "the loop's counter"


class Exit(NamedTuple):
    """A branch that ends a turn, and of which one side does nothing but leave the loop.

    A turn gives it to its loop, since the sides need not be joined only to part again.
    """

    leaves_if: bool
    unneeded: Collection[str]  # variables that the lanes which leave will not read
    test: Number
    then: Any
    otherwise: Any
    variables: tuple  # the other arguments of ``branch``


def exit_branch(
    leaves_if: bool, unneeded: tuple, test: Test, then: Any, otherwise: Any, *variables: Any
) -> Exit | None:
    if not isinstance(test, Number):
        return then() if test else otherwise()
    if current_scope().interpreter.recording:
        return branch(test, then, otherwise, *variables)
    return Exit(leaves_if, unneeded, test, then, otherwise, variables)


def settle(pending: Exit | None) -> None:
    """Takes the exit as any other branch."""
    if pending is not None:
        *_, test, then, otherwise, variables = pending
        branch(test, lambda: settle(then()), lambda: settle(otherwise()), *variables)


class Loop:
    """``while test(): body()``. ``code`` are the functions of the user's that these two call."""

    def __init__(
        self,
        test: Callable[[], Test],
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
                last = compacting_loop(outcome)
            self._state.set(last)

    def _resume(self, is_tested: bool, carried: list) -> list | Parting:
        self._state.set(carried)
        carried.clear()
        return self._step(is_tested or self._test())

    def _step(self, going: Test) -> list | Parting:
        while True:
            stays = who_stays(going.tensor) if isinstance(going, Number) else going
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
                stays = who_stays(pending.test.tensor, pending.leaves_if)
                if stays is False:
                    leave()
                    return self._reached(self._needed_after(pending))
                if stays is True:
                    pending = stay()
                elif (left := self._left_by(leave, pending)) is None:
                    pending = settle(pending)  # type: ignore[func-returns-value]
                else:
                    finish = partial(self._finish_turn, stay)
                    return Parting(stays, left, finish, partial(self._resume, False))
            going = self._test()

    def _begin_parting(self, test: Any) -> None:
        if self._state is None:
            self._state = State(self._cells, self._code)
            self._state.let_go()
            if self._state.reaches_iterator:
                marks = value_of(test.tensor)
                with no_torch_function():
                    regroup(marks, "a loop can reach an iterator")

    def _reached(self, needed: Collection[str]) -> list:
        if self._state is None:
            return []
        reached = self._state.get(needed)
        self._state.restore_objects()  # lanes that have left may hold them
        return reached

    def _needed_after(self, taken: Exit) -> list[str]:
        return [name for name in self._carried if name not in taken.unneeded and name != COUNTER]

    def _left_by(self, leave: Any, taken: Exit) -> list | None:
        """The state after the side that leaves. It only names values, so all lanes may run it,
        unless some of those are not bound."""
        if any(type(content_of(cell)) is Unsure for cell in leave.__closure__):
            return None
        earlier = self._state
        self._begin_parting(taken.test)
        before = [(cell, content_of(cell)) for cell in self._cells.values()]
        try:
            leave()
        except NameError:
            self._state = earlier
            return None
        else:
            return self._state.set_aside(self._needed_after(taken))
        finally:
            for cell, content in before:
                fill(cell, content)

    def _finish_turn(self, stay: Any) -> list:
        settle(stay())
        return self._reached(self._carried)
