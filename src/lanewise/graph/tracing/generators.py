"""Notices a trace that draws from Python's or NumPy's generators."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.core.errors import Untraceable
from lanewise.core.reach import Snapshot


class GeneratorWatch:
    """A graph would repeat their draws for ever."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._access: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        for item in snapshot.seen.values():
            if type(item) is random.Random:
                self._access.append((item.getstate, item.setstate))
            elif isinstance(item, np.random.RandomState):
                self._access.append((item.get_state, item.set_state))
            elif isinstance(item, np.random.Generator):
                bits = item.bit_generator
                self._access.append(
                    (lambda b=bits: b.state, lambda state, b=bits: setattr(b, "state", state))  # type: ignore[misc]
                )
        self._states = [get() for get, _ in self._access]

    def check(self) -> None:
        if pickle.dumps(self._states) != pickle.dumps([get() for get, _ in self._access]):
            raise Untraceable(
                "the function draws from Python's or NumPy's generator; draw with torch, or pass "
                "the numbers in"
            )

    def restore(self) -> None:
        for (_, put), state in zip(self._access, self._states, strict=True):
            put(state)
