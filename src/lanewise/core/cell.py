"""Storage that views share, and the steps that lead from it to each view."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lanewise.core.dim import Dim
    from lanewise.core.lanes import Lanes
    from lanewise.core.registry import Op
    from lanewise.core.scope import Scope


class Cell:
    """What one lane would call a storage. A write may swap ``value`` for a wider one.

    ``value`` is a ``Batched``, or the tracer's symbol for one. ``scope`` is where it was made;
    it is None for memory borrowed from a plain tensor, which can neither move nor grow.
    """

    # Defaults on the class, since every result makes a cell and few change these.
    version = 0
    # For torch.autograd.grad: if a branch has read the cell, the version and value that
    # repacking replaced, and if it stands for others whose lanes were joined or dropped.
    gathered = is_copy = False
    unpacked: tuple[int, Any] | None = None
    strides: tuple[int, ...] | None = None  # of a lane in the loop, if the value closes its gaps
    twins: weakref.WeakValueDictionary[int, Any] | None = None

    def __init__(self, value: Any, scope: Scope | None) -> None:
        self.value = value
        self.scope = scope

    @property
    def home(self) -> Lanes | None:
        """The lanes that were live where it was made."""
        return self.scope.lanes if self.scope else None

    def entangle(self, original: Any) -> None:
        """Notes that in some lanes this copy should have been ``original`` itself, a cell or a
        plain tensor. That only shows if one is written to while the other is still in use."""
        self.pair(original)
        for other in original.living_twins() if isinstance(original, Cell) else ():
            self.pair(other)

    def pair(self, other: Any) -> None:
        """Like ``entangle``, without the other's own twins."""
        if isinstance(other, Cell):
            if other is self or not self._shares_lanes(other):
                return
            other._remember(self)
        self._remember(other)

    def may_be(self, other: Any) -> bool:
        """Whether in some lanes it stands for another cell, or for a plain tensor."""
        return self.twins is not None and id(other) in self.twins

    def living_twins(self) -> list[Any]:
        return list(self.twins.values()) if self.twins else []

    def _shares_lanes(self, other: Cell) -> bool:
        own, others = self.home, other.home
        return not own or not others or own.within(others) or others.within(own)

    def _remember(self, twin: Any) -> None:
        if self.twins is None:
            self.twins = weakref.WeakValueDictionary()
        self.twins[id(twin)] = twin


BASE: Any = object()


class View(NamedTuple):
    """A call that gave a view, kept so that it can be made again after the cell has changed."""

    op: Op
    func: Any
    args: tuple  # BASE stands for the tensor viewed; other tensors are held as values
    kwargs: dict[str, Any]
    position: int | None  # which tensor, if the call returns several
    grad_enabled: bool
    adds: tuple[Dim, ...]  # dims of the view that its base lacks
