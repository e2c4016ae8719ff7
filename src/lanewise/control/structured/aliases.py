"""Notices a change to a container that a join has copied, which its aliases would miss.

After ``c = a if x > 0 else b``, ``c`` is a new list that is ``a`` in some lanes. That only shows if
one of the two is changed later.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import is_
from typing import Any

from lanewise.core.agreement import refuse_batching
from lanewise.core.errors import Source, user_line
from lanewise.core.trees import check_depth, take_apart

# What ``sys.getrefcount`` says of an attribute that nothing else holds.
HELD_ONCE = 2


class _Watch:
    def __init__(self, container: Any, source: Source) -> None:
        self.container, self.source = container, source
        self._saved = self._contents()

    def _contents(self) -> tuple[list, list]:
        parts = take_apart(self.container)
        assert parts is not None
        return list(parts.keys), list(parts.children)

    def has_changed(self) -> bool:
        keys, children = self._contents()
        return keys != self._saved[0] or not all(map(is_, children, self._saved[1]))


# By the id of the container; None while no lanes can part.
watches: ContextVar[dict[int, _Watch] | None] = ContextVar("lanewise watches", default=None)


def mutable_containers(tree: Any, depth: int = 0) -> list[Any]:
    if (parts := take_apart(tree)) is None:
        return []
    check_depth(depth)
    inner = [found for child in parts.children for found in mutable_containers(child, depth + 1)]
    return inner if isinstance(tree, tuple) else [tree, *inner]


def watch(containers: Iterable[Any]) -> None:
    if (known := watches.get()) is not None:
        source = user_line()
        known.update({id(x): _Watch(x, source) for x in containers if id(x) not in known})


def is_watched(container: Any) -> bool:
    return id(container) in (watches.get() or ())


def check_aliases() -> None:
    known = watches.get()
    for key, entry in list(known.items()) if known else ():
        if entry.has_changed():
            _refuse(entry)
        if sys.getrefcount(entry.container) <= HELD_ONCE:
            del known[key]  # type: ignore[union-attr]


def _refuse(entry: _Watch) -> None:
    refuse_batching(
        f"a {type(entry.container).__name__} is changed after the branch or loop at "
        f"{entry.source} has made it the same as another in only some lanes; copy it there, or "
        "build a new one instead of changing it"
    )


@contextmanager
def watching() -> Iterator[None]:
    """Around a whole run, which is abandoned if it has changed a watched container."""
    token = watches.set({})
    try:
        yield
        check_aliases()
    finally:
        watches.reset(token)
