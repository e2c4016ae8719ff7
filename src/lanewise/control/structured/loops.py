"""``while`` and ``for``, as rewritten code calls them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

import torch

from lanewise.control.numbers import Number, kind_of, number_of
from lanewise.control.structured.aliases import watches
from lanewise.control.structured.branches import both, fork, may_differ, negated
from lanewise.control.structured.state import Cells, State, cells_of
from lanewise.control.structured.stepping import COUNTER, Exit, SteppedLoop, Test, settle
from lanewise.core.errors import Untraceable
from lanewise.core.primitives import require
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import TensorLike

# A graph holds a longer loop as a loop, if it can, even when Python knows its length.
LONGEST_UNROLLED = 16


class LaneRange:
    """A range whose bounds may differ by lane."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.start, self.stop, self.step = start, stop, step

    def agreed(self) -> range:
        return range(self.start, self.stop, self.step)

    def __iter__(self) -> Iterator[int]:
        return iter(self.agreed())

    def __reversed__(self) -> Any:
        return reversed(self.agreed())

    def __len__(self) -> int:
        return len(self.agreed())

    def __getitem__(self, index: Any) -> Any:
        return self.agreed()[index]


def lane_range(*bounds: Any) -> range | LaneRange:
    given = [x.as_tensor() if isinstance(x, TensorLike) else x for x in bounds]
    given = [number_of(x) if may_differ(x) and x.numel() == 1 else x for x in given]
    if not any(isinstance(x, Number) for x in given) or len(given) > 3:
        return range(*given)
    if any(isinstance(x, Number | float) and kind_of(x) is float for x in given):
        raise TypeError("'float' object cannot be interpreted as an integer")
    given = [math.trunc(x) if isinstance(x, Number) else operator.index(x) for x in given]
    start, stop, step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
    nonzero = step != 0
    require(getattr(nonzero, "tensor", nonzero), ValueError("range() arg 3 must not be zero"))
    return LaneRange(start, stop, step)


def _and(left: Test, right: Test) -> Test:
    if isinstance(left, Number) and isinstance(right, Number):
        return Number(left.tensor & right.tensor)
    lane, known = (left, right) if isinstance(left, Number) else (right, left)
    return lane if known else False


class _RecordedLoop:
    """What ``SteppedLoop`` runs, for a graph: unrolled if Python soon sees it end."""

    def __init__(
        self,
        test: Callable[[], Test],
        body: Callable[[], Any],
        cells: Cells,
        carried: Cells,
        code: list[Any],
    ) -> None:
        self._test, self._body = test, body
        self._cells, self._carried, self._code = cells, carried, code
        self._interpreter: Any = current_scope().interpreter

    def run(self, is_long: bool) -> None:
        going = self._test()
        if going is True:
            if not is_long and self._ends_soon():
                return
            # Values often settle on their types in the first turn.
            for _ in range(2):
                if going is True:
                    if self._attempt(lambda: self._roll(True)):
                        return
                    self._body()
                    going = self._test()
        while True:
            if isinstance(going, Number):
                if (known := self._interpreter.uniform(going.tensor)) is None:
                    self._roll(going)
                    return
                going = known
            if not going:
                return
            self._body()
            going = self._test()

    def _ends_soon(self) -> bool:
        def unroll() -> bool:
            for _ in range(LONGEST_UNROLLED):
                self._body()
                if (going := self._test()) is not True:
                    return going is False
            return False

        return self._attempt(unroll, quietly=False)

    def _attempt(self, record: Callable[[], bool], *, quietly: bool = True) -> bool:
        """Records something, and takes it back if that fails."""
        state = State(self._cells, self._code)
        take_back = self._interpreter.checkpoint()
        watched = dict(watches.get() or {})
        try:
            if record():
                return True
        except (Untraceable, Exception):
            if not quietly:
                raise
        take_back()
        state.reset()
        watches.set(watched)
        return False

    def _roll(self, going: Test) -> bool:
        state = State(self._cells, self._code)
        state.let_go()

        def test(carry: list) -> Any:
            return getattr(carry[-1], "tensor", carry[-1])

        def turn(carry: list) -> list:
            state.set(carry[:-1])
            carry.clear()
            self._body()
            following = self._test()
            reached = state.get(self._carried)
            state.restore_objects()  # lanes that have left may hold them
            return [*reached, following]

        with state.joining():
            last = self._interpreter.while_loop(test, turn, [*state.get(self._carried), going])
        state.set(last[:-1])
        return True


def _run(*loop: Any, is_long: bool = False) -> None:
    if current_scope().interpreter.recording:
        _RecordedLoop(*loop).run(is_long)
    else:
        SteppedLoop(*loop).run()


def repeat(test: Any, body: Any, bound: Any, carried: Any, stopped: Callable[[], Test]) -> None:
    """A ``while`` loop, with no test if it is ``while True``."""

    def goes_on() -> Test:
        return negated(stopped()) if test is None else both(negated(stopped()), test)

    _run(goes_on, body, cells_of(bound), cells_of(carried), [test, body])


def each(
    items: Any, is_named: bool, body: Any, bound: Any, carried: Any, stopped: Callable[[], Test]
) -> None:
    """A ``for`` loop. If its items have a name, later code may go on with the same iterator."""
    cells, kept = cells_of(bound), cells_of(carried)
    interpreter = current_scope().interpreter
    if type(items) is itertools.count and not is_named:
        start = next(items)
        items = LaneRange(start, None, next(items) - start)
    if isinstance(items, range | LaneRange):
        return _count(items, body, [body], cells, kept, stopped)
    if interpreter.recording and torch.is_tensor(items) and len(items) > LONGEST_UNROLLED:
        return _count(range(len(items)), lambda k: body(items[k]), [body], cells, kept, stopped)
    iterator = iter(items)
    for item in iterator:
        left = stopped()
        if isinstance(left, Number):
            sides: Any = [(lambda item=item: settle(body(item)), kept), (lambda: None, kept)]
            fork(left, sides, cells, [body, item])
        else:
            settle(body(item))
        left = stopped()
        if isinstance(left, Number) and not (is_named and iterator is items):
            left = bool(interpreter.uniform(left.tensor))
        if left:
            break
    return None


def _count(
    steps: Any, body: Any, code: list[Any], cells: Cells, kept: Cells, stopped: Callable[[], Test]
) -> None:
    counter = CellType(steps.start)

    def goes_on() -> Test:
        position, stop, step = counter.cell_contents, steps.stop, steps.step
        if stop is None:
            within = True
        elif not isinstance(step, int):
            within = ((step > 0) & (position < stop)) | ((step < 0) & (position > stop))
        else:
            within = position < stop if step > 0 else position > stop
        return _and(negated(stopped()), within)

    def turn() -> Exit | None:
        position = counter.cell_contents
        counter.cell_contents = position + steps.step
        return body(position)

    own = {COUNTER: counter}
    is_long = isinstance(steps, range) and bool(steps[LONGEST_UNROLLED:])
    _run(goes_on, turn, cells | own, kept | own, code, is_long=is_long)
