"""First-class dimensions."""

from __future__ import annotations

import itertools
import operator
from typing import TYPE_CHECKING, Any

import torch

from lanewise.core.errors import DimensionBindError
from lanewise.core.stand_in import StandIn

if TYPE_CHECKING:
    from lanewise.core.frame import Frame
    from lanewise.core.lanes import Lanes

_serials = itertools.count()


class Dim(StandIn):
    """A loop variable. Tensors that carry it are computed once for each of its values."""

    __slots__ = ("__weakref__", "_frame", "_lanes", "_serial", "_size", "name")

    def __init__(self, name: str, size: int | None = None) -> None:
        self.name = name
        self._size: int | None = None
        self._serial = next(_serials)
        self._frame: Frame | None = None  # the vmap that made this dim
        self._lanes: Lanes | None = None  # the live lanes that this dim lists
        if size is not None:
            self.size = size

    @property
    def is_bound(self) -> bool:
        return self._size is not None

    @property
    def size(self) -> int:
        if self._size is None:
            raise ValueError(f"dim {self} has no size yet; index a tensor with it or set its size")
        return self._size

    @size.setter
    def size(self, size: int) -> None:
        size = operator.index(size)
        if size < 0:
            raise ValueError(f"dim {self} cannot have the negative size {size}")
        if self._size is None:
            self._size = size
        elif self._size != size:
            raise DimensionBindError(
                f"dim {self} has size {self._size} and cannot also have size {size}; "
                "use another dim for an axis of another length"
            )

    def as_tensor(self) -> torch.Tensor:
        from lanewise.core.primitives import arange

        return arange(self)

    def __repr__(self) -> str:
        return self.name

    __hash__ = object.__hash__


def dims(n: int) -> Any:
    made = tuple(Dim(f"d{position}") for position in range(n))
    return made[0] if n == 1 else made
