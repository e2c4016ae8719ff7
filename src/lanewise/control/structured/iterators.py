"""Which iterators a loop may go on advancing for lanes that have left it."""

import gc
import itertools
import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from lanewise.core.authorship import is_foundation

_WRAPPERS = (
    *(enumerate, zip, itertools.cycle, itertools.islice),
    *(itertools.pairwise, itertools.zip_longest, itertools.compress),
)
_CONTAINERS: tuple[Any, ...] = ([], (), {}, {}.values(), {}.items(), range(0))
_MADE_BY_A_CALL = {
    *_WRAPPERS,
    *(type(reversed(container)) for container in _CONTAINERS),
    *(itertools.count, itertools.repeat, itertools.product),
    *(itertools.combinations, itertools.permutations),
}
# These call a function, or start further iterators.
_CALLING: tuple[type, ...] = (
    itertools.chain,
    type(itertools.tee(())[0]),
    *(map, filter, type(iter(int, 0)), itertools.accumulate, itertools.starmap),
    *(itertools.dropwhile, itertools.takewhile, itertools.filterfalse, itertools.groupby),
)
_OF_PYTHON = ("builtins", "collections", "_collections", "itertools")


def advances_unseen(items: Any, iterator: Iterator[Any], is_named: bool) -> bool:
    """Whether taking more items runs no code of the user's, and no other code can miss them."""
    is_new = type(items) in _MADE_BY_A_CALL or type(items) is GeneratorType
    return (iterator is not items or (is_new and not is_named)) and _is_inert(iterator)


def _is_inert(iterator: Any) -> bool:
    if type(iterator) is GeneratorType:
        return iterator.gi_frame is None or is_foundation(iterator.gi_frame.f_globals["__name__"])
    if type(iterator).__module__ not in _OF_PYTHON or isinstance(iterator, _CALLING):
        return False
    sources = _sources_of(iterator) if isinstance(iterator, _WRAPPERS) else []
    return all(holders <= _HELD_ONCE and _is_inert(source) for source, holders in sources)


def _sources_of(wrapper: Any) -> list[tuple[Any, int]]:
    """The iterators that it draws from, each with a count of what holds it."""
    parts = gc.get_referents(wrapper)
    parts = [x for part in parts for x in (part if type(part) is tuple else [part])]
    return [(x, sys.getrefcount(x)) for x in parts if isinstance(x, Iterator)]


((_, _HELD_ONCE),) = _sources_of(enumerate(()))
