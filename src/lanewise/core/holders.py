"""Mutable Python objects, each with what it held at one time, to compare with and to put back."""

import copy
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_
from types import CellType
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
_content = attrgetter("cell_contents")


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def contents_of(cells: Collection[CellType]) -> list[Any]:
    try:
        return list(map(_content, cells))
    except ValueError:
        return list(map(content_of, cells))


def fill(cell: CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def refill(cells: Iterable[CellType], contents: Iterable[Any]) -> None:
    for cell, value in zip(cells, contents, strict=True):
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value


class Holder:
    """Something mutable. The first ``len(labels)`` of its contents can be replaced one by one."""

    def __init__(self, owner: Any, labels: Sequence[Any]) -> None:
        self.owner, self.labels = owner, labels
        self.saved = self.contents()

    def contents(self) -> Sequence[Any]:
        raise NotImplementedError

    def put(self, position: int, value: Any) -> None:
        self.owner[self.labels[position]] = value

    def is_unchanged(self) -> bool:
        now = self.contents()
        return len(now) == len(self.saved) and all(map(is_, now, self.saved))

    def keeps_form(self) -> bool:
        return len(self.contents()) == len(self.saved)

    def restore(self) -> None:
        for position, (now, saved) in enumerate(zip(self.contents(), self.saved, strict=True)):
            if now is not saved:
                self.put(position, saved)


class DictHolder(Holder):
    def contents(self) -> Sequence[Any]:
        return *self.owner.values(), *self.owner

    def keeps_form(self) -> bool:
        return list(self.owner) == self.labels

    def restore(self) -> None:
        self.owner.clear()
        self.owner.update(dict(zip(self.labels, self.saved, strict=False)))


class ListHolder(Holder):
    def contents(self) -> Sequence[Any]:
        return tuple(self.owner)

    def restore(self) -> None:
        self.owner.clear()
        self.owner.extend(self.saved)


class GlobalsHolder(Holder):
    def contents(self) -> Sequence[Any]:
        return list(map(self.owner.get, self.labels, repeat(MISSING)))

    def put(self, position: int, value: Any) -> None:
        self.owner[self.labels[position]] = value
        if value is MISSING:
            del self.owner[self.labels[position]]


class CellsHolder(Holder):
    def contents(self) -> Sequence[Any]:
        return contents_of(self.owner)

    def put(self, position: int, value: Any) -> None:
        fill(self.owner[position], value)


class AttributesHolder(Holder):
    def contents(self) -> Sequence[Any]:
        if isinstance(self.owner, type):
            return [vars(self.owner).get(name, MISSING) for name in self.labels]
        return [getattr(self.owner, name, MISSING) for name in self.labels]

    def put(self, position: int, value: Any) -> None:
        if value is MISSING:
            delattr(self.owner, self.labels[position])
        else:
            setattr(self.owner, self.labels[position], value)


class ContextHolder(Holder):
    """A context variable, which only the code that set it can put back."""

    def contents(self) -> Sequence[Any]:
        return [self.owner.get(MISSING)]

    keeps_form = Holder.is_unchanged

    def restore(self) -> None:
        pass


class OpaqueHolder(Holder):
    """A set or a buffer, which is compared as a whole."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, ())
        self._copy = copy.copy(owner)

    def contents(self) -> Sequence[Any]:
        return ()

    def is_unchanged(self) -> bool:
        now, then = self.owner, self._copy
        if isinstance(now, np.ndarray):
            return now.shape == then.shape and now.tobytes() == then.tobytes()
        return bool(now == then)

    keeps_form = is_unchanged

    def restore(self) -> None:
        if isinstance(self.owner, set):
            self.owner.clear()
            self.owner.update(self._copy)
        else:
            self.owner[:] = self._copy


class Slot(NamedTuple):
    holder: Holder
    position: int

    @property
    def label(self) -> Any:
        return self.holder.labels[self.position]

    @property
    def saved(self) -> Any:
        return self.holder.saved[self.position]

    def get(self) -> Any:
        return self.holder.contents()[self.position]

    def put(self, value: Any) -> None:
        self.holder.put(self.position, value)
