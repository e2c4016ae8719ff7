"""``dims()`` and ``dimlists()``, which read their count and names from the caller's assignment."""

import dis
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import dropwhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lanewise.core.dim import Dim
from lanewise.core.dim_list import DimList

_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")


class _Targets(NamedTuple):
    names: tuple[str, ...]  # empty unless every target is a plain variable
    unpacked: bool


@lru_cache(maxsize=1024)
def _targets(code: CodeType, offset: int) -> _Targets:
    following = dropwhile(
        lambda step: step.offset <= offset or step.opname == "CALL",
        (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"),
    )
    step = next(following)
    unpacked = step.opname == "UNPACK_SEQUENCE"
    count = step.argval if unpacked else 1
    names: list[str] = []
    while len(names) < count:
        if unpacked:
            step = next(following)
        if step.opname in _STORES:
            names.append(step.argval)
        elif step.opname == "STORE_FAST_STORE_FAST":
            names += step.argval
        elif step.opname == "STORE_FAST_LOAD_FAST" and len(names) == count - 1:
            names.append(step.argval[0])
        else:
            return _Targets((), unpacked)
    return _Targets(tuple(names[:count]), unpacked)


def _make(
    create: Callable[[str, Any], Any], caller: FrameType, n: int | None, sizes: Sequence | None
) -> Any:
    names, unpacked = _targets(caller.f_code, caller.f_lasti)
    if sizes is not None:
        if n is not None and n != len(sizes):
            raise ValueError(f"{n} dims were asked for, but {len(sizes)} sizes were given")
        n = len(sizes)
    if n is None:
        if not names:
            raise SyntaxError(
                "the number of dims is taken from an assignment to plain variables, as in "
                "'i, j = dims()'; anywhere else, pass it: dims(2)"
            )
        n = len(names)
    if n < 0:
        raise ValueError(f"cannot make {n} dims")
    if len(names) != n:
        names = tuple(f"d{position}" for position in range(n))
    made = tuple(map(create, names, [None] * n if sizes is None else sizes))
    return made[0] if n == 1 and not unpacked else made


def dims(n: int | None = None, sizes: Sequence[int | None] | None = None) -> Any:
    """New dims, as many as the variables they are assigned to and named after them."""
    return _make(Dim, sys._getframe(1), n, sizes)


def dimlists(n: int | None = None, sizes: Sequence[Any] | None = None) -> Any:
    """New lists of dims, like ``dims``. A size is None, a length, or a list of optional sizes."""
    return _make(lambda name, size: DimList(size, name), sys._getframe(1), n, sizes)
