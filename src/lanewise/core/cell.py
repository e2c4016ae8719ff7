"""Storage that views share, and the steps that lead from it to each view."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lanewise.core.dim import Dim
    from lanewise.core.registry import Op
    from lanewise.core.scope import Scope


class Cell:
    """What one lane would call a storage. A write may swap ``value`` for a wider one.

    ``value`` is a ``Batched``, or the tracer's symbol for one. ``scope`` is where it was made;
    it is None for memory borrowed from a plain tensor, which can neither move nor grow.
    """

    __slots__ = ("__weakref__", "gathered", "scope", "twins", "unpacked", "value", "version")

    def __init__(self, value: Any, scope: Scope | None) -> None:
        self.value = value
        self.scope = scope
        self.version = 0
        # For torch.autograd.grad: if a branch has read the cell, and the version and value that
        # repacking replaced.
        self.gathered = False
        self.unpacked: tuple[int, Any] | None = None
        self.twins: tuple[weakref.ref, ...] = ()

    def entangle(self, original: Any) -> None:
        """Notes that in some lanes this copy should have been ``original`` itself, a cell or a
        plain tensor. That only shows if one is written to while the other is still in use."""
        others = [original]
        if isinstance(original, Cell):
            others += original.living_twins()
        others = [other for other in others if other is not self]
        for other in others:
            if isinstance(other, Cell):
                other._remember([self])
        self._remember(others)

    def living_twins(self) -> list[Any]:
        return [twin for reference in self.twins if (twin := reference()) is not None]

    def _remember(self, others: list[Any]) -> None:
        distinct = {id(twin): twin for twin in (*self.living_twins(), *others)}
        self.twins = tuple(weakref.ref(twin) for twin in distinct.values())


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
