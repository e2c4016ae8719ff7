"""The lanes that have left a loop, with their values."""

from __future__ import annotations

from operator import is_
from typing import Any

import torch

from lanewise.control.joining import HOLDERS, Arrival, moved
from lanewise.control.numbers import Number
from lanewise.core.batched import Batched
from lanewise.core.lanes import Lanes, recording_grad
from lanewise.core.reading import is_indexed_by, own
from lanewise.core.scope import current_scope
from lanewise.core.tensor import Tensor
from lanewise.core.trees import LEAF_TYPES, replacing

_DEEPEST_OUTLINED = 8


class Departures:
    """Call with torch functions disabled.

    Most lanes leave with a tree like that of the last to leave. Only their rows are kept then, and
    the whole run of them is joined as one arrival.
    """

    def __init__(self, first: Arrival) -> None:
        self._arrivals = [first]
        self._outline: _Outline | None = None  # of the last arrival, if others may follow it
        self._leading: list[Tensor] = []  # that arrival's own tensors
        self._followers: list[list[torch.Tensor]] = []  # of each, its rows and then its values

    def add(self, tree: list, lanes: Lanes, leaving: torch.Tensor) -> None:
        outline = _Outline(tree, lanes)
        tensors = outline.take_tensors()
        if self._outline is not None and outline.equals(self._outline):
            values = [lanes.restrict(x._cell.value, lanes, leaving).data for x in tensors]
            self._followers.append([lanes.rows.index_select(0, leaving), *values])
            return
        self._merge_followers()
        done = lanes.subset(leaving)
        tree = moved(tree, lanes, done, leaving)
        self._arrivals.append(Arrival(done, tree))
        self._outline = outline if outline.is_plain else None
        self._leading = _Outline(tree, done).take_tensors() if outline.is_plain else []

    def arrivals(self) -> list[Arrival]:
        self._merge_followers()
        return self._arrivals

    def _merge_followers(self) -> None:
        if not self._followers:
            return
        leaders, tree = self._arrivals.pop()
        rows, *columns = zip(*self._followers, strict=True)
        self._followers.clear()
        lanes = Lanes(leaders.parent, leaders.sources, torch.cat([leaders.rows, *rows]))
        scope, merged = current_scope().changed(lanes=lanes, catching=True), {}
        with recording_grad():
            for tensor, pieces in zip(self._leading, columns, strict=True):
                data = torch.cat([tensor._cell.value.data, *pieces])
                merged[id(tensor)] = own(Batched(data, (lanes.dim,)), scope)

        def widened(leaf: Any) -> Any:
            if type(leaf) is Tensor:
                return merged.get(id(leaf), leaf)
            return Number(merged[id(leaf.tensor)]) if id(leaf.tensor) in merged else leaf

        self._arrivals.append(Arrival(lanes, replacing(HOLDERS, widened, tree)))
        leaders.end()


class _Outline:
    """All of a tree but the elements of the tensors that were made in ``lanes``. It is plain if
    those own their memory, and vary along no other dim."""

    __slots__ = ("_forms", "_parts", "_tensors", "is_plain")

    def __init__(self, tree: list, lanes: Lanes) -> None:
        self._parts: list[Any] = []  # compared by identity
        self._forms: list[Any] = []  # by equality
        self._tensors: dict[Any, Tensor] = {}  # by cell
        self.is_plain = self._describe(tree, lanes, 0)

    def take_tensors(self) -> list[Tensor]:
        """An outline outlives its lanes, and must not keep their values."""
        tensors = list(self._tensors.values())
        self._tensors.clear()
        return tensors

    def equals(self, other: _Outline) -> bool:
        is_alike = self.is_plain and len(self._parts) == len(other._parts)
        return is_alike and all(map(is_, self._parts, other._parts)) and self._forms == other._forms

    def _describe(self, tree: Any, lanes: Lanes, depth: int) -> bool:
        parts, kind = self._parts, type(tree)
        if kind not in (list, tuple, dict) or depth > _DEEPEST_OUTLINED:
            return False
        parts.append(kind)
        self._forms.append(len(tree))
        if kind is dict:
            parts += tree
        for child in tree.values() if kind is dict else tree:
            if type(child) in HOLDERS:
                if not self._describe_holder(child, lanes):
                    return False
            elif type(child) in LEAF_TYPES or type(child) is torch.nn.Parameter:
                parts.append(child)
            elif not self._describe(child, lanes, depth + 1):
                return False
        return True

    def _describe_holder(self, leaf: Any, lanes: Lanes) -> bool:
        tensor = leaf.tensor if type(leaf) is Number else leaf
        if type(tensor) is not Tensor or tensor._applications:
            return False
        cell = tensor._cell
        if cell.home is not lanes:
            self._parts.append(leaf)
            return not (tensor._views and any(is_indexed_by(v, lanes) for v in tensor._views))
        value = cell.value
        if cell.twins or cell.strides or tensor._views or type(value) is not Batched:
            return False
        if len(value.dims) != 1 or value.dims[0] is not lanes.dim or not value.data.is_contiguous():
            return False
        is_known = cell in self._tensors
        self._parts.append(type(leaf))
        self._forms += tensor._form, list(self._tensors).index(cell) if is_known else None
        return self._tensors.setdefault(cell, tensor) is tensor
