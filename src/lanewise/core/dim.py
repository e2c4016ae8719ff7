"""First-class dimensions."""

from __future__ import annotations

import itertools
import operator
from typing import TYPE_CHECKING, Any

import torch

from lanewise.core.errors import DimensionBindError
from lanewise.core.stand_in import TensorLike

if TYPE_CHECKING:
    from lanewise.core.frame import Frame
    from lanewise.core.lanes import Lanes

_serials = itertools.count()


class Dim(TensorLike):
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

    def as_tensor(self, device: torch.device | None = None) -> torch.Tensor:
        from lanewise.core.primitives import arange

        if self._size is None:
            raise TypeError(
                f"dim {self} has no size yet, so it has no values; index a tensor with it or set "
                "its size first"
            )
        return arange(self, device)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple:
        return Dim, (self.name, self._size)

    def __eq__(self, other: object) -> Any:
        return _Comparison(self, other, True) if type(other) is Dim else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return _Comparison(self, other, False) if type(other) is Dim else super().__ne__(other)

    __hash__ = object.__hash__


class _Comparison(TensorLike):
    """``i == j``: elementwise as a tensor, but identity as a truth value, so ``i in [j]`` works."""

    __slots__ = ("_equal", "_left", "_right")

    def __init__(self, left: Dim, right: Dim, equal: bool) -> None:
        self._left, self._right, self._equal = left, right, equal

    def as_tensor(self, device: torch.device | None = None) -> torch.Tensor:
        left, right = self._left.as_tensor(device), self._right.as_tensor(device)
        return left == right if self._equal else left != right

    def __bool__(self) -> bool:
        return (self._left is self._right) == self._equal

    def __repr__(self) -> str:
        return f"{self._left} {'==' if self._equal else '!='} {self._right}"
