"""Records a rewritten loop for a graph: rolled, unless Python soon sees it end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lanewise.control.numbers import Number
from lanewise.control.structured.aliases import watches
from lanewise.control.structured.state import State
from lanewise.control.structured.stepping import Loop, Test
from lanewise.core.errors import Untraceable
from lanewise.core.scope import current_scope

# A graph holds a longer loop as a loop, if it can, even when Python knows its length.
LONGEST_UNROLLED = 16


class RecordedLoop(Loop):
    @property
    def _interpreter(self) -> Any:
        return current_scope().interpreter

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
            return [*state.take(self._carried), following]

        with state.joining():
            last = self._interpreter.while_loop(test, turn, [*state.get(self._carried), going])
        state.set(last[:-1])
        return True
