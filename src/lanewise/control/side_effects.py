"""Keeps control flow as functions from changing Python objects for only some lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from io import IOBase
from typing import Any, NoReturn

from lanewise.core.errors import Untraceable, user_line
from lanewise.core.reach import Snapshot
from lanewise.core.scope import current_scope


def refuse(reason: str) -> NoReturn:
    """Raised in a branch, the error makes a vmap regroup its lanes and try again."""
    if current_scope().interpreter.recording:
        raise Untraceable(reason)
    raise RuntimeError(f"at {user_line()} {reason}")


def reaching(irreversible: Any) -> str:
    if isinstance(irreversible, Iterator) and not isinstance(irreversible, IOBase):
        what, remedy = "an iterator", "index a list instead"
    else:
        what, remedy = f"a {type(irreversible).__name__}", "use it before or after"
    return (
        f"a branch or loop that only some lanes take can reach {what}, which all lanes share; "
        + remedy
    )


class SideEffects:
    """Watches what some code can reach, from when it first runs on only some of the lanes."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._scope = roots, current_scope()
        self._snapshot: Snapshot | None = None

    def watch(self) -> None:
        """Call before each run of the code."""
        if self._snapshot is None and current_scope() is not self._scope:
            self._snapshot = Snapshot(self._roots)

    def undo(self) -> str | None:
        """Puts back what has changed, and says why that was not allowed."""
        snapshot = self._snapshot
        if snapshot is None:
            return None
        if snapshot.irreversible:
            return reaching(snapshot.irreversible[0])
        if snapshot.is_unchanged():
            return None
        container = snapshot.reshaped()
        if container is None:
            what = repr(next((slot.label for slot in snapshot.changed_slots()), "a key"))
        else:
            what = f"a {type(container).__name__}"
            if isinstance(container, dict):
                what += " or an object's attributes"
        snapshot.restore()
        return (
            f"a branch or loop that only some lanes take changes {what}, which all lanes share; "
            "return the value or carry it instead, or use if and while under @lw.structured"
        )
