"""``while`` and ``for``, as rewritten code calls them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, NoReturn

import torch

from lanewise.control.numbers import Number, kind_of, number_of
from lanewise.control.side_effects import refuse
from lanewise.control.structured.branches import both, fork, may_differ, negated, truth
from lanewise.control.structured.iterators import advances_unseen
from lanewise.control.structured.rolling import LONGEST_UNROLLED, RecordedLoop
from lanewise.control.structured.state import Cells, cells_of
from lanewise.control.structured.stepping import (
    COUNTER,
    Exit,
    SteppedLoop,
    Test,
    Verdict,
    regroup_by,
    settle,
)
from lanewise.core.primitives import require
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import TensorLike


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


def _run(*loop: Any, is_long: bool = False) -> None:
    if current_scope().interpreter.recording:
        RecordedLoop(*loop).run(is_long)
    else:
        SteppedLoop(*loop).run()


def repeat(test: Any, body: Any, bound: Any, carried: Any, stopped: Callable[[], Test]) -> None:
    """A ``while`` loop, with no test if it is ``while True``."""

    def goes_on() -> Verdict:
        going = negated(stopped())
        if test is None:
            return going
        return test() if going is True else both(going, lambda: truth(test()))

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
        if isinstance(left, Number):
            known = interpreter.uniform(left.tensor)
            if known is None and not advances_unseen(items, iterator, is_named):
                _send_apart(left)
            left = bool(known)
        if left:
            break
    return None


def _send_apart(left: Number) -> NoReturn:
    if not current_scope().interpreter.recording:
        regroup_by(left, "lanes leave a loop over an iterator")
    refuse(
        "only some lanes leave a loop over a generator or a shared iterator, which would go on "
        "for all of them; loop over a list of its items, or over a range"
    )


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
